#include "cli.h"
#include "python.h"
#include "source.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Importing the frameworks takes about this much, and must not get another process killed. */
#define PYTHON_ROOM ((uint64_t)600 << 20)

enum {
    MAX_RANKS = 4096,
    MOST_CONFIG = 4 << 20,
    MOST_EXPERTS = 1 << 16,
    LEAST_EXPERT = 32 << 10
};

/* A checkpoint's weights, with one list of recipes and one name for each component. */
typedef struct model {
    const char **names;
    tw_recipes **lists;
    unsigned component_count;
    tw_weight *weights;
    size_t count;
} model;

static void model_free(model *all) {
    for (size_t i = 0; i < all->count; i++) {
        tw_recipe_free(all->weights[i].recipe);
    }
    for (size_t i = 0; i < all->component_count && all->lists; i++) {
        tw_recipes_free(all->lists[i]);
    }
    free(all->weights);
    free(all->lists);
    free(all->names);
}

/* Counts the components, and lists them if `names` is not NULL. */
static unsigned list_components(const tw_checkpoint *checkpoint, const char **names) {
    unsigned count = 0;
    const char *last = NULL;
    for (size_t i = 0; i < tw_checkpoint_count(checkpoint); i++) {
        const char *name = tw_checkpoint_tensor(checkpoint, i)->component;
        count += !last || strcmp(name, last) != 0;
        if (names) {
            names[count - 1] = name;
        }
        last = name;
    }
    return count;
}

/* Room goes to the first in the list. In a run it goes to what is reused, which is the denoiser. */
static void put_denoisers_first(const char **names, size_t count) {
    for (size_t i = 0, moved = 0; i < count; i++) {
        const char *name = names[i];
        if (strstr(name, "transformer") || strstr(name, "unet")) {
            memmove(names + moved + 1, names + moved, (i - moved) * sizeof *names);
            names[moved++] = name;
        }
    }
}

static bool is_for(const char *setting, const char *component) {
    size_t length = strlen(component);
    return strncmp(setting, component, length) == 0 && setting[length] == '=';
}

static bool is_default(const char *setting) {
    return !strchr(setting, '=') || is_for(setting, "default");
}

static tw_dtype dtype_of(const char *setting) {
    return tw_dtype_parse(strchr(setting, '=') ? strchr(setting, '=') + 1 : setting);
}

static int check_dtypes(const cli_arguments *arguments, const model *all) {
    const char *setting;
    for (size_t i = 0; (setting = cli_value_at(arguments, "dtype", i)); i++) {
        tw_dtype dtype = dtype_of(setting);
        if (dtype != TW_F32 && dtype != TW_F16 && dtype != TW_BF16) {
            return CLI_FAIL(CLI_USAGE, "--dtype %s: the dtype must be fp32, fp16 or bf16", setting);
        }
        /* One that --components left out may still have a dtype. */
        bool known = is_default(setting) || cli_value(arguments, "components");
        for (size_t j = 0; j < all->component_count; j++) {
            known |= is_for(setting, all->names[j]);
        }
        if (!known) {
            return CLI_FAIL(CLI_USAGE,
                            "--dtype %s: no such component has weights. `tensorweir inspect` lists "
                            "those that do",
                            setting);
        }
    }
    return CLI_DONE;
}

static tw_dtype choose_dtype(const cli_arguments *arguments, const char *component) {
    tw_dtype own = TW_DTYPE_NONE;
    tw_dtype general = TW_DTYPE_NONE;
    const char *setting;
    for (size_t i = 0; (setting = cli_value_at(arguments, "dtype", i)); i++) {
        own = is_for(setting, component) ? dtype_of(setting) : own;
        general = is_default(setting) ? dtype_of(setting) : general;
    }
    return own ? own : general;
}

static int list_weights(const cli_arguments *arguments, const tw_checkpoint *checkpoint,
                        model *all) {
    all->component_count = list_components(checkpoint, NULL);
    all->names = calloc(all->component_count + 1, sizeof *all->names);
    all->lists = calloc(all->component_count + 1, sizeof *all->lists);
    if (!all->names || !all->lists) {
        return CLI_FAIL_ALLOC();
    }
    all->component_count = list_components(checkpoint, all->names);
    put_denoisers_first(all->names, all->component_count);
    CLI_TRY(check_dtypes(arguments, all));
    size_t total = 0;
    for (size_t i = 0; i < all->component_count; i++) {
        tw_recipes_options options = TW_INIT(tw_recipes_options);
        options.component = all->names[i];
        options.layout = cli_value(arguments, "layout");
        options.dtype = choose_dtype(arguments, all->names[i]);
        tw_error err;
        CLI_TRY(cli_check(tw_recipes_make(checkpoint, &options, &all->lists[i], &err), &err));
        total += tw_recipes_count(all->lists[i]);
    }
    all->weights = calloc(total + 1, sizeof *all->weights);
    if (!all->weights) {
        return CLI_FAIL_ALLOC();
    }
    for (unsigned i = 0; i < all->component_count; i++) {
        for (size_t j = 0; j < tw_recipes_count(all->lists[i]); j++) {
            all->weights[all->count++] = (tw_weight){.size = sizeof(tw_weight),
                                                     .name = tw_recipes_name(all->lists[i], j),
                                                     .recipe = tw_recipes_get(all->lists[i], j),
                                                     .component = i};
        }
    }
    return CLI_DONE;
}

/* The length of "layers.3.mlp.experts." in the name of a numbered expert's weight, or 0. */
static size_t experts_length(const char *name) {
    const char *found = strstr(name, "experts.");
    const char *number = found ? found + strlen("experts.") : "";
    return *number >= '0' && *number <= '9' ? (size_t)(number - name) : 0;
}

static bool belongs_with(const tw_weight *first, const tw_weight *other) {
    size_t length = experts_length(first->name);
    length += length ? strspn(first->name + length, "0123456789") + 1 : 0;
    return length && other->component == first->component &&
           strncmp(first->name, other->name, length) == 0 &&
           tw_recipe_describe(first->recipe)->dtype == tw_recipe_describe(other->recipe)->dtype;
}

static int join(const tw_weight *weights, size_t count, tw_recipe **out) {
    tw_recipe **parts = calloc(count, sizeof(tw_recipe *));
    if (!parts) {
        return CLI_FAIL_ALLOC();
    }
    tw_error err;
    tw_status status = TW_OK;
    for (size_t i = 0; i < count && status == TW_OK; i++) {
        const tw_recipe_info *info = tw_recipe_describe(weights[i].recipe);
        uint64_t elements = info->bytes * 8 / tw_dtype_bits(info->dtype);
        status =
            tw_recipe_view(weights[i].recipe, 1, &elements, &(uint64_t){1}, 0, &parts[i], &err);
    }
    status = status == TW_OK ? tw_recipe_join(parts, count, 0, out, &err) : status;
    for (size_t i = 0; i < count; i++) {
        tw_recipe_free(parts[i]);
    }
    free(parts);
    return cli_check(status, &err);
}

/* A class may join an expert's matrices. Headers do not show which, so the estimate takes the
 * worst case: all. */
static int join_experts(model *all) {
    size_t kept = 0;
    int status = CLI_DONE;
    for (size_t first = 0, end; first < all->count; first = end) {
        tw_weight weight = all->weights[first];
        for (end = first + 1; end < all->count && belongs_with(&weight, &all->weights[end]);) {
            end++;
        }
        if (end - first > 1) {
            weight.recipe = NULL;
            status = status ? status : join(all->weights + first, end - first, &weight.recipe);
            for (size_t i = first; i < end; i++) {
                tw_recipe_free(all->weights[i].recipe);
            }
        }
        all->weights[kept++] = weight;
    }
    all->count = kept;
    return status;
}

/* How many experts a token uses, from GGUF's settings or the config beside the file; or 0. */
static double experts_per_token(const tw_tensor *tensor) {
    const char *metadata = tw_tensor_metadata(tensor);
    const char *key = "expert_used_count\":";
    const char *found = metadata ? strstr(metadata, key) : NULL;
    if (found) {
        found += strlen(key);
        return (double)strtol(found + strspn(found, " \""), NULL, 10);
    }
    const char *slash = strrchr(tensor->file, '/');
    char path[4200];
    snprintf(path, sizeof path, "%.*sconfig.json", slash ? (int)(slash + 1 - tensor->file) : 0,
             tensor->file);
    struct stat info;
    bool is_sane = stat(path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size < MOST_CONFIG;
    json_t *config = is_sane ? json_load_file(path, 0, NULL) : NULL;
    json_t *text = json_object_get(config, "text_config");
    double count = json_number_value(json_object_get(text ? text : config, "num_experts_per_tok"));
    json_decref(config);
    return count;
}

/* The number of experts in the list that starts at weight `first`, which ends before `*end`. */
static double list_length(const model *all, size_t first, size_t *end) {
    const tw_weight *weights = all->weights;
    size_t length = experts_length(weights[first].name);
    for (*end = first + 1; *end < all->count && experts_length(weights[*end].name) == length &&
                           strncmp(weights[first].name, weights[*end].name, length) == 0;) {
        ++*end;
    }
    return strtod(weights[*end - 1].name + length, NULL) + 1;
}

static void mark_list(model *all, size_t first, size_t end, double chance) {
    for (size_t i = first; i < end; i++) {
        all->weights[i].flags = TW_WEIGHT_EXPERT;
        all->weights[i].chance = chance;
    }
}

/* As the package guesses before a model has run. */
static void mark_experts(model *all, double per_token) {
    for (size_t first = 0, end; first < all->count; first = end) {
        tw_weight *weight = &all->weights[first];
        const tw_recipe_info *info = tw_recipe_describe(weight->recipe);
        end = first + 1;
        if (experts_length(weight->name)) {
            double length = list_length(all, first, &end);
            mark_list(all, first, end, per_token / length);
        } else if (info->rank == 3 && info->shape[0] > 1 && info->shape[0] <= MOST_EXPERTS &&
                   info->bytes > 1 << 20 && info->bytes / info->shape[0] >= LEAST_EXPERT) {
            weight->flags = TW_WEIGHT_STACKED;
            weight->chance = per_token / (double)info->shape[0];
        }
    }
}

static int read_ranks(const char *text, unsigned *ranks) {
    char *end = "";
    long number = text ? strtol(text, &end, 10) : 1;
    *ranks = (unsigned)number;
    return *end || number < 1 || number > MAX_RANKS
               ? CLI_FAIL(CLI_USAGE, "--ranks: \"%s\" is not a number from 1 to %d", text,
                          MAX_RANKS)
               : CLI_DONE;
}

/* Takes over `report`. */
static int print_report(json_t *report, bool is_estimate, bool as_json) {
    if (json_object_set_new(report, "estimate", json_boolean(is_estimate)) != 0) {
        json_decref(report);
        return CLI_FAIL_ALLOC();
    }
    int verdict = json_is_true(json_object_get(report, "fits")) ? CLI_DONE : CLI_DOES_NOT_FIT;
    if (as_json) {
        json_object_del(report, "text");
        CLI_TRY(cli_print_json(report, "\n"));
    } else {
        fputs(json_string_value(json_object_get(report, "text")), stdout);
        json_decref(report);
    }
    return verdict;
}

static int estimate(model *all, const tw_options *options, json_t **report) {
    CLI_TRY(join_experts(all));
    tw_report_options asked = {.size = sizeof asked, .components = all->names, .estimate = true};
    char *json;
    tw_error err;
    CLI_TRY(
        cli_check(tw_plan_report(all->weights, all->count, options, &asked, &json, &err), &err));
    *report = json_loads(json, 0, NULL);
    free(json);
    return CLI_DONE;
}

/* The package's report, from the model's own classes, or NULL where the estimate has to do. */
static json_t *ask_classes(const cli_arguments *arguments) {
    const char *path = arguments->operands[0];
    bool is_remote = access(path, F_OK) != 0;
    if (cli_value(arguments, "estimate") || !(is_remote || python_may_know(path)) ||
        !python_find()) {
        return NULL;
    }
    tw_limits limits = TW_INIT(tw_limits);
    cli_text trouble = {"too little memory is left to import them"};
    json_t *report = NULL;
    if (tw_limits_read(NULL, &limits, NULL) == TW_OK && limits.available >= PYTHON_ROOM) {
        json_t *request = json_pack("{ss so}", "task", "plan", "source", cli_json_string(path));
        python_ask(arguments, request, &report, &trouble);
    }
    if (!report) {
        cli_say("warning: this is an estimate, made without the model's classes: %s", trouble.text);
    }
    return report;
}

static int run(const cli_arguments *arguments) {
    tw_options options = TW_INIT(tw_options);
    options.spill_dir = "."; /* a plan writes nothing, and only asks whether a run may */
    CLI_TRY(cli_size(arguments, "host-budget", &options.host_budget));
    CLI_TRY(cli_size(arguments, "device-budget", &options.device_budget));
    CLI_TRY(read_ranks(cli_value(arguments, "ranks"), &options.ranks));
    tw_checkpoint *checkpoint;
    CLI_TRY(source_open(arguments, &checkpoint));
    model all = {0};
    int status = list_weights(arguments, checkpoint, &all);
    json_t *report = status == CLI_DONE ? ask_classes(arguments) : NULL;
    bool is_estimate = !report;
    if (status == CLI_DONE && is_estimate) {
        mark_experts(&all, all.count ? experts_per_token(tw_checkpoint_tensor(checkpoint, 0)) : 0);
        status = estimate(&all, &options, &report);
    }
    if (status == CLI_DONE) {
        status = print_report(report, is_estimate, cli_value(arguments, "json"));
    }
    model_free(&all);
    tw_checkpoint_close(checkpoint);
    return status;
}

const cli_command cli_plan = {
    .name = "plan",
    .summary = "Say from headers alone whether a model fits, and where its weights would live",
    .details =
        "PATH is a checkpoint file, a shard index, a model's folder or a "
        "pipeline's.\n" CLI_PYTHON_PATHS
        "The package also plans from the model's classes; without it the answer is an estimate.\n"
        "Exits with 3 if it does not fit.\n",
    .operands = {"PATH"},
    .options = {{"dtype", "[COMPONENT=]T", "run in fp32, fp16 or bf16; may be repeated"},
                CLI_OPTION_COMPONENTS,
                {"host-budget", "SIZE", "host memory for weights; by default what is left here"},
                {"device-budget", "SIZE", "GPU memory for weights; by default no GPU"},
                {"ranks", "N", "processes that run the model under one limit"},
                CLI_OPTION_VARIANT,
                {"layout", "NAME", "how the weights are quantised; by default as the files say"},
                {"estimate", NULL, "answer at once, without asking the Python package"},
                CLI_OPTION_JSON},
    .run = run,
};
