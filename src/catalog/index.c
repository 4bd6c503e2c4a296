/* A shard index. Each shard is read when the index first names it, so that the index's own names
 * are checked as they pass, and held only if their shard lacks them. */
#include "catalog/json.h"
#include "catalog/readers.h"
#include "os/os.h"

#include <limits.h>
#include <stdlib.h>

#define LEAST_ENTRY_BYTES 7

typedef struct shard {
    char *path;
    const tw_source *source; /* NULL if the file is missing */
    size_t listed;
} shard;

/* A tensor that is not in the shard that the index names. */
typedef struct stray {
    const char *name;
    size_t shard;
} stray;

typedef struct shard_index {
    tw_checkpoint *checkpoint;
    const char *path;
    const char *component;
    json_t *numbers; /* from a shard's name to its place in `shards` */
    shard *shards;
    size_t count;
    size_t first; /* of the shards' entries */
    stray *strays;
    size_t stray_count;
} shard_index;

static tw_status open_shard(const shard_index *self, shard *added, tw_error *err) {
    if (tw_path_is_absent(added->path)) {
        return TW_OK;
    }
    TW_TRY(tw_read_weights(self->checkpoint, added->path, self->component, err));
    added->source = self->checkpoint->sources;
    return TW_OK;
}

static tw_status add_shard(shard_index *self, const char *name, tw_error *err) {
    if (!tw_path_stays_inside(name)) {
        return TW_REFUSE(err, self->path,
                         "the shard \"%.200s\" is not inside the index's folder. Put it there, and "
                         "name it without a leading / or a ..",
                         name);
    }
    if (self->count == TW_MAX_FILES) {
        return TW_REFUSE(err, self->path, "it passes the limit of %d files. Save larger shards",
                         TW_MAX_FILES);
    }
    shard *shards = tw_grow(self->shards, self->count, sizeof *shards);
    if (!shards) {
        return TW_FAIL_ALLOC(err);
    }
    self->shards = shards;
    json_int_t number = (json_int_t)self->count++;
    shards[number] = (shard){.path = tw_path_beside(self->path, name)};
    if (!shards[number].path || json_object_set_new(self->numbers, name, json_integer(number))) {
        return TW_FAIL_ALLOC(err);
    }
    return open_shard(self, &shards[number], err);
}

static tw_status add_stray(shard_index *self, const char *name, const shard *holder,
                           tw_error *err) {
    stray *strays = tw_grow(self->strays, self->stray_count, sizeof *strays);
    if (!strays) {
        return TW_FAIL_ALLOC(err);
    }
    self->strays = strays;
    stray *added = &strays[self->stray_count++];
    added->shard = (size_t)(holder - self->shards);
    return tw_store_text(self->checkpoint, self->path, name, strlen(name), &added->name, err);
}

static tw_status place_tensor(shard_index *self, const char *name, const char *file,
                              tw_error *err) {
    if (!file || strlen(file) > NAME_MAX) {
        return TW_REFUSE(err, self->path,
                         "it gives no file name for tensor \"%.200s\". " TW_WRITTEN_WRONGLY, name);
    }
    const json_t *number = json_object_get(self->numbers, file);
    if (!number) {
        TW_TRY(add_shard(self, file, err));
    }
    shard *holder = &self->shards[number ? (size_t)json_integer_value(number) : self->count - 1];
    const tw_source *source = holder->source;
    if (!source) {
        holder->listed++;
        return TW_OK;
    }
    const tw_entry *entry =
        tw_store_find(self->checkpoint, source->first, source->count, source->component, name);
    if (!entry) {
        return add_stray(self, name, holder, err);
    }
    self->checkpoint->entries[entry - self->checkpoint->entries].is_listed = true;
    return TW_OK;
}

static tw_status read_placement(tw_json *json, const char *name, void *self, tw_error *err) {
    json_t *file;
    TW_TRY(tw_json_value(json, &file, err));
    tw_status status = place_tensor(self, name, tw_json_string(file), err);
    json_decref(file);
    return status;
}

static tw_status read_section(tw_json *json, const char *key, void *context, tw_error *err) {
    shard_index *self = context;
    if (strcmp(key, "weight_map") != 0) {
        return tw_json_skip(json, err);
    }
    if (self->count > 0) {
        return TW_REFUSE(err, self->path, "it has two weight_map entries. " TW_WRITTEN_WRONGLY);
    }
    if (self->checkpoint->count + json->end / LEAST_ENTRY_BYTES > TW_MAX_TENSORS) {
        size_t tensors;
        TW_TRY(tw_json_count(json, &tensors, err));
        TW_TRY(tw_store_has_room(self->checkpoint, self->path, tensors, err));
    }
    return tw_json_members(json, read_placement, self, err);
}

static tw_status check_missing(const shard_index *self, tw_error *err) {
    const shard *first = NULL;
    size_t files = 0;
    size_t tensors = 0;
    for (const shard *at = self->shards; at < self->shards + self->count; at++) {
        if (!at->source) {
            first = first && strcmp(first->path, at->path) < 0 ? first : at;
            files++;
            tensors += at->listed;
        }
    }
    if (files == 1) {
        return TW_REFUSE(
            err, first->path,
            "this shard is missing, and with it %zu tensor%s that %s lists. Download it "
            "into the same folder",
            tensors, tensors == 1 ? "" : "s", self->path);
    }
    if (files > 1) {
        return TW_REFUSE(err, first->path,
                         "this shard and %zu more are missing, and with them %zu tensors that %s "
                         "lists. Download them into the same folder",
                         files - 1, tensors, self->path);
    }
    return TW_OK;
}

/* The frameworks load all that the shards hold, so a tensor may be in any of them. */
static tw_status find_strays(const shard_index *self, tw_error *err) {
    for (size_t i = 0; i < self->stray_count; i++) {
        const stray *at = &self->strays[i];
        if (!tw_store_find(self->checkpoint, self->first, self->checkpoint->count - self->first,
                           self->component, at->name)) {
            return TW_REFUSE(err, self->shards[at->shard].path,
                             "it lacks tensor \"%.200s\", which %s places there, and so does every "
                             "other shard. Use the index and the shards of one save",
                             at->name, self->path);
        }
    }
    return TW_OK;
}

/* Some tensors of one kind, for a warning. */
typedef struct tally {
    size_t count;
    tw_tensor example;
} tally;

static void count_in(tally *kind, const tw_entry *entry) {
    if (kind->count++ == 0) {
        kind->example = entry->tensor;
    }
}

/* Of the copies of one name, keeps the one that the index lists, if it lists any. */
static void drop_replaced(const shard_index *self, tally *replaced, tally *unlisted) {
    tw_entry *entries = self->checkpoint->entries;
    size_t kept = self->first;
    for (size_t at = self->first, end = at; at < self->checkpoint->count;) {
        bool has_listed = false;
        while (end < self->checkpoint->count &&
               strcmp(entries[end].tensor.name, entries[at].tensor.name) == 0) {
            has_listed |= entries[end++].is_listed;
        }
        for (; at < end; at++) {
            if (!entries[at].is_listed) {
                count_in(has_listed ? replaced : unlisted, &entries[at]);
            }
            if (entries[at].is_listed || !has_listed) {
                entries[kept++] = entries[at];
            }
        }
    }
    self->checkpoint->count = kept;
}

static tw_status reconcile(const shard_index *self, tw_error *err) {
    tw_checkpoint *checkpoint = self->checkpoint;
    tally replaced = {0};
    tally unlisted = {0};
    tw_store_order(checkpoint, self->first, checkpoint->count - self->first);
    TW_TRY(find_strays(self, err));
    drop_replaced(self, &replaced, &unlisted);
    if (replaced.count) {
        TW_TRY(tw_store_warn(checkpoint, self->path, err,
                             "it replaces %zu tensor%s, such as \"%.200s\", whose old copy in %s "
                             "is ignored",
                             replaced.count, replaced.count == 1 ? "" : "s", replaced.example.name,
                             replaced.example.file));
    }
    if (unlisted.count) {
        TW_TRY(tw_store_warn(checkpoint, self->path, err,
                             "it does not list %zu of its tensors, such as \"%.200s\" in %s, where "
                             "they are. They are used all the same",
                             unlisted.count, unlisted.example.name, unlisted.example.file));
    }
    return TW_OK;
}

static tw_status read_shards(shard_index *self, tw_json *json, tw_error *err) {
    TW_TRY(tw_json_members(json, read_section, self, err));
    TW_TRY(tw_json_end(json, err));
    if (self->count == 0) {
        return TW_REFUSE(err, self->path,
                         "it is not a shard index: it has no tensors in a weight_map. Name the "
                         "model's folder or its weights");
    }
    TW_TRY(check_missing(self, err));
    return reconcile(self, err);
}

tw_status tw_read_index(tw_checkpoint *checkpoint, const char *path, const char *component,
                        tw_error *err) {
    tw_json json;
    TW_TRY(tw_json_open(path, "a shard index", TW_MAX_HEADER_BYTES, &json, err));
    shard_index self = {checkpoint, path, component, json_object(), .first = checkpoint->count};
    tw_status status = self.numbers ? read_shards(&self, &json, err) : TW_FAIL_ALLOC(err);
    for (size_t i = 0; i < self.count; i++) {
        free(self.shards[i].path);
    }
    free(self.shards);
    free(self.strays);
    json_decref(self.numbers);
    tw_json_close(&json);
    return status;
}

tw_status tw_read_file(tw_checkpoint *checkpoint, const char *path, const char *component,
                       tw_error *err) {
    if (tw_ends_with(path, ".json")) {
        return tw_read_index(checkpoint, path, component, err);
    }
    TW_TRY(tw_read_weights(checkpoint, path, component, err));
    return tw_read_other_parts(checkpoint, err);
}
