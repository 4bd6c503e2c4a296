/* Chooses the file to open in a model's folder, as from_pretrained does, and never by a guess. */
#include "catalog/json.h"
#include "catalog/readers.h"
#include "os/os.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

/* Names are shell patterns, with @ for a dot and the variant, or for nothing. Lists end in NULL,
 * and come in the order in which their framework tries them. */
static const char *const transformers_names[] = {"model@.safetensors",
                                                 "model.safetensors.index@.json", NULL};
static const char *const diffusers_names[] = {"diffusion_pytorch_model.safetensors.index@.json",
                                              "diffusion_pytorch_model.safetensors@.index.json",
                                              "diffusion_pytorch_model@.safetensors", NULL};
static const char *const pytorch_names[] = {"*pytorch_model@.bin", "*pytorch_model.bin.index@.json",
                                            "*pytorch_model.bin@.index.json", NULL};
static const char *const other_names[] = {"*@.safetensors", "*.safetensors.index@.json",
                                          "*.safetensors@.index.json", NULL};
static const char *const shard_names[] = {"*-[0-9]*-of-[0-9]*.safetensors", NULL};
static const char *const other_pytorch_names[] = {"*pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt",
                                                  NULL};
static const char *const gguf_names[] = {"*.gguf", NULL};
static const char *const part_names[] = {"*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9]*.gguf", NULL};
static const char *const config_names[] = {"config.json", NULL};
static const char *const processor_names[] = {"tokenizer_config.json", "*processor_config.json",
                                              NULL};

typedef struct listing {
    const char *folder;
    char **names;
    size_t count;
} listing;

static bool matches(const char *name, const char *pattern, const char *variant) {
    char expanded[2 * NAME_MAX];
    const char *mark = strchr(pattern, '@');
    if (mark) {
        snprintf(expanded, sizeof expanded, "%.*s%s%s%s", (int)(mark - pattern), pattern,
                 variant ? "." : "", variant ? variant : "", mark + 1);
    }
    return fnmatch(mark ? expanded : pattern, name, 0) == 0;
}

static bool matches_any(const char *name, const char *const *patterns, const char *variant) {
    while (*patterns && !matches(name, *patterns, variant)) {
        patterns++;
    }
    return *patterns != NULL;
}

static const char *find(const listing *files, const char *const *patterns, const char *variant) {
    for (; *patterns; patterns++) {
        for (size_t i = 0; i < files->count; i++) {
            if (matches(files->names[i], *patterns, variant)) {
                return files->names[i];
            }
        }
    }
    return NULL;
}

static tw_status refuse_listing(const listing *files, tw_error *err) {
    return TW_REFUSE(err, files->folder, "cannot list it: %s. Check the path and its permissions",
                     strerror(errno));
}

static tw_status add_names(listing *files, DIR *folder, tw_error *err) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry) {
            return errno ? refuse_listing(files, err) : TW_OK;
        }
        /* Hidden files include the ._ twins that macOS leaves on other systems' disks. */
        if (entry->d_name[0] == '.') {
            continue;
        }
        char **names = tw_grow(files->names, files->count, sizeof *names);
        if (!names) {
            return TW_FAIL_ALLOC(err);
        }
        files->names = names;
        names[files->count] = tw_strdup(entry->d_name);
        if (!names[files->count++]) {
            return TW_FAIL_ALLOC(err);
        }
    }
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static tw_status list(listing *files, tw_error *err) {
    DIR *folder = tw_os.opendir(files->folder);
    if (!folder) {
        return refuse_listing(files, err);
    }
    tw_status status = add_names(files, folder, err);
    closedir(folder);
    if (status == TW_OK && files->count > 0) {
        qsort(files->names, files->count, sizeof *files->names, compare_names);
    }
    return status;
}

static tw_status refuse_several(const listing *files, const char *a, const char *b, tw_error *err) {
    return TW_REFUSE(err, files->folder,
                     "it holds several checkpoints, such as %s and %s. Name the file to open", a,
                     b);
}

static tw_status refuse_pytorch(const listing *files, const char *name, tw_error *err) {
    return TW_REFUSE(err, files->folder, "its weights are in PyTorch's format (%s). %s", name,
                     TW_PYTORCH_REMEDY);
}

/* A file under one of the frameworks' names, in any variant. */
static const char *find_variant(const listing *files) {
    const char *name = find(files, transformers_names, "*");
    return name ? name : find(files, diffusers_names, "*");
}

static bool are_parts_of_one(const char *a, const char *b) {
    size_t stem = tw_less(strlen(a), strlen("00001-of-00002.gguf"));
    size_t number = strlen("00001");
    return b && matches_any(a, part_names, NULL) && matches_any(b, part_names, NULL) &&
           strlen(a) == strlen(b) && strncmp(a, b, stem) == 0 &&
           strcmp(a + stem + number, b + stem + number) == 0;
}

/* The one file or index that has some other name. */
static tw_status choose_other(const listing *files, const char *const *patterns,
                              const char *variant, const char **chosen, tw_error *err) {
    for (size_t i = 0; i < files->count; i++) {
        const char *name = files->names[i];
        if (matches_any(name, patterns, variant) && !matches_any(name, shard_names, NULL)) {
            if (*chosen && !are_parts_of_one(*chosen, name)) {
                return refuse_several(files, *chosen, name, err);
            }
            *chosen = *chosen ? *chosen : name;
        }
    }
    return TW_OK;
}

static tw_status choose(const listing *files, const char *variant, const char **chosen,
                        tw_error *err) {
    const char *transformers = find(files, transformers_names, variant);
    const char *diffusers = find(files, diffusers_names, variant);
    if (transformers && diffusers) {
        return refuse_several(files, diffusers, transformers, err);
    }
    *chosen = transformers ? transformers : diffusers;
    if (*chosen) {
        return TW_OK;
    }
    /* Beside the model's own files, any other is an adapter or the like. */
    const char *pytorch = find(files, pytorch_names, variant);
    if (pytorch) {
        return refuse_pytorch(files, pytorch, err);
    }
    if (find_variant(files) || find(files, pytorch_names, "*")) {
        return TW_OK;
    }
    TW_TRY(choose_other(files, other_names, variant, chosen, err));
    if (!find(files, other_names, NULL)) {
        TW_TRY(choose_other(files, gguf_names, NULL, chosen, err));
    }
    if (*chosen && !tw_ends_with(*chosen, ".json") && find(files, shard_names, NULL)) {
        *chosen = NULL;
    }
    return TW_OK;
}

/* Nothing was chosen. That is an error if the folder holds weights all the same. */
static tw_status explain_none(const listing *files, const char *variant, tw_error *err) {
    const char *name = find_variant(files);
    if (name && !variant) {
        return TW_REFUSE(
            err, files->folder,
            "it holds only variants, such as %s. Ask for the variant, or name the file", name);
    }
    const char *shard = find(files, shard_names, NULL);
    name = name ? name : find(files, other_names, NULL);
    if (name && variant && name != shard) {
        return TW_REFUSE(err, files->folder,
                         "it has no variant \"%s\", but holds %s. Ask for another variant, or none",
                         variant, name);
    }
    if (shard) {
        return TW_REFUSE(err, files->folder,
                         "it holds shards, such as %s, but not their index. Download the "
                         ".safetensors.index.json file too",
                         shard);
    }
    name = find(files, other_pytorch_names, NULL);
    return name ? refuse_pytorch(files, name, err) : TW_OK;
}

static tw_status note_named(tw_json *json, const char *key, void *context, tw_error *err) {
    json_t **named = context;
    return !*named && strcmp(key, "transformers_weights") == 0 ? tw_json_value(json, named, err)
                                                               : tw_json_skip(json, err);
}

/* A config may name the file that transformers loads. One that is damaged names none. */
static tw_status read_named(const listing *files, json_t **named, tw_error *err) {
    if (!find(files, config_names, NULL)) {
        return TW_OK;
    }
    char *path = tw_path_join(files->folder, config_names[0]);
    tw_json json;
    tw_status status =
        path ? tw_json_open(path, "a config", TW_JSON_MAX_BYTES, &json, err) : TW_FAIL_ALLOC(err);
    if (status == TW_OK) {
        status = tw_json_members(&json, note_named, named, err);
        tw_json_close(&json);
    }
    const char *name = tw_json_string(*named);
    status = status == TW_ERR_CHECKPOINT ? TW_OK : status;
    if (status == TW_OK && name && !tw_path_stays_inside(name)) {
        status =
            TW_REFUSE(err, path, "its transformers_weights leads out of its folder. Correct it");
    }
    free(path);
    return status;
}

/* `name` is the config's choice, or NULL. */
static tw_status read_listed(tw_checkpoint *checkpoint, tw_model_folder *folder,
                             const listing *files, const char *name, tw_error *err) {
    if (!name) {
        TW_TRY(choose(files, folder->variant, &name, err));
    }
    folder->has_variant = folder->variant && name;
    if (!name && folder->variant && folder->variant_optional) {
        TW_TRY(choose(files, NULL, &name, err));
    }
    folder->has_weights = name != NULL;
    folder->has_config = find(files, config_names, NULL) && !find(files, processor_names, NULL);
    if (!name) {
        return explain_none(files, folder->variant, err);
    }
    char *path = tw_path_join(folder->path, name);
    tw_status status =
        path ? tw_read_file(checkpoint, path, folder->component, err) : TW_FAIL_ALLOC(err);
    free(path);
    return status;
}

tw_status tw_read_model(tw_checkpoint *checkpoint, tw_model_folder *folder, tw_error *err) {
    if (folder->variant &&
        (strpbrk(folder->variant, "*?[\\/") || strlen(folder->variant) > NAME_MAX)) {
        return TW_REFUSE(err, folder->path,
                         "\"%.200s\" cannot be a variant. Give a part of a file name, such as fp16",
                         folder->variant);
    }
    listing files = {.folder = folder->path};
    tw_status status = list(&files, err);
    json_t *named = NULL;
    if (status == TW_OK) {
        status = read_named(&files, &named, err);
    }
    if (status == TW_OK) {
        status = read_listed(checkpoint, folder, &files, tw_json_string(named), err);
    }
    json_decref(named);
    for (size_t i = 0; i < files.count; i++) {
        free(files.names[i]);
    }
    free(files.names);
    return status;
}
