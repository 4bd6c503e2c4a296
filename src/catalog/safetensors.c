/* A little-endian u64 length, that many bytes of JSON, and the tensors' bytes with no gaps. */
#include "catalog/json.h"
#include "catalog/readers.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>

#define LENGTH_BYTES 8
#define LEAST_ENTRY_BYTES 48

typedef struct header {
    tw_checkpoint *checkpoint;
    const char *path;
    uint64_t data_start;
    bool has_metadata;
} header;

static uint64_t header_length(const tw_head *head) {
    uint64_t length;
    memcpy(&length, head->bytes, sizeof length);
    return le64toh(length);
}

bool tw_safetensors_matches(const tw_head *head) {
    /* Text and other formats' signatures fill the length's upper bytes. */
    size_t start = LENGTH_BYTES + strspn(head->bytes + LENGTH_BYTES, " \t\r\n");
    uint64_t length = header_length(head);
    return length > 0 && length >> 48 == 0 && (head->bytes[start] == '{' || start == head->length);
}

static tw_status read_metadata(header *self, const tw_json *json, json_t *value, tw_error *err) {
    bool valid = !self->has_metadata && (json_is_null(value) || json_is_object(value));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
        valid = valid && json_is_string(json_object_iter_value(at));
    }
    if (!valid) {
        return TW_REFUSE(err, self->path,
                         "its __metadata__ must be one object of strings. Save it again");
    }
    self->has_metadata = true;
    if (json_is_null(value)) {
        return TW_OK;
    }
    return tw_store_text(self->checkpoint, self->path, json->text, json->length,
                         &self->checkpoint->sources->metadata, err);
}

static bool read_sizes(const json_t *array, uint64_t *sizes) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0) {
            return false;
        }
        sizes[i] = (uint64_t)json_integer_value(item);
    }
    return json_is_array(array);
}

static tw_status refuse_tensor(const header *self, const char *name, const char *fault,
                               tw_error *err) {
    return TW_REFUSE(err, self->path, "tensor \"%.200s\" %s. " TW_WRITTEN_WRONGLY, name, fault);
}

static tw_status read_type(const header *self, const json_t *entry, tw_tensor *tensor,
                           tw_error *err) {
    const char *dtype = tw_json_string(json_object_get(entry, "dtype"));
    if (!dtype) {
        return refuse_tensor(self, tensor->name, "has no dtype", err);
    }
    tensor->dtype = tw_dtype_parse(dtype);
    if (!tw_dtype_bits(tensor->dtype) || strcmp(dtype, tw_dtype_name(tensor->dtype)) != 0) {
        return TW_REFUSE(err, self->path,
                         "tensor \"%.200s\" has the unknown dtype \"%.40s\". Try a newer "
                         "tensorweir, or save it in another dtype",
                         tensor->name, dtype);
    }
    const json_t *shape = json_object_get(entry, "shape");
    if (json_array_size(shape) > TW_MAX_RANK) {
        return TW_REFUSE(err, self->path,
                         "tensor \"%.200s\" has %zu dimensions, past the limit of %d. Save it with "
                         "fewer",
                         tensor->name, json_array_size(shape), TW_MAX_RANK);
    }
    tensor->rank = (int)json_array_size(shape);
    if (!read_sizes(shape, tensor->shape) || !tw_tensor_measure(tensor)) {
        return refuse_tensor(self, tensor->name, "has no valid shape", err);
    }
    return TW_OK;
}

static tw_status read_tensor(const header *self, const char *name, const json_t *entry,
                             tw_error *err) {
    tw_tensor tensor = {.name = name};
    TW_TRY(read_type(self, entry, &tensor, err));
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t range[2] = {0};
    if (json_array_size(offsets) != 2 || !read_sizes(offsets, range) || range[0] > range[1]) {
        return refuse_tensor(self, name, "has no valid data_offsets", err);
    }
    if (range[1] - range[0] != tensor.bytes) {
        return TW_REFUSE(err, self->path,
                         "tensor \"%.200s\" has %" PRIu64 " bytes, but its shape and dtype need "
                         "%" PRIu64 ". " TW_WRITTEN_WRONGLY,
                         name, range[1] - range[0], tensor.bytes);
    }
    tensor.offset = self->data_start + range[0];
    return tw_store_tensor(self->checkpoint, &tensor, err);
}

static tw_status read_member(tw_json *json, const char *key, void *self, tw_error *err) {
    json_t *value;
    TW_TRY(tw_json_value(json, &value, err));
    tw_status status = strcmp(key, "__metadata__") == 0 ? read_metadata(self, json, value, err)
                                                        : read_tensor(self, key, value, err);
    json_decref(value);
    return status;
}

static tw_status read_header(header *self, tw_json *json, tw_error *err) {
    /* Counting is much quicker than parsing, so a refusal for the count comes first. */
    if (self->checkpoint->count + self->data_start / LEAST_ENTRY_BYTES > TW_MAX_TENSORS) {
        size_t members;
        TW_TRY(tw_json_count(json, &members, err));
        TW_TRY(tw_store_has_room(self->checkpoint, self->path, tw_less(members, 1), err));
    }
    TW_TRY(tw_json_members(json, read_member, self, err));
    return tw_json_end(json, err);
}

static tw_status check_size(const header *self, uint64_t size, tw_error *err) {
    uint64_t end;
    TW_TRY(tw_store_check_places(self->checkpoint, self->data_start, false, &end, err));
    if (size > end) {
        return tw_store_warn(self->checkpoint, self->path, err,
                             "%" PRIu64 " bytes after the last tensor are ignored", size - end);
    }
    return TW_OK;
}

tw_status tw_safetensors_read(tw_checkpoint *checkpoint, const tw_head *head, tw_error *err) {
    tw_file *file = checkpoint->sources->file;
    uint64_t length = header_length(head);
    if (length > TW_MAX_HEADER_BYTES) {
        return TW_REFUSE(err, file->path,
                         "its header of %" PRIu64 " bytes passes the limit of %d. " TW_CHECK_SOURCE,
                         length, TW_MAX_HEADER_BYTES);
    }
    header self = {checkpoint, file->path, LENGTH_BYTES + length, false};
    if (file->size < self.data_start) {
        return TW_REFUSE(err, file->path,
                         "the file is truncated inside its header: at least %" PRIu64
                         " bytes are missing. " TW_DOWNLOAD_AGAIN,
                         self.data_start - file->size);
    }
    tw_json json = tw_json_range(file, LENGTH_BYTES, self.data_start);
    tw_status status = read_header(&self, &json, err);
    tw_json_close(&json);
    return status == TW_OK ? check_size(&self, file->size, err) : status;
}
