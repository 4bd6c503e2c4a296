/* Edits config.json as text. Python writes Infinity, NaN and huge integers there, which a JSON
 * library refuses, and a library would spell every other number anew. */
#include "convert/job.h"

#define SPACE " \t\r\n"

static const char *skip_string(const char *at) {
    for (at++; *at && *at != '"'; at++) {
        at += at[0] == '\\' && at[1];
    }
    return at + (*at == '"');
}

/* The comma or brace that ends the value at `at`. */
static const char *skip_value(const char *at) {
    size_t depth = 0;
    while (*at && (depth || !strchr(",}]", *at))) {
        depth += *at == '{' || *at == '[';
        depth -= *at == '}' || *at == ']';
        at = *at == '"' ? skip_string(at) : at + 1;
    }
    return at;
}

/* Whether the text at `at` is `word` in quotes. */
static bool is_string(const char *at, const char *word) {
    return *at == '"' && strncmp(at + 1, word, strlen(word)) == 0 && at[1 + strlen(word)] == '"';
}

static bool names_float(const char *at) {
    return is_string(at, "float32") || is_string(at, "float16") || is_string(at, "bfloat16") ||
           is_string(at, "float64");
}

bool tw_config_print(const void *subject, FILE *to) {
    const tw_config *config = subject;
    tw_dtype dtype = config->dtype;
    const char *kept = config->text; /* the start of what is still to be written */
    for (const char *at = strchr(kept, '"'); at; at = strchr(at, '"')) {
        const char *key = at;
        at = skip_string(key);
        at += strspn(at, SPACE);
        if (*at != ':') {
            continue;
        }
        at += 1 + strspn(at + 1, SPACE);
        if (dtype && (is_string(key, "dtype") || is_string(key, "torch_dtype")) &&
            names_float(at)) {
            fwrite(kept, 1, (size_t)(at - kept), to);
            fputs(dtype == TW_F32   ? "\"float32\""
                  : dtype == TW_F16 ? "\"float16\""
                                    : "\"bfloat16\"",
                  to);
            kept = at = skip_string(at);
        } else if (is_string(key, "transformers_weights") ||
                   (config->dequantised && is_string(key, "quantization_config"))) {
            /* One comma goes with it: the one after it, or for the last member the one before. */
            at = skip_value(at);
            while (key > kept && strchr(*at == ',' ? SPACE : SPACE ",", key[-1])) {
                key--;
            }
            fwrite(kept, 1, (size_t)(key - kept), to);
            kept = at += *at == ',';
        }
    }
    return fputs(kept, to) >= 0;
}
