#include "cli.h"
#include "python.h"
#include "run/clock.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    BAR_WIDTH = 24
};

typedef struct progress {
    bool terminal; /* else a log, which gets a line every so often */
    bool line_is_open;
    double started, shown;
    uint64_t total;
} progress;

static volatile sig_atomic_t caught;

static void catch_signal(int number) {
    caught = number;
}

static void clear_line(progress *state) {
    if (state->line_is_open) {
        fputs("\r\033[K", stderr);
    }
    state->line_is_open = false;
}

static bool show_progress(void *context, uint64_t done, uint64_t total) {
    progress *state = context;
    double time = seconds_now();
    state->total = total;
    if (done == 0 || (state->shown > 0 && time - state->shown < (state->terminal ? 0.1 : 5))) {
        return !caught;
    }
    state->shown = time;
    double share = (double)done / (double)total;
    char figures[96];
    snprintf(figures, sizeof figures, "%.0f%%, %s of %s, %.0f s left", 100 * share,
             tw_size_format(done).text, tw_size_format(total).text,
             (time - state->started) * (1 - share) / share);
    if (state->terminal) {
        fprintf(stderr, "\r[%-*.*s] %s\033[K", BAR_WIDTH, (int)(share * BAR_WIDTH),
                "========================", figures);
        state->line_is_open = true;
    } else {
        cli_say("converting: %s", figures);
    }
    return !caught;
}

static void show_notice(void *context, const char *text) {
    clear_line(context);
    cli_say("warning: %s", text);
}

/* A signal ends the conversion between two chunks, so that its files are removed. */
static void catch_signals(void) {
    const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < CLI_COUNT(endings); i++) {
        if (signal(endings[i], catch_signal) == SIG_IGN) {
            signal(endings[i], SIG_IGN);
        }
    }
    signal(SIGXFSZ, SIG_IGN);
}

static int read_options(const cli_arguments *arguments, char *dtypes, size_t capacity,
                        tw_convert_options *options) {
    if (cli_value_at(arguments, "mapping", 1)) {
        return CLI_FAIL(CLI_USAGE, "give --mapping once. For a second, convert the result again");
    }
    const char *choice;
    for (size_t i = 0, used = 0; (choice = cli_value_at(arguments, "dtype", i)); i++) {
        used += (size_t)snprintf(dtypes + used, capacity - used, "%s,", choice);
        if (used >= capacity || !*choice) {
            return CLI_FAIL(CLI_USAGE, "--dtype takes a name such as bf16, or vae=fp32");
        }
    }
    options->dtype = dtypes;
    options->variant = cli_value(arguments, "variant");
    options->layout = cli_value(arguments, "layout");
    options->mapping_file = cli_value(arguments, "mapping");
    return cli_size(arguments, "shard-size", &options->shard_bytes);
}

/* FILE or FILE:STRENGTH, as [file, strength]. A file may have a colon in its own name. */
static int add_adapter(const char *word, json_t *adapters) {
    const char *colon = access(word, F_OK) == 0 ? NULL : strrchr(word, ':');
    char *end = "";
    double strength = colon ? strtod(colon + 1, &end) : 1;
    if (*end || (colon && !colon[1]) || !isfinite(strength)) {
        return CLI_FAIL(CLI_USAGE,
                        "--lora %s: no such file, and \"%s\" is not a strength such as 0.8", word,
                        colon ? colon + 1 : "");
    }
    json_t *file = json_stringn_nocheck(word, colon ? (size_t)(colon - word) : strlen(word));
    return json_array_append_new(adapters, json_pack("[of]", file, strength)) == 0
               ? CLI_DONE
               : CLI_FAIL_ALLOC();
}

/* `inputs` has the "source" and the "adapters", as the user gave them or the package left them. */
static const char *source_of(const json_t *inputs) {
    return json_string_value(json_object_get(inputs, "source"));
}

static size_t list_adapters(const json_t *inputs, const char **files, double *strengths) {
    const json_t *adapters = json_object_get(inputs, "adapters");
    size_t count = 0;
    while (count < CLI_MAX_GIVEN && json_unpack(json_array_get(adapters, count), "[sF]",
                                                files + count, strengths + count) == 0) {
        count++;
    }
    return count;
}

static bool opens(const char *path, const char *variant) {
    tw_checkpoint_options options = {.size = sizeof options, .variant = variant};
    tw_checkpoint *checkpoint;
    tw_status status = tw_checkpoint_open(path, &options, &checkpoint, NULL);
    tw_checkpoint_close(checkpoint);
    return status == TW_OK;
}

/* The first of the inputs that the library cannot open, or NULL. */
static const char *find_closed(const json_t *inputs, const tw_convert_options *options) {
    if (!opens(source_of(inputs), options->variant)) {
        return source_of(inputs);
    }
    for (size_t i = 0; i < options->lora_count; i++) {
        if (!opens(options->loras[i], NULL)) {
            return options->loras[i];
        }
    }
    return NULL;
}

/* What the package might do about a refusal: a task that it has not been given yet, or NULL. */
static const char *choose_task(const json_t *inputs, const tw_convert_options *options) {
    const char *closed = find_closed(inputs, options);
    if (closed) {
        return python_must_open(closed) && !json_object_get(inputs, "restated") ? "restate" : NULL;
    }
    return options->lora_count ? "merge" : NULL;
}

/* Takes over `inputs`. After a refusal, goes on with those that the package prepares. */
static int convert(const cli_arguments *arguments, json_t *inputs, tw_convert_options options) {
    const char *files[CLI_MAX_GIVEN];
    double strengths[CLI_MAX_GIVEN];
    options.loras = files;
    options.lora_strengths = strengths;
    options.lora_count = list_adapters(inputs, files, strengths);
    progress *state = options.context;
    tw_error err;
    tw_status status = tw_convert(source_of(inputs), arguments->operands[1], &options, &err);
    clear_line(state);
    const char *task = status == TW_ERR_CHECKPOINT && !state->total && !caught
                           ? choose_task(inputs, &options)
                           : NULL;
    bool lacks_class = task && strcmp(task, "merge") == 0 && !python_may_know(source_of(inputs)) &&
                       !cli_value(arguments, "config");
    if (!task || lacks_class) {
        json_decref(inputs);
        int result = cli_check(status, &err);
        if (lacks_class) {
            cli_say("to merge as peft or diffusers would, name the model's folder, or give a lone "
                    "file its configs with --config");
        }
        if (status == TW_ERR_INTERRUPTED) {
            python_clean_up();
            signal(caught, SIG_DFL);
            raise(caught);
        }
        return result;
    }
    if (!python_find()) {
        cli_say("%s", err.message);
    }
    json_object_update_new(inputs, json_pack("{ss so so}", "task", task, "refusal",
                                             cli_json_string(err.message), "destination",
                                             cli_json_string(arguments->operands[1])));
    json_t *prepared;
    CLI_TRY(python_prepare(arguments, inputs, arguments->operands[1], &prepared));
    state->started = seconds_now();
    return convert(arguments, prepared, options);
}

static int run(const cli_arguments *arguments) {
    progress state = {.terminal = isatty(STDERR_FILENO), .started = seconds_now()};
    tw_convert_options options = {.size = sizeof options,
                                  .progress = show_progress,
                                  .notice = show_notice,
                                  .context = &state};
    char dtypes[1024] = "";
    CLI_TRY(read_options(arguments, dtypes, sizeof dtypes, &options));
    json_t *inputs =
        json_pack("{so s[]}", "source", json_string_nocheck(arguments->operands[0]), "adapters");
    const char *word;
    for (size_t i = 0; (word = cli_value_at(arguments, "lora", i)); i++) {
        int status = add_adapter(word, json_object_get(inputs, "adapters"));
        if (status != CLI_DONE) {
            json_decref(inputs);
            return status;
        }
    }
    catch_signals();
    double started = state.started;
    CLI_TRY(convert(arguments, inputs, options));
    printf("%s: %s of weights written in %.1f s\n", cli_escape(arguments->operands[1]).text,
           tw_size_format(state.total).text, seconds_now() - started);
    return CLI_DONE;
}

const cli_command cli_convert = {
    .name = "convert",
    .summary = "Cast, rename, dequantise or merge a checkpoint into a new safetensors folder",
    .details = "SRC is a checkpoint file, a shard index, a model's folder or a "
               "pipeline's.\n" CLI_PYTHON_PATHS
               "DST is a new or empty folder. It appears whole, or not at all.\n",
    .operands = {"SRC", "DST"},
    .options =
        {
            {"dtype", "[COMPONENT=]T", "cast to fp32, fp16 or bf16; may be repeated"},
            {"mapping", "FILE.json", "rename, drop and join tensors by these rules"},
            {"lora", "FILE[:STRENGTH]", "merge this adapter into the weights; may be repeated"},
            {"config", "FOLDER", "the configs of a lone file, where a merge needs its classes"},
            {"shard-size", "SIZE", "the most weights in one file (default 5GB)"},
            {"layout", "NAME", "how SRC is quantised, where its files do not say"},
            CLI_OPTION_VARIANT,
        },
    .run = run,
};
