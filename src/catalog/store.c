#include "catalog/store.h"

#include "catalog/files.h"
#include "kernels/blocks.h"
#include "os/os.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct tw_text_block {
    struct tw_text_block *next;
    size_t room;
    char bytes[]; /* filled from the end */
} tw_text_block;

static void set_message(tw_error *err, const char *path, const char *format, va_list arguments) {
    char cause[sizeof err->message];
    vsnprintf(cause, sizeof cause, format, arguments);
    tw_error_set(err, "%s: %s", path, cause);
}

void tw_refusal_set(tw_error *err, const char *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_message(err, path, format, arguments);
    va_end(arguments);
}

void *tw_grow(void *items, size_t count, size_t item_bytes) {
    bool full = (count & (count - 1)) == 0;
    return full ? tw_os.realloc(items, tw_max(1, 2 * count) * item_bytes) : items;
}

tw_status tw_store_text(tw_checkpoint *checkpoint, const char *path, const char *text,
                        size_t length, const char **out, tw_error *err) {
    checkpoint->text_bytes += length + 1;
    if (checkpoint->text_bytes > TW_MAX_TEXT_BYTES) {
        return TW_REFUSE(err, path,
                         "the checkpoint's names and metadata pass the limit of %d MiB. %s",
                         (int)(TW_MAX_TEXT_BYTES / TW_MIB), TW_CHECK_SOURCE);
    }
    tw_text_block *block = checkpoint->text;
    if (!block || block->room <= length) {
        size_t room = tw_max(length + 1, 64 * TW_KIB);
        block = tw_os.calloc(1, sizeof *block + room);
        if (!block) {
            return TW_FAIL_ALLOC(err);
        }
        block->next = checkpoint->text;
        block->room = room;
        checkpoint->text = block;
    }
    block->room -= length + 1;
    *out = memcpy(block->bytes + block->room, text, length);
    return TW_OK;
}

tw_status tw_store_warn(tw_checkpoint *checkpoint, const char *path, tw_error *err,
                        const char *format, ...) {
    const char **warnings =
        tw_grow(checkpoint->warnings, checkpoint->warning_count, sizeof *warnings);
    if (!warnings) {
        return TW_FAIL_ALLOC(err);
    }
    checkpoint->warnings = warnings;
    tw_error line;
    va_list arguments;
    va_start(arguments, format);
    set_message(&line, path, format, arguments);
    va_end(arguments);
    return tw_store_text(checkpoint, path, line.message, strlen(line.message),
                         &warnings[checkpoint->warning_count++], err);
}

tw_status tw_store_source(tw_checkpoint *checkpoint, const char *path, const char *component,
                          tw_error *err) {
    if (checkpoint->source_count++ == TW_MAX_FILES) {
        return TW_REFUSE(err, path, "the checkpoint passes the limit of %d files. %s", TW_MAX_FILES,
                         "Save it in larger shards");
    }
    tw_source *source = tw_os.calloc(1, sizeof *source);
    if (!source) {
        return TW_FAIL_ALLOC(err);
    }
    *source =
        (tw_source){.metadata = "{}", .first = checkpoint->count, .next = checkpoint->sources};
    checkpoint->sources = source;
    TW_TRY(tw_store_text(checkpoint, path, component, strlen(component), &source->component, err));
    return tw_open_download(path, &source->file, err);
}

tw_status tw_store_has_room(const tw_checkpoint *checkpoint, const char *path, size_t more,
                            tw_error *err) {
    if (more > TW_MAX_TENSORS - checkpoint->count) {
        return TW_REFUSE(err, path, "the checkpoint passes the limit of %d tensors. %s",
                         TW_MAX_TENSORS, TW_CHECK_SOURCE);
    }
    return TW_OK;
}

bool tw_tensor_measure(tw_tensor *tensor) {
    /* Zeros are left out of the product, so that no part of a shape overflows for a later user. */
    tw_block_size block = tw_block_size_of(tensor->dtype);
    uint64_t bits = block.bytes ? block.bytes : tw_dtype_bits(tensor->dtype);
    uint64_t per_byte = block.bytes ? block.elements : 8;
    bool empty = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        empty |= tensor->shape[axis] == 0;
        if (__builtin_mul_overflow(bits, tw_max(tensor->shape[axis], 1), &bits)) {
            return false;
        }
    }
    tensor->bytes = empty ? 0 : bits / per_byte;
    return empty || (block.bytes ? bits / block.bytes : bits) % per_byte == 0;
}

tw_status tw_store_tensor(tw_checkpoint *checkpoint, const tw_tensor *tensor, tw_error *err) {
    tw_source *source = checkpoint->sources;
    tw_entry entry = {.tensor = *tensor, .source = source};
    entry.tensor.component = source->component;
    entry.tensor.file = source->file->path;
    TW_TRY(tw_store_has_room(checkpoint, source->file->path, 1, err));
    TW_TRY(tw_store_text(checkpoint, source->file->path, tensor->name, strlen(tensor->name),
                         &entry.tensor.name, err));
    tw_entry *entries = tw_grow(checkpoint->entries, checkpoint->count, sizeof entry);
    if (!entries) {
        return TW_FAIL_ALLOC(err);
    }
    checkpoint->entries = entries;
    entries[checkpoint->count++] = entry;
    source->count++;
    return TW_OK;
}

static int compare_places(const void *left, const void *right) {
    const tw_tensor *a = left;
    const tw_tensor *b = right;
    if (a->offset != b->offset) {
        return a->offset < b->offset ? -1 : 1;
    }
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

tw_status tw_store_check_places(tw_checkpoint *checkpoint, uint64_t start, bool gaps, uint64_t *end,
                                tw_error *err) {
    const tw_source *source = checkpoint->sources;
    const tw_file *file = source->file;
    *end = start;
    if (source->count == 0) {
        return TW_OK;
    }
    tw_entry *entries = checkpoint->entries + source->first;
    qsort(entries, source->count, sizeof *entries, compare_places);
    for (size_t i = 0; i < source->count; i++) {
        const tw_tensor *tensor = &entries[i].tensor;
        if (tensor->offset < *end || (tensor->offset > *end && !gaps)) {
            return TW_REFUSE(err, file->path, "tensor \"%.200s\" %s. " TW_WRITTEN_WRONGLY,
                             tensor->name,
                             tensor->offset < *end ? "overlaps the one before it"
                                                   : "comes after a gap in the data");
        }
        *end = tensor->offset + tensor->bytes;
    }
    if (file->size < *end) {
        return TW_REFUSE(err, file->path,
                         "the file is truncated: %" PRIu64 " bytes are missing (it has %" PRIu64
                         " of %" PRIu64 "). " TW_DOWNLOAD_AGAIN,
                         *end - file->size, file->size, *end);
    }
    return TW_OK;
}

/* strverscmp puts "2" before "10". Names that it finds equal are the same bytes. */
static int compare_entries(const void *left, const void *right) {
    const tw_tensor *a = left;
    const tw_tensor *b = right;
    int order = a->component == b->component ? 0 : strverscmp(a->component, b->component);
    return order ? order : strverscmp(a->name, b->name);
}

static tw_status refuse_twice(const tw_entry *a, const tw_entry *b, tw_error *err) {
    if (a->source == b->source) {
        return TW_REFUSE(err, a->tensor.file,
                         "it holds two tensors named \"%.200s\". Save it again", a->tensor.name);
    }
    return TW_REFUSE(err, a->tensor.file,
                     "tensor \"%.200s\" is also in %s, and nothing says which is meant. Keep the "
                     "files of one save, or list the tensor in their index",
                     a->tensor.name, b->tensor.file);
}

void tw_store_order(tw_checkpoint *checkpoint, size_t first, size_t count) {
    if (count > 0) {
        qsort(checkpoint->entries + first, count, sizeof(tw_entry), compare_entries);
    }
}

tw_status tw_store_sort(tw_checkpoint *checkpoint, size_t first, size_t count, tw_error *err) {
    tw_store_order(checkpoint, first, count);
    const tw_entry *entries = checkpoint->entries;
    for (size_t i = first + 1; i < first + count; i++) {
        if (compare_entries(&entries[i - 1], &entries[i]) == 0) {
            return refuse_twice(&entries[i - 1], &entries[i], err);
        }
    }
    return TW_OK;
}

const tw_entry *tw_store_find(const tw_checkpoint *checkpoint, size_t first, size_t count,
                              const char *component, const char *name) {
    tw_tensor key = {.name = name, .component = component};
    return count ? bsearch(&key, checkpoint->entries + first, count, sizeof(tw_entry),
                           compare_entries)
                 : NULL;
}

void tw_checkpoint_close(tw_checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    while (checkpoint->sources) {
        tw_source *source = checkpoint->sources;
        checkpoint->sources = source->next;
        tw_file_release(source->file);
        free(source);
    }
    while (checkpoint->text) {
        tw_text_block *block = checkpoint->text;
        checkpoint->text = block->next;
        free(block);
    }
    free(checkpoint->warnings);
    free(checkpoint->entries);
    free(checkpoint);
}
