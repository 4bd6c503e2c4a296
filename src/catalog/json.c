#include "catalog/json.h"

#include "catalog/files.h"
#include "catalog/store.h"
#include "os/os.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define READ_BYTES (256 * TW_KIB)
#define END (-1)

tw_json tw_json_range(tw_file *file, uint64_t begin, uint64_t end) {
    return (tw_json){.file = tw_file_retain(file), .next = begin, .end = end};
}

void tw_json_close(tw_json *json) {
    tw_file_release(json->file);
    free(json->buffer);
}

size_t tw_json_start(const char *text) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    return tw_starts_with(text, byte_order_mark) ? strlen(byte_order_mark) : 0;
}

static tw_status check_file(tw_json *json, const char *expected, uint64_t max_bytes,
                            tw_error *err) {
    tw_head head;
    TW_TRY(tw_head_read(json->file, &head, err));
    json->next = tw_json_start(head.bytes);
    json->end = json->file->size;
    if (head.bytes[json->next + strspn(head.bytes + json->next, " \t\r\n")] != '{') {
        return tw_refuse_foreign(json->file, &head, expected, err);
    }
    if (json->end > max_bytes) {
        return TW_REFUSE(err, json->file->path,
                         "its %" PRIu64 " bytes pass the limit of %" PRIu64 " for %s. %s",
                         json->end, max_bytes, expected, TW_CHECK_SOURCE);
    }
    return TW_OK;
}

tw_status tw_json_open(const char *path, const char *expected, uint64_t max_bytes, tw_json *json,
                       tw_error *err) {
    *json = (tw_json){0};
    TW_TRY(tw_open_download(path, &json->file, err));
    tw_status status = check_file(json, expected, max_bytes, err);
    if (status != TW_OK) {
        tw_json_close(json);
    }
    return status;
}

static uint64_t position(const tw_json *json) {
    return json->next - (json->filled - json->at);
}

static tw_status refuse_syntax(const tw_json *json, size_t ahead, const char *cause,
                               tw_error *err) {
    return TW_REFUSE(err, json->file->path,
                     "its JSON is damaged at byte %" PRIu64
                     ": %s. Correct it, or download it again",
                     position(json) + ahead, cause);
}

static tw_status refuse_limit(const tw_json *json, size_t limit, const char *unit, tw_error *err) {
    return TW_REFUSE(err, json->file->path,
                     "the JSON at byte %" PRIu64 " passes the limit of %zu %s. " TW_CHECK_SOURCE,
                     position(json), limit, unit);
}

/* Drops what was consumed, and reads on. */
static tw_status refill(tw_json *json, tw_error *err) {
    size_t kept = json->filled - json->at;
    size_t bytes = tw_min(READ_BYTES, json->end - json->next);
    if (json->at > 0) {
        memmove(json->buffer, json->buffer + json->at, kept);
        json->at = 0;
        json->filled = kept;
    }
    if (kept + bytes > json->capacity) {
        char *buffer = tw_os.realloc(json->buffer, 2 * kept + bytes);
        if (!buffer) {
            return TW_FAIL_ALLOC(err);
        }
        json->buffer = buffer;
        json->capacity = 2 * kept + bytes;
    }
    TW_TRY(tw_file_read(json->file, json->next, bytes, json->buffer + kept, err));
    json->filled += bytes;
    json->next += bytes;
    return TW_OK;
}

/* The byte `ahead` of the reader, or END. The bytes before it have been looked at. */
static inline tw_status look(tw_json *json, size_t ahead, int *byte, tw_error *err) {
    if (json->at + ahead >= json->filled) {
        if (json->next == json->end) {
            *byte = END;
            return TW_OK;
        }
        TW_TRY(refill(json, err));
    }
    *byte = (unsigned char)json->buffer[json->at + ahead];
    return TW_OK;
}

static bool is_space(int byte) {
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

static tw_status skip_space(tw_json *json, int *byte, tw_error *err) {
    for (;; json->at++) {
        TW_TRY(look(json, 0, byte, err));
        if (!is_space(*byte)) {
            return TW_OK;
        }
    }
}

/* Consumes the next byte, which must be one of `choices`. */
static tw_status take(tw_json *json, const char *choices, int *byte, tw_error *err) {
    TW_TRY(skip_space(json, byte, err));
    if (*byte <= 0 || !strchr(choices, *byte)) {
        char cause[32];
        snprintf(cause, sizeof cause, "'%c' is expected", choices[0]);
        return refuse_syntax(json, 0, *byte == END ? "it ends too soon" : cause, err);
    }
    json->at++;
    return TW_OK;
}

typedef struct nesting {
    bool in_string;
    bool escaped;
    size_t depth;
    size_t items;
} nesting;

/* Follows one more byte of a value. False for the first byte that is past its end. */
static inline bool follow(nesting *state, int byte) {
    if (state->in_string) {
        state->in_string = state->escaped || byte != '"';
        state->escaped = !state->escaped && byte == '\\';
    } else if (byte == '"') {
        state->in_string = true;
    } else if (byte == '{' || byte == '[') {
        state->depth++;
        state->items++;
    } else if (state->depth == 0) {
        return byte != ',' && byte != ':' && byte != '}' && byte != ']' && !is_space(byte);
    } else if (byte == '}' || byte == ']') {
        state->depth--;
    } else if (byte == ',') {
        state->items++;
    }
    return true;
}

/* Sets `text` and `length` to the value that comes next. */
static tw_status delimit(tw_json *json, size_t max_bytes, tw_error *err) {
    int byte;
    TW_TRY(skip_space(json, &byte, err));
    nesting state = {0};
    size_t length = 0;
    while (byte != END && follow(&state, byte)) {
        if (++length > max_bytes) {
            return refuse_limit(json, max_bytes, "bytes", err);
        }
        if (state.depth > TW_JSON_MAX_DEPTH) {
            return refuse_limit(json, TW_JSON_MAX_DEPTH, "levels of nesting", err);
        }
        if (state.items > TW_JSON_MAX_ITEMS) {
            return refuse_limit(json, TW_JSON_MAX_ITEMS, "items", err);
        }
        TW_TRY(look(json, length, &byte, err));
    }
    if (length == 0 || state.depth > 0 || state.in_string) {
        return refuse_syntax(json, length, byte == END ? "it ends too soon" : "a value is expected",
                             err);
    }
    json->text = json->buffer + json->at;
    json->length = length;
    return TW_OK;
}

static tw_status parse(tw_json *json, size_t max_bytes, json_t **out, tw_error *err) {
    *out = NULL;
    TW_TRY(delimit(json, max_bytes, err));
    json_error_t error;
    *out = json_loadb(json->text, json->length,
                      JSON_DECODE_ANY | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
    if (!*out) {
        /* jansson leaves the text empty after most failed allocations. */
        if (!error.text[0] || json_error_code(&error) == json_error_out_of_memory) {
            return TW_FAIL_ALLOC(err);
        }
        return refuse_syntax(json, (size_t)error.position, error.text, err);
    }
    json->at += json->length;
    return TW_OK;
}

tw_status tw_json_value(tw_json *json, json_t **out, tw_error *err) {
    return parse(json, TW_JSON_MAX_BYTES, out, err);
}

tw_status tw_json_skip(tw_json *json, tw_error *err) {
    TW_TRY(delimit(json, TW_JSON_MAX_BYTES, err));
    json->at += json->length;
    return TW_OK;
}

tw_status tw_json_peek(tw_json *json, int *byte, tw_error *err) {
    return skip_space(json, byte, err);
}

static tw_status visit_member(tw_json *json, tw_json_visit *visit, void *context, tw_error *err) {
    json_t *key;
    int byte;
    TW_TRY(parse(json, TW_MAX_NAME_BYTES + strlen("\"\""), &key, err));
    const char *name = tw_json_string(key);
    tw_status status = name ? take(json, ":", &byte, err)
                            : refuse_syntax(json, 0, "a name must be a string with no NUL", err);
    if (status == TW_OK) {
        status = visit(json, name, context, err);
    }
    json_decref(key);
    return status;
}

tw_status tw_json_members(tw_json *json, tw_json_visit *visit, void *context, tw_error *err) {
    int byte;
    TW_TRY(take(json, "{", &byte, err));
    TW_TRY(skip_space(json, &byte, err));
    if (byte == '}') {
        json->at++;
    }
    while (byte != '}') {
        TW_TRY(visit_member(json, visit, context, err));
        TW_TRY(take(json, ",}", &byte, err));
    }
    return TW_OK;
}

static tw_status count_members(tw_json *json, size_t *count, tw_error *err) {
    int byte;
    TW_TRY(skip_space(json, &byte, err));
    for (nesting state = {0}; byte != END && follow(&state, byte);) {
        *count += byte == ':' && state.depth == 1 && !state.in_string;
        json->at++;
        TW_TRY(look(json, 0, &byte, err));
    }
    return TW_OK;
}

tw_status tw_json_count(const tw_json *json, size_t *count, tw_error *err) {
    *count = 0;
    tw_json copy = tw_json_range(json->file, position(json), json->end);
    tw_status status = count_members(&copy, count, err);
    tw_json_close(&copy);
    return status;
}

tw_status tw_json_end(tw_json *json, tw_error *err) {
    int byte;
    TW_TRY(skip_space(json, &byte, err));
    return byte == END ? TW_OK : refuse_syntax(json, 0, "more follows its end", err);
}

tw_status tw_json_load(const char *path, const char *expected, uint64_t max_bytes, json_t **out,
                       tw_error *err) {
    tw_json json;
    *out = NULL;
    TW_TRY(tw_json_open(path, expected, max_bytes, &json, err));
    tw_status status = tw_json_value(&json, out, err);
    if (status == TW_OK) {
        status = tw_json_end(&json, err);
    }
    if (status != TW_OK) {
        json_decref(*out);
        *out = NULL;
    }
    tw_json_close(&json);
    return status;
}

const char *tw_json_string(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}
