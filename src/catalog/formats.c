#include "catalog/readers.h"

#include <fnmatch.h>

static const struct {
    bool (*matches)(const tw_head *head);
    tw_status (*read)(tw_checkpoint *checkpoint, const tw_head *head, tw_error *err);
} formats[] = {
    {tw_gguf_matches, tw_gguf_read},
    {tw_safetensors_matches, tw_safetensors_read},
};

/* Before GGUF had parts, people cut large files at any byte. Such a piece is whole as it is. */
static bool is_piece(const char *path) {
    return fnmatch("*.gguf.part[0-9]*of[0-9]*", tw_path_name(path), 0) == 0 ||
           fnmatch("*.gguf-split-[a-z]", tw_path_name(path), 0) == 0;
}

tw_status tw_read_weights(tw_checkpoint *checkpoint, const char *path, const char *component,
                          tw_error *err) {
    TW_TRY(tw_store_source(checkpoint, path, component, err));
    if (is_piece(path)) {
        return TW_REFUSE(err, path,
                         "it is one piece of a file that was cut up. Join the pieces in order with "
                         "`cat`, under a name that ends in .gguf");
    }
    const tw_source *source = checkpoint->sources;
    tw_head head;
    TW_TRY(tw_head_read(source->file, &head, err));
    for (size_t i = 0; i < TW_COUNT(formats); i++) {
        if (formats[i].matches(&head)) {
            TW_TRY(formats[i].read(checkpoint, &head, err));
            return tw_store_sort(checkpoint, source->first, source->count, err);
        }
    }
    return tw_refuse_foreign(source->file, &head, "a safetensors file", err);
}
