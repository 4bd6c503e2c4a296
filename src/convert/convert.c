#include "catalog/files.h"
#include "convert/job.h"
#include "convert/merge.h"
#include "os/os.h"

#include <stdarg.h>
#include <stdlib.h>

void tw_job_notice(const tw_job *job, const char *format, ...) {
    tw_error raw;
    tw_error line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw.message, sizeof raw.message, format, arguments);
    va_end(arguments);
    if (job->options.notice) {
        job->options.notice(job->options.context,
                            tw_text_escape(raw.message, line.message, sizeof line.message));
    }
}

tw_status tw_job_advance(tw_job *job, uint64_t bytes, tw_error *err) {
    job->done += bytes;
    if (job->options.progress &&
        !job->options.progress(job->options.context, job->done, job->total)) {
        return TW_FAIL(err, TW_ERR_INTERRUPTED, "interrupted: %s was not written",
                       job->staging.destination);
    }
    return TW_OK;
}

static tw_status find_components(tw_job *job, const char *source, tw_error *err) {
    const tw_tensor *tensor = tw_checkpoint_tensor(job->checkpoint, 0);
    if (!tensor) {
        return TW_REFUSE(err, source, "it holds no tensors. Name a checkpoint that has weights");
    }
    struct stat info;
    bool is_folder = stat(source, &info) == 0 && S_ISDIR(info.st_mode);
    job->is_whole_folder = is_folder || *tensor->component;
    /* As the catalog spells it, so that every file's path starts with it. */
    job->root = is_folder ? tw_path_join(source, "") : tw_path_beside(source, "");
    if (!job->root) {
        return TW_FAIL_ALLOC(err);
    }
    for (size_t i = 0; (tensor = tw_checkpoint_tensor(job->checkpoint, i)); i++) {
        if (i && strcmp(tensor->component, job->components[job->count - 1].first->component) == 0) {
            continue;
        }
        tw_component *components = tw_grow(job->components, job->count, sizeof *components);
        if (!components) {
            return TW_FAIL_ALLOC(err);
        }
        job->components = components;
        const char *file = *tensor->component ? tensor->file + strlen(job->root) : "";
        components[job->count] =
            (tw_component){.first = tensor, .folder = tw_path_beside(file, "")};
        if (!components[job->count++].folder) {
            return TW_FAIL_ALLOC(err);
        }
    }
    return TW_OK;
}

/* `choice` is "T" or "COMPONENT=T". A component's own dtype wins, wherever it stands. */
static tw_status choose_dtype(tw_job *job, char *choice, tw_dtype *general, tw_error *err) {
    char *equals = strchr(choice, '=');
    tw_dtype dtype = tw_dtype_parse(equals ? equals + 1 : choice);
    if (!dtype) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "\"%.200s\" is not a dtype. Choose float32, float16 or bfloat16", choice);
    }
    if (!equals) {
        *general = dtype;
        return TW_OK;
    }
    *equals = '\0';
    for (size_t i = 0; i < job->count; i++) {
        if (strcmp(job->components[i].first->component, choice) == 0) {
            job->components[i].dtype = dtype;
            return TW_OK;
        }
    }
    return TW_FAIL(err, TW_ERR_ARGUMENT,
                   "the checkpoint has no component \"%.200s\" with weights. `tensorweir inspect` "
                   "lists them",
                   choice);
}

static tw_status choose_dtypes(tw_job *job, tw_error *err) {
    char *list = tw_strdup(job->options.dtype ? job->options.dtype : "");
    if (!list) {
        return TW_FAIL_ALLOC(err);
    }
    tw_dtype general = TW_DTYPE_NONE;
    tw_status status = TW_OK;
    for (char *rest = list, *choice; status == TW_OK && (choice = strsep(&rest, ", "));) {
        status = *choice ? choose_dtype(job, choice, &general, err) : TW_OK;
    }
    free(list);
    for (size_t i = 0; i < job->count; i++) {
        job->components[i].dtype = job->components[i].dtype ? job->components[i].dtype : general;
    }
    return status;
}

static tw_status plan_component(tw_job *job, tw_component *component, tw_rules *mapping,
                                tw_error *err) {
    tw_recipes_options options = {.size = sizeof options,
                                  .component = component->first->component,
                                  .layout = job->options.layout,
                                  .dtype = component->dtype};
    TW_TRY(tw_recipes_sources(job->checkpoint, &options, &component->sources, err));
    TW_TRY(tw_recipes_map(component->sources, mapping, &(tw_rules){0}, &options,
                          &component->weights, err));
    if (component->weights->count == 0) {
        return TW_REFUSE(err, component->first->file,
                         "the mapping drops every tensor. Narrow the rules with an empty name");
    }
    for (size_t i = 0; i < component->weights->count; i++) {
        const tw_named *weight = &component->weights->items[i];
        if (strcmp(weight->name, "__metadata__") == 0) {
            return TW_REFUSE(err, weight->tensor->file,
                             "no weight can be named __metadata__. Map it to another name");
        }
        job->total += tw_recipe_describe(weight->recipe)->bytes;
    }
    return TW_OK;
}

static tw_status plan(tw_job *job, const char *source, tw_error *err) {
    tw_checkpoint_options opening = {.size = sizeof opening, .variant = job->options.variant};
    TW_TRY(tw_checkpoint_open(source, &opening, &job->checkpoint, err));
    for (size_t i = 0; tw_checkpoint_warning(job->checkpoint, i); i++) {
        tw_job_notice(job, "%s", tw_checkpoint_warning(job->checkpoint, i));
    }
    TW_TRY(find_components(job, source, err));
    TW_TRY(choose_dtypes(job, err));
    tw_rules mapping;
    tw_status status = tw_rules_read_mapping(job->options.mapping_file, &mapping, err);
    for (size_t i = 0; status == TW_OK && i < job->count; i++) {
        status = plan_component(job, &job->components[i], &mapping, err);
    }
    tw_rules_close(&mapping);
    bool merges = job->options.lora || job->options.lora_count;
    return status == TW_OK && merges ? tw_merge_open(job, &job->merge, err) : status;
}

static tw_status run(tw_job *job, const char *source, const char *destination, tw_error *err) {
    TW_TRY(plan(job, source, err));
    job->chunk = tw_os.realloc(NULL, TW_CHUNK_BYTES);
    if (!job->chunk) {
        return TW_FAIL_ALLOC(err);
    }
    TW_TRY(tw_staging_open(destination, job->total, &job->staging, err));
    TW_TRY(tw_copy_companions(job, err));
    for (size_t i = 0; i < job->count; i++) {
        TW_TRY(tw_write_shards(job, i, err));
    }
    return tw_staging_publish(&job->staging, err);
}

tw_status tw_convert(const char *source, const char *destination, const tw_convert_options *options,
                     tw_error *err) {
    tw_job job = {.options = TW_INIT(tw_convert_options)};
    TW_TRY(tw_take_options(&job.options, options, err));
    tw_status status = run(&job, source, destination, err);
    tw_staging_close(&job.staging);
    tw_merge_close(job.merge);
    for (size_t i = 0; i < job.count; i++) {
        tw_recipes_free(job.components[i].weights);
        tw_recipes_free(job.components[i].sources);
        free(job.components[i].folder);
    }
    free(job.components);
    free(job.chunk);
    free(job.root);
    tw_checkpoint_close(job.checkpoint);
    return status;
}
