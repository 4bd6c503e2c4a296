/* The catalog as its readers fill it. A step that fails leaves it fit only to be closed. */
#ifndef TW_CATALOG_STORE_H
#define TW_CATALOG_STORE_H

#include "base/error.h"
#include "base/util.h"
#include "catalog/catalog.h"

/* Together these keep any input within 256 MiB. docs/formats.md states them. */
#define TW_MAX_TENSORS 1000000
#define TW_MAX_FILES 10000
#define TW_MAX_HEADER_BYTES 100000000
#define TW_MAX_TEXT_BYTES (64 * TW_MIB)
#define TW_MAX_NAME_BYTES 4096

/* `return TW_REFUSE(err, path, "the cause. The remedy", ...)` */
#define TW_REFUSE(err, path, ...)                                                                  \
    (tw_refusal_set(err, path, __VA_ARGS__), (tw_status)TW_ERR_CHECKPOINT)
/* The first is for bytes that were lost or spoilt. The second is for a header that parses but
 * contradicts itself, which a new download would only repeat. */
#define TW_DOWNLOAD_AGAIN "Download it again"
#define TW_WRITTEN_WRONGLY "It was written that way: save it again, or tell its author"
#define TW_CHECK_SOURCE "Check that it is a checkpoint, and report it if so"

void tw_refusal_set(tw_error *err, const char *path, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* What a file says of the set that it is a part of; zeros if it stands alone. */
typedef struct tw_file_part {
    uint64_t number; /* from 0 */
    uint64_t count;
    uint64_t tensors; /* in all parts */
} tw_file_part;

typedef struct tw_source {
    tw_file *file;
    const char *component;
    const char *metadata;
    tw_file_part part;
    size_t first; /* its entries are entries[first .. first + count), until a wider sort */
    size_t count;
    struct tw_source *next;
} tw_source;

typedef struct tw_entry {
    tw_tensor tensor;
    const tw_source *source;
    bool is_listed; /* a shard index places it in this file */
} tw_entry;

struct tw_checkpoint {
    tw_entry *entries;
    size_t count;
    tw_source *sources; /* the newest first */
    size_t source_count;
    const char **warnings;
    size_t warning_count;
    struct tw_text_block *text;
    size_t text_bytes;
};

/* Makes room for one more item in an array that only this function has grown. Returns the array,
 * or NULL with the old one intact. */
void *tw_grow(void *items, size_t count, size_t item_bytes);

/* Copies `length` bytes and a NUL, to live as long as the checkpoint. `path` is for messages. */
TW_NODISCARD tw_status tw_store_text(tw_checkpoint *checkpoint, const char *path, const char *text,
                                     size_t length, const char **out, tw_error *err);

TW_NODISCARD tw_status tw_store_warn(tw_checkpoint *checkpoint, const char *path, tw_error *err,
                                     const char *format, ...) __attribute__((format(printf, 4, 5)));

/* Opens a file as `checkpoint->sources`, which the tensors that follow belong to. */
TW_NODISCARD tw_status tw_store_source(tw_checkpoint *checkpoint, const char *path,
                                       const char *component, tw_error *err);

/* Fails unless `more` tensors, from the file at `path`, stay within the limit. */
TW_NODISCARD tw_status tw_store_has_room(const tw_checkpoint *checkpoint, const char *path,
                                         size_t more, tw_error *err);

/* Sets `bytes` from the dtype and the shape. False on overflow, or for a part of a byte. */
bool tw_tensor_measure(tw_tensor *tensor);

/* Copies `tensor` and its name, and fills in its component and file. */
TW_NODISCARD tw_status tw_store_tensor(tw_checkpoint *checkpoint, const tw_tensor *tensor,
                                       tw_error *err);

/* Checks that the newest source's tensors follow one another from `start` on, inside the file, and
 * finds where the last one ends. */
TW_NODISCARD tw_status tw_store_check_places(tw_checkpoint *checkpoint, uint64_t start, bool gaps,
                                             uint64_t *end, tw_error *err);

/* Puts entries in the public order, which tw_store_find needs. */
void tw_store_order(tw_checkpoint *checkpoint, size_t first, size_t count);

/* The same, but fails if a name occurs twice. */
TW_NODISCARD tw_status tw_store_sort(tw_checkpoint *checkpoint, size_t first, size_t count,
                                     tw_error *err);

const tw_entry *tw_store_find(const tw_checkpoint *checkpoint, size_t first, size_t count,
                              const char *component, const char *name);

#endif
