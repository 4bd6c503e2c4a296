#include "convert/layers.h"

#include "catalog/files.h"
#include "os/os.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#define NEEDS_CLASS "Such a merge needs the model's class"
#define MAX_CONFIG_BYTES (16 * TW_MIB)

static const tw_tensor *bias_of(const tw_job *job, const tw_tensor *weight) {
    if (!tw_ends_with(weight->name, "weight")) {
        return NULL;
    }
    tw_name name;
    snprintf(name.text, sizeof name.text, "%.*sbias",
             (int)(strlen(weight->name) - strlen("weight")), weight->name);
    return tw_checkpoint_find(job->checkpoint, weight->component, name.text);
}

/* The length of "h.0.attn." in "h.0.attn.c_proj.weight". */
static size_t parent_length(const char *name) {
    const char *last = strrchr(name, '.');
    const char *before = last ? memrchr(name, '.', (size_t)(last - name)) : NULL;
    return before ? (size_t)(before + 1 - name) : 0;
}

/* A Conv1D always has a bias, whose length gives an oblong one away. A module does not mix the two
 * kinds of layer, so a square weight goes by its neighbours. */
tw_status tw_layer_is_transposed(const tw_job *job, const tw_target *target,
                                 const tw_update *update, bool *transposed, tw_error *err) {
    const tw_tensor *weight = target->weight->tensor;
    *transposed = false;
    if (!bias_of(job, weight)) {
        return TW_OK;
    }
    size_t length = parent_length(weight->name);
    const tw_recipes *all = target->component->sources;
    for (size_t i = 0; i < all->count; i++) {
        const tw_tensor *other = all->items[i].tensor;
        bool can_tell = other->rank == 2 && other->shape[0] != other->shape[1] &&
                        strncmp(other->name, weight->name, length) == 0 &&
                        parent_length(other->name) == length;
        const tw_tensor *bias = can_tell ? bias_of(job, other) : NULL;
        if (bias && bias->rank == 1) {
            *transposed = bias->shape[0] == other->shape[1];
            return TW_OK;
        }
    }
    return update->fan_in_fan_out
               ? TW_REFUSE(err, update->up->file,
                           "nothing shows whether the square weight \"%.200s\" is stored "
                           "transposed. " NEEDS_CLASS,
                           weight->name)
               : TW_OK;
}

/* The text of the next value of `key`, which is in quotes, or NULL. The config is searched as
 * text, at any depth, for the reason that config.c gives. */
static const char *next_value(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), " \t\r\n:") : NULL;
}

static bool says(const char *text, const char *key, const char *value) {
    while ((text = next_value(text, key))) {
        if (tw_starts_with(text, value)) {
            return true;
        }
    }
    return false;
}

/* Tying is the default of many classes, and an encoder shares its decoder's table in any case. */
static bool may_tie(const char *config, uint64_t rows) {
    bool is_vocabulary = false;
    for (const char *at = config; (at = next_value(at, "vocab_size\""));) {
        is_vocabulary |= strtoull(at, NULL, 10) == rows;
    }
    const char *key = "\"tie_word_embeddings\"";
    return is_vocabulary && (!says(config, key, "false") || says(config, key, "true") ||
                             says(config, "\"is_encoder_decoder\"", "true"));
}

/* Sets `*text`, for the caller to free, if a config lies beside the tensor's file. */
static tw_status read_config(const tw_tensor *tensor, char **text, tw_error *err) {
    char *path = tw_path_beside(tensor->file, "config.json");
    tw_file *file = NULL;
    tw_status status = !path                     ? TW_FAIL_ALLOC(err)
                       : tw_path_is_absent(path) ? TW_OK
                                                 : tw_open_download(path, &file, err);
    if (file) {
        size_t bytes = tw_min(file->size, MAX_CONFIG_BYTES);
        *text = tw_os.calloc(bytes + 1, 1);
        status = *text ? tw_file_read(file, 0, bytes, *text, err) : TW_FAIL_ALLOC(err);
        tw_file_release(file);
    }
    free(path);
    return status;
}

static bool is_in_block(const char *name) {
    return fnmatch("*.[0-9]*", name, 0) == 0;
}

static bool is_stored_twice(const tw_target *target) {
    const tw_tensor *weight = target->weight->tensor;
    const tw_recipes *all = target->component->sources;
    for (size_t i = 0; i < all->count; i++) {
        const tw_tensor *other = all->items[i].tensor;
        if (other != weight && other->rank == 2 && !is_in_block(other->name) &&
            memcmp(other->shape, weight->shape, 2 * sizeof *other->shape) == 0) {
            return true;
        }
    }
    return false;
}

tw_status tw_layer_check_ties(const tw_target *target, const tw_update *update, tw_error *err) {
    const tw_tensor *weight = target->weight->tensor;
    if (weight->rank != 2 || is_in_block(weight->name) ||
        !(update->unties || is_stored_twice(target))) {
        return TW_OK;
    }
    char *config = NULL;
    tw_status status = read_config(weight, &config, err);
    if (status == TW_OK && config && may_tie(config, weight->shape[0])) {
        status =
            TW_REFUSE(err, update->up->file,
                      "it changes \"%.200s\", which may be tied to another weight. " NEEDS_CLASS,
                      weight->name);
    }
    free(config);
    return status;
}
