#include "catalog/readers.h"
#include "os/os.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *const pipeline_indexes[] = {"model_index.json", "modular_model_index.json"};

/* Sets `*found` to the path of `name` in `folder`, for the caller to free, or to NULL. */
static tw_status find_in(const char *folder, const char *name, char **found, tw_error *err) {
    *found = tw_path_join(folder, name);
    if (!*found) {
        return TW_FAIL_ALLOC(err);
    }
    if (tw_path_is_absent(*found)) {
        free(*found);
        *found = NULL;
    }
    return TW_OK;
}

static tw_status refuse_components(const char *path, tw_error *err) {
    return TW_REFUSE(err, path,
                     "it is not a pipeline, so it has no components. Ask for none, or name the "
                     "folder that holds model_index.json");
}

static tw_status read_folder(tw_checkpoint *checkpoint, const char *path,
                             const tw_checkpoint_options *options, tw_error *err) {
    char *found;
    for (size_t i = 0; i < TW_COUNT(pipeline_indexes); i++) {
        TW_TRY(find_in(path, pipeline_indexes[i], &found, err));
        if (found) {
            tw_status status = tw_read_pipeline(checkpoint, found, options, err);
            free(found);
            return status;
        }
    }
    if (options->components) {
        return refuse_components(path, err);
    }
    tw_model_folder folder = {.path = path, .component = "", .variant = options->variant};
    TW_TRY(tw_read_model(checkpoint, &folder, err));
    if (folder.has_weights) {
        return TW_OK;
    }
    TW_TRY(find_in(path, "snapshots", &found, err));
    const char *remedy = found ? "In a hub cache, name one of the folders in snapshots"
                               : "Download the weights, or name the folder that has them";
    free(found);
    return TW_REFUSE(err, path, "it holds no safetensors file and no model_index.json. %s", remedy);
}

static tw_status read_path(tw_checkpoint *checkpoint, const char *path,
                           const tw_checkpoint_options *options, tw_error *err) {
    struct stat info;
    bool exists = tw_os.stat(path, &info) == 0;
    if (exists && S_ISDIR(info.st_mode)) {
        return read_folder(checkpoint, path, options, err);
    }
    for (size_t i = 0; i < TW_COUNT(pipeline_indexes); i++) {
        if (strcmp(tw_path_name(path), pipeline_indexes[i]) == 0) {
            return tw_read_pipeline(checkpoint, path, options, err);
        }
    }
    if (exists && options->components) {
        return refuse_components(path, err);
    }
    return tw_read_file(checkpoint, path, "", err);
}

static tw_status begin(const char *path, tw_checkpoint **out, tw_error *err) {
    *out = NULL;
    if (!path || !*path) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "the checkpoint's path is empty: name a file or a folder");
    }
    *out = tw_os.calloc(1, sizeof **out);
    return *out ? TW_OK : TW_FAIL_ALLOC(err);
}

static tw_status finish(tw_status status, tw_checkpoint **out, tw_error *err) {
    if (status == TW_OK) {
        status = tw_store_sort(*out, 0, (*out)->count, err);
    }
    if (status != TW_OK) {
        tw_checkpoint_close(*out);
        *out = NULL;
    }
    return status;
}

static const char *unless_empty(const char *text) {
    return text && *text ? text : NULL;
}

tw_status tw_checkpoint_open(const char *path, const tw_checkpoint_options *options,
                             tw_checkpoint **out, tw_error *err) {
    tw_checkpoint_options settings = TW_INIT(tw_checkpoint_options);
    *out = NULL;
    TW_TRY(tw_take_options(&settings, options, err));
    settings.variant = unless_empty(settings.variant);
    settings.components = unless_empty(settings.components);
    TW_TRY(begin(path, out, err));
    return finish(read_path(*out, path, &settings, err), out, err);
}

static tw_status add_described(tw_checkpoint *checkpoint, const tw_tensor *given, tw_error *err) {
    const tw_file *file = checkpoint->sources->file;
    if (!given || !given->name || !tw_dtype_name(given->dtype) || given->rank < 0 ||
        given->rank > TW_MAX_RANK) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "%s: tensor %zu needs a name, a dtype and at most %d dimensions", file->path,
                       checkpoint->count, TW_MAX_RANK);
    }
    tw_tensor tensor = {
        .name = given->name, .dtype = given->dtype, .rank = given->rank, .offset = given->offset};
    memcpy(tensor.shape, given->shape, (size_t)given->rank * sizeof *tensor.shape);
    uint64_t end;
    if (!tw_tensor_measure(&tensor) || __builtin_add_overflow(tensor.offset, tensor.bytes, &end)) {
        return TW_REFUSE(err, file->path,
                         "tensor \"%.200s\" has no valid shape and offset. " TW_WRITTEN_WRONGLY,
                         tensor.name);
    }
    if (end > file->size) {
        return TW_REFUSE(err, file->path,
                         "the file is truncated: tensor \"%.200s\" ends %" PRIu64
                         " bytes past its end. " TW_DOWNLOAD_AGAIN,
                         tensor.name, end - file->size);
    }
    return tw_store_tensor(checkpoint, &tensor, err);
}

tw_status tw_checkpoint_describe(const char *path, const tw_tensor *const *tensors, size_t count,
                                 tw_checkpoint **out, tw_error *err) {
    TW_TRY(begin(path, out, err));
    tw_status status = tw_store_source(*out, path, "", err);
    for (size_t i = 0; status == TW_OK && i < count; i++) {
        const char *file = tensors[i] && tensors[i]->file ? tensors[i]->file : path;
        if (strcmp(file, (*out)->sources->file->path) != 0) {
            status = tw_store_source(*out, file, "", err);
        }
        status = status == TW_OK ? add_described(*out, tensors[i], err) : status;
    }
    return finish(status, out, err);
}

size_t tw_checkpoint_count(const tw_checkpoint *checkpoint) {
    return checkpoint->count;
}

const tw_tensor *tw_checkpoint_tensor(const tw_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->count ? &checkpoint->entries[index].tensor : NULL;
}

const tw_tensor *tw_checkpoint_find(const tw_checkpoint *checkpoint, const char *component,
                                    const char *name) {
    const tw_entry *entry =
        name ? tw_store_find(checkpoint, 0, checkpoint->count, component ? component : "", name)
             : NULL;
    return entry ? &entry->tensor : NULL;
}

const char *tw_tensor_metadata(const tw_tensor *tensor) {
    return tensor ? ((const tw_entry *)tensor)->source->metadata : NULL;
}

const char *tw_checkpoint_warning(const tw_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->warning_count ? checkpoint->warnings[index] : NULL;
}

tw_file *tw_tensor_file(const tw_tensor *tensor) {
    return ((const tw_entry *)tensor)->source->file;
}
