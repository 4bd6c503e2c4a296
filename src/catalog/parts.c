/* A GGUF file in parts, named STEM-00001-of-00003.gguf and so on. Each is a GGUF file of its own,
 * but only the first has the model's settings. */
#include "catalog/readers.h"
#include "os/os.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define ENDING "-%05" PRIu64 "-of-%05" PRIu64 ".gguf"
#define SAME_SET "Put the parts of one file together, under the names that they were given"

static tw_status read_part(tw_checkpoint *checkpoint, const tw_source *opened, const char *path,
                           uint64_t number, tw_error *err) {
    if (tw_path_is_absent(path)) {
        return TW_REFUSE(err, path,
                         "part %" PRIu64 " of %" PRIu64 " is missing. Download it into the same "
                         "folder",
                         number + 1, opened->part.count);
    }
    TW_TRY(tw_read_weights(checkpoint, path, opened->component, err));
    const tw_file_part *found = &checkpoint->sources->part;
    if (found->number != number || found->count != opened->part.count ||
        found->tensors != opened->part.tensors) {
        return TW_REFUSE(err, path, "it is not part %" PRIu64 " of the same file as %s. " SAME_SET,
                         number + 1, opened->file->path);
    }
    return TW_OK;
}

tw_status tw_read_other_parts(tw_checkpoint *checkpoint, tw_error *err) {
    tw_source *opened = checkpoint->sources;
    const tw_file_part part = opened->part;
    const char *path = opened->file->path;
    if (part.count < 2) {
        return TW_OK;
    }
    char ending[64];
    snprintf(ending, sizeof ending, ENDING, part.number + 1, part.count);
    if (part.number >= part.count || !tw_ends_with(path, ending)) {
        return TW_REFUSE(err, path,
                         "it is part %" PRIu64 " of %" PRIu64 " of a GGUF file, and the others are "
                         "found by their names. Rename it to end in %s",
                         part.number + 1, part.count, ending);
    }
    int stem = (int)(strlen(path) - strlen(ending));
    const char *metadata = opened->metadata;
    for (uint64_t number = 0; number < part.count; number++) {
        if (number != part.number) {
            char *other = tw_format("%.*s" ENDING, stem, path, number + 1, part.count);
            tw_status status =
                other ? read_part(checkpoint, opened, other, number, err) : TW_FAIL_ALLOC(err);
            free(other);
            TW_TRY(status);
            metadata = number == 0 ? checkpoint->sources->metadata : metadata;
        }
    }
    for (tw_source *source = checkpoint->sources; source != opened->next; source = source->next) {
        source->metadata = metadata;
    }
    size_t tensors = checkpoint->count - opened->first;
    if (part.tensors && tensors != part.tensors) {
        return TW_REFUSE(err, path,
                         "its parts hold %zu tensors, where it says %" PRIu64 ". " SAME_SET,
                         tensors, part.tensors);
    }
    return TW_OK;
}
