/* Recipes as bytes, for another process that has the same library. The structs go as they are, and
 * each pointer to a file is followed up by that file's number. */
#include "base/error.h"
#include "base/util.h"
#include "os/os.h"
#include "recipe/recipe.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct header {
    char version[32];
    size_t file_count, recipe_count;
} header;

typedef struct file_record {
    uint64_t size;
    struct timespec modified;
    size_t path_bytes; /* which follow, with their NUL */
} file_record;

/* A piece's own file, then those of its coding's parts. Zero is none, and 1 the first. */
typedef size_t file_numbers[1 + TW_PARTS];

typedef struct writer {
    char *data; /* NULL while measuring */
    size_t used;
    tw_file **files;
    size_t file_count;
} writer;

static void put(writer *to, const void *from, size_t bytes) {
    if (to->data) {
        memcpy(to->data + to->used, from, bytes);
    }
    to->used += bytes;
}

static size_t number_of(writer *to, tw_file *file) {
    if (!file) {
        return 0;
    }
    for (size_t i = to->file_count; i > 0; i--) {
        if (to->files[i - 1] == file) {
            return i;
        }
    }
    to->files[to->file_count] = file;
    return ++to->file_count;
}

static void put_piece(writer *to, const tw_piece *piece) {
    file_numbers numbers = {number_of(to, piece->file)};
    for (int part = 0; piece->coding && part < TW_PARTS; part++) {
        numbers[1 + part] = number_of(to, piece->coding->parts[part].file);
    }
    put(to, numbers, sizeof numbers);
    put(to, piece, sizeof *piece);
    if (piece->coding) {
        /* Other threads change the count of references. */
        put(to, &piece->coding->parts, sizeof(tw_coding) - offsetof(tw_coding, parts));
    }
}

static void put_all(writer *to, tw_recipe *const *recipes, size_t count) {
    header head = {.file_count = to->file_count, .recipe_count = count};
    snprintf(head.version, sizeof head.version, "%s", tw_version());
    put(to, &head, sizeof head);
    for (size_t i = 0; i < to->file_count; i++) {
        const tw_file *file = to->files[i];
        file_record record = {file->size, file->modified, strlen(file->path) + 1};
        put(to, &record, sizeof record);
        put(to, file->path, record.path_bytes);
    }
    for (size_t i = 0; i < count; i++) {
        put(to, &recipes[i]->info, sizeof(tw_recipe_info));
        put(to, &recipes[i]->count, sizeof(size_t));
        for (size_t p = 0; p < recipes[i]->count; p++) {
            put_piece(to, &recipes[i]->pieces[p]);
        }
    }
}

tw_status tw_recipe_export(tw_recipe *const *recipes, size_t count, tw_exported **out,
                           tw_error *err) {
    *out = NULL;
    size_t spans = 1;
    for (size_t i = 0; i < count; i++) {
        spans += recipes[i]->span_count;
    }
    writer to = {.files = tw_os.calloc(spans, sizeof(tw_file *))};
    if (!to.files) {
        return TW_FAIL_ALLOC(err);
    }
    for (size_t i = 0; i < count; i++) {
        for (size_t s = 0; s < recipes[i]->span_count; s++) {
            number_of(&to, recipes[i]->spans[s].file);
        }
    }
    put_all(&to, recipes, count);
    tw_exported *result = tw_os.calloc(1, sizeof *result + to.file_count * sizeof(int) + to.used);
    if (result) {
        int *fds = (int *)(result + 1);
        for (size_t i = 0; i < to.file_count; i++) {
            fds[i] = to.files[i]->fd;
        }
        to.data = (char *)(fds + to.file_count);
        *result = (tw_exported){to.data, to.used, fds, to.file_count};
        to.used = 0;
        put_all(&to, recipes, count);
    }
    free(to.files);
    *out = result;
    return result ? TW_OK : TW_FAIL_ALLOC(err);
}

typedef struct reader {
    const char *data;
    size_t left;
    tw_file **files; /* by number */
    size_t file_count;
} reader;

static tw_status fail_foreign(tw_error *err) {
    return TW_FAIL(err, TW_ERR_ARGUMENT,
                   "these recipes were not exported by tensorweir %s, or are cut short. Run the "
                   "same version in both processes",
                   tw_version());
}

static tw_status take(reader *from, void *to, size_t bytes, tw_error *err) {
    if (bytes > from->left) {
        return fail_foreign(err);
    }
    memcpy(to, from->data, bytes);
    from->data += bytes;
    from->left -= bytes;
    return TW_OK;
}

/* It keeps the size and the time that the first process saw, so a change since then shows. */
static tw_status take_file(reader *from, int fd, tw_file **out, tw_error *err) {
    file_record record;
    TW_TRY(take(from, &record, sizeof record, err));
    if (record.path_bytes > from->left) {
        return fail_foreign(err);
    }
    char again[32];
    snprintf(again, sizeof again, "/proc/self/fd/%d", fd);
    TW_TRY(tw_file_open(again, out, err));
    char *path = tw_os.calloc(1, record.path_bytes + 1);
    if (!path) {
        return TW_FAIL_ALLOC(err);
    }
    free((*out)->path);
    (*out)->path = path;
    (*out)->size = record.size;
    (*out)->modified = record.modified;
    return take(from, path, record.path_bytes, err);
}

static tw_status take_piece(reader *from, tw_recipe *recipe, tw_error *err) {
    file_numbers numbers;
    tw_piece piece;
    TW_TRY(take(from, numbers, sizeof numbers, err));
    TW_TRY(take(from, &piece, sizeof piece, err));
    for (size_t i = 0; i < TW_COUNT(numbers); i++) {
        if (numbers[i] > from->file_count || !numbers[0]) {
            return fail_foreign(err);
        }
    }
    piece.file = from->files[numbers[0]];
    if (piece.coding) {
        tw_coding draft = {0};
        TW_TRY(take(from, &draft.parts, sizeof draft - offsetof(tw_coding, parts), err));
        for (int part = 0; part < TW_PARTS; part++) {
            draft.parts[part].file = from->files[numbers[1 + part]];
        }
        piece.coding = tw_coding_new(&draft);
        if (!piece.coding) {
            return TW_FAIL_ALLOC(err);
        }
    }
    tw_recipe_add(recipe, &piece);
    tw_coding_release(piece.coding);
    return TW_OK;
}

static tw_status take_all(reader *from, const int *fds, tw_recipe **out, size_t count,
                          tw_error *err) {
    header head;
    TW_TRY(take(from, &head, sizeof head, err));
    if (strncmp(head.version, tw_version(), sizeof head.version) != 0 ||
        head.file_count != from->file_count || head.recipe_count != count) {
        return fail_foreign(err);
    }
    for (size_t i = 0; i < from->file_count; i++) {
        TW_TRY(take_file(from, fds[i], &from->files[1 + i], err));
    }
    for (size_t i = 0; i < count; i++) {
        tw_recipe_info info;
        size_t pieces;
        TW_TRY(take(from, &info, sizeof info, err));
        TW_TRY(take(from, &pieces, sizeof pieces, err));
        if (pieces > from->left / sizeof(tw_piece)) {
            return fail_foreign(err);
        }
        TW_TRY(tw_recipe_new(info.dtype, info.rank, info.shape, pieces, &out[i], err));
        while (pieces--) {
            TW_TRY(take_piece(from, out[i], err));
        }
    }
    return TW_OK;
}

tw_status tw_recipe_import(const tw_exported *exported, tw_recipe **out, size_t count,
                           tw_error *err) {
    for (size_t i = 0; i < count; i++) {
        out[i] = NULL;
    }
    reader from = {exported->data, exported->size,
                   tw_os.calloc(1 + exported->fd_count, sizeof(tw_file *)), exported->fd_count};
    if (!from.files) {
        return TW_FAIL_ALLOC(err);
    }
    tw_status status = take_all(&from, exported->fds, out, count, err);
    for (size_t i = 0; status != TW_OK && i < count; i++) {
        tw_recipe_free(out[i]);
        out[i] = NULL;
    }
    for (size_t i = 1; i <= from.file_count; i++) {
        tw_file_release(from.files[i]);
    }
    free(from.files);
    return status;
}
