/* "GGUF", a version, two counts, key-value pairs, tensor entries, and then the aligned data. */
#include "catalog/json.h"
#include "catalog/readers.h"
#include "kernels/blocks.h"

#include <endian.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_PAIRS 65536
#define MAX_SETTINGS 256
#define MAX_NESTING 8
#define ARCHITECTURE "general.architecture"
#define SHAPE_PREFIX "comfy.gguf.orig_shape."

enum {
    VALUE_F32 = 6,
    VALUE_STRING = 8,
    VALUE_ARRAY = 9
};

/* Bytes of each type of value; 0 for strings and arrays. */
static const uint8_t value_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

static const tw_dtype dtypes[] = {
    [0] = TW_F32,      [1] = TW_F16,    [2] = TW_Q4_0,     [3] = TW_Q4_1,    [6] = TW_Q5_0,
    [7] = TW_Q5_1,     [8] = TW_Q8_0,   [10] = TW_Q2_K,    [11] = TW_Q3_K,   [12] = TW_Q4_K,
    [13] = TW_Q5_K,    [14] = TW_Q6_K,  [20] = TW_IQ4_NL,  [23] = TW_IQ4_XS, [24] = TW_I8,
    [25] = TW_I16,     [26] = TW_I32,   [27] = TW_I64,     [28] = TW_F64,    [30] = TW_BF16,
    [19] = TW_IQ1_S,   [29] = TW_IQ1_M, [16] = TW_IQ2_XXS, [17] = TW_IQ2_XS, [22] = TW_IQ2_S,
    [18] = TW_IQ3_XXS, [21] = TW_IQ3_S, [34] = TW_TQ1_0,   [35] = TW_TQ2_0,  [39] = TW_MXFP4,
    [40] = TW_NVFP4};

static const char *const unsupported_types[] = {[9] = "Q8_1", [15] = "Q8_K", [41] = "Q1_0"};

typedef struct header {
    tw_checkpoint *checkpoint;
    tw_file *file;
    tw_error *err;
    uint64_t at;
    uint64_t alignment;
    json_t *settings;    /* what is kept as metadata */
    json_t *shapes;      /* ComfyUI's, by tensor */
    uint64_t begin, end; /* of what the buffer holds */
    char buffer[4 * TW_MAX_NAME_BYTES];
} header;

bool tw_gguf_matches(const tw_head *head) {
    return tw_starts_with(head->bytes, "GGUF");
}

static tw_status refuse_damage(const header *self, const char *fault) {
    return TW_REFUSE(self->err, self->file->path,
                     "its GGUF header is not valid before byte %" PRIu64 ": %s. If its checksum "
                     "is the published one, tell its author",
                     self->at, fault);
}

static tw_status skip(header *self, uint64_t bytes) {
    if (bytes > self->file->size - self->at) {
        return TW_REFUSE(self->err, self->file->path,
                         "the file is truncated inside its header. " TW_DOWNLOAD_AGAIN);
    }
    self->at += bytes;
    if (self->at > TW_MAX_HEADER_BYTES) {
        return TW_REFUSE(self->err, self->file->path,
                         "its header passes the limit of %d bytes. " TW_CHECK_SOURCE,
                         TW_MAX_HEADER_BYTES);
    }
    return TW_OK;
}

static tw_status read_bytes(header *self, size_t bytes, void *to) {
    uint64_t start = self->at;
    TW_TRY(skip(self, bytes));
    if (self->at > self->end) {
        self->begin = start;
        self->end = tw_min(start + sizeof self->buffer, self->file->size);
        TW_TRY(tw_file_read(self->file, start, self->end - start, self->buffer, self->err));
    }
    memcpy(to, self->buffer + (start - self->begin), bytes);
    return TW_OK;
}

static tw_status read_number(header *self, size_t bytes, uint64_t *value) {
    *value = 0;
    TW_TRY(read_bytes(self, bytes, value));
    *value = le64toh(*value);
    return TW_OK;
}

static tw_status read_name(header *self, char name[static TW_MAX_NAME_BYTES + 1]) {
    uint64_t length;
    TW_TRY(read_number(self, 8, &length));
    if (length > TW_MAX_NAME_BYTES) {
        return refuse_damage(self, "a name is too long");
    }
    TW_TRY(read_bytes(self, length, name));
    name[length] = '\0';
    return strlen(name) == length ? TW_OK : refuse_damage(self, "a name holds a NUL");
}

static bool is_signed(uint64_t type) {
    return type == 1 || type == 3 || type == 5 || type == 11;
}

static bool is_integer(uint64_t type) {
    return type < TW_COUNT(value_bytes) - 1 && value_bytes[type] && type != VALUE_F32;
}

static tw_status skip_values(header *self, uint64_t type, uint64_t count, int depth) {
    if (type >= TW_COUNT(value_bytes) || depth > MAX_NESTING) {
        return refuse_damage(self, "a value has an unknown type");
    }
    if (value_bytes[type]) {
        return skip(self, tw_min(count, UINT64_MAX / 8) * value_bytes[type]);
    }
    for (uint64_t length, inner = 0; count > 0; count--) { /* a string is an array of bytes */
        if (type == VALUE_ARRAY) {
            TW_TRY(read_number(self, 4, &inner));
        }
        TW_TRY(read_number(self, 8, &length));
        TW_TRY(skip_values(self, inner, length, depth + 1));
    }
    return TW_OK;
}

static tw_status read_shape(header *self, const char *name, uint64_t type, uint64_t rank) {
    if (!is_integer(type) || rank > TW_MAX_RANK) {
        return refuse_damage(self, "an original shape is no short list of integers");
    }
    json_t *shape = json_array();
    if (json_object_set_new_nocheck(self->shapes, name, shape) != 0) {
        return TW_FAIL_ALLOC(self->err);
    }
    for (uint64_t size; rank > 0; rank--) {
        TW_TRY(read_number(self, value_bytes[type], &size));
        if (json_array_append_new(shape, json_integer((json_int_t)size)) != 0) {
            return TW_FAIL_ALLOC(self->err);
        }
    }
    return TW_OK;
}

static bool is_word(const char *text) {
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
    return strlen(text) <= 128 && text[strspn(text, letters)] == '\0';
}

/* The architecture, and the keys that start with its name, which describe the model. */
static bool is_setting(const header *self, const char *key) {
    const char *model = json_string_value(json_object_get(self->settings, ARCHITECTURE));
    return strcmp(key, ARCHITECTURE) == 0 ||
           (model && tw_starts_with(key, model) && key[strlen(model)] == '.' && is_word(key) &&
            json_object_size(self->settings) < MAX_SETTINGS);
}

static tw_status keep(const header *self, const char *key, const char *text) {
    if (is_setting(self, key) && is_word(text) &&
        json_object_set_new(self->settings, key, json_string(text)) != 0) {
        return TW_FAIL_ALLOC(self->err);
    }
    return TW_OK;
}

static tw_status read_integer(header *self, const char *key, uint64_t type) {
    tw_file_part *part = &self->checkpoint->sources->part;
    uint64_t value;
    TW_TRY(read_number(self, value_bytes[type], &value));
    if (strcmp(key, "general.alignment") == 0) {
        self->alignment = value;
        if (value == 0 || value > UINT32_MAX || value & (value - 1)) {
            return refuse_damage(self, "its alignment is no power of 2");
        }
    }
    part->number = strcmp(key, "split.no") == 0 ? value : part->number;
    part->count = strcmp(key, "split.count") == 0 ? value : part->count;
    part->tensors = strcmp(key, "split.tensors.count") == 0 ? value : part->tensors;
    int spare = 64 - 8 * value_bytes[type];
    char text[24];
    snprintf(text, sizeof text, "%" PRId64,
             is_signed(type) ? (int64_t)(value << spare) >> spare : (int64_t)value);
    return keep(self, key, text);
}

static tw_status read_float(header *self, const char *key) {
    float value;
    TW_TRY(read_bytes(self, sizeof value, &value));
    /* jansson, unlike printf, writes a point in every locale. */
    json_t *number = isfinite(value) ? json_real(value) : json_null();
    char text[32] = "";
    size_t length = json_dumpb(number, text, sizeof text - 1, JSON_ENCODE_ANY);
    json_decref(number);
    return length ? keep(self, key, text) : TW_FAIL_ALLOC(self->err);
}

static tw_status read_word(header *self, const char *key) {
    char text[TW_MAX_NAME_BYTES + 1] = "";
    uint64_t length;
    TW_TRY(read_number(self, 8, &length));
    if (length > TW_MAX_NAME_BYTES || !is_setting(self, key)) {
        return skip(self, length);
    }
    TW_TRY(read_bytes(self, length, text));
    return keep(self, key, text);
}

static tw_status store_settings(const header *self) {
    char *text = json_dumps(self->settings, JSON_COMPACT);
    tw_status status = text ? tw_store_text(self->checkpoint, self->file->path, text, strlen(text),
                                            &self->checkpoint->sources->metadata, self->err)
                            : TW_FAIL_ALLOC(self->err);
    free(text);
    return status;
}

static tw_status read_pair(header *self) {
    char key[TW_MAX_NAME_BYTES + 1];
    uint64_t type;
    uint64_t count = 1;
    TW_TRY(read_name(self, key));
    TW_TRY(read_number(self, 4, &type));
    if (is_integer(type)) {
        return read_integer(self, key, type);
    }
    if (type == VALUE_F32 || type == VALUE_STRING) {
        return type == VALUE_F32 ? read_float(self, key) : read_word(self, key);
    }
    if (type == VALUE_ARRAY) {
        TW_TRY(read_number(self, 4, &type));
        TW_TRY(read_number(self, 8, &count));
    }
    return tw_starts_with(key, SHAPE_PREFIX)
               ? read_shape(self, key + strlen(SHAPE_PREFIX), type, count)
               : skip_values(self, type, count, 0);
}

static tw_status set_dtype(const header *self, uint64_t type, tw_tensor *tensor) {
    tensor->dtype = type < TW_COUNT(dtypes) ? dtypes[type] : TW_DTYPE_NONE;
    if (tensor->dtype) {
        return TW_OK;
    }
    const char *name = type < TW_COUNT(unsupported_types) ? unsupported_types[type] : NULL;
    return TW_REFUSE(self->err, self->file->path,
                     "tensor \"%.200s\" has GGUF type %" PRIu64 " (%s), which is not supported. "
                     "Use a file of another type, such as Q4_K or Q8_0",
                     tensor->name, type, name ? name : "unknown");
}

/* Checks the stored shape, and puts ComfyUI's in its place. */
static bool measure(const header *self, tw_tensor *tensor) {
    uint64_t block = tw_max(tw_block_size_of(tensor->dtype).elements, 1);
    if (!tw_tensor_measure(tensor) || (tensor->rank && tensor->shape[tensor->rank - 1] % block)) {
        return false;
    }
    const json_t *shape = json_object_get(self->shapes, tensor->name);
    if (!shape) {
        return true;
    }
    uint64_t bytes = tensor->bytes;
    tensor->rank = (int)json_array_size(shape);
    for (size_t d = 0; d < TW_MAX_RANK; d++) {
        tensor->shape[d] = (uint64_t)json_integer_value(json_array_get(shape, d));
    }
    return tw_tensor_measure(tensor) && tensor->bytes == bytes;
}

static tw_status read_tensor(header *self) {
    char name[TW_MAX_NAME_BYTES + 1];
    tw_tensor tensor = {.name = name};
    uint64_t rank;
    uint64_t type;
    TW_TRY(read_name(self, name));
    TW_TRY(read_number(self, 4, &rank));
    if (rank > TW_MAX_RANK) {
        return refuse_damage(self, "a tensor has too many dimensions");
    }
    tensor.rank = (int)rank;
    while (rank > 0) {
        TW_TRY(read_number(self, 8, &tensor.shape[--rank]));
    }
    TW_TRY(read_number(self, 4, &type));
    TW_TRY(read_number(self, 8, &tensor.offset));
    TW_TRY(set_dtype(self, type, &tensor));
    if (!measure(self, &tensor) || tensor.offset % self->alignment || tensor.offset >> 60) {
        return TW_REFUSE(self->err, self->file->path,
                         "tensor \"%.200s\" has no valid shape and offset. " TW_WRITTEN_WRONGLY,
                         name);
    }
    return tw_store_tensor(self->checkpoint, &tensor, self->err);
}

/* Offsets count from the data, whose start is known only after the last entry. */
static tw_status place_tensors(const header *self) {
    const tw_source *source = self->checkpoint->sources;
    uint64_t start = tw_round_up(self->at, self->alignment);
    for (size_t i = 0; i < source->count; i++) {
        self->checkpoint->entries[source->first + i].tensor.offset += start;
    }
    uint64_t end;
    return tw_store_check_places(self->checkpoint, start, true, &end, self->err);
}

static tw_status read_header(header *self) {
    uint64_t version;
    uint64_t tensors;
    uint64_t pairs;
    TW_TRY(skip(self, strlen("GGUF")));
    TW_TRY(read_number(self, 4, &version));
    if (version != 2 && version != 3) {
        return TW_REFUSE(self->err, self->file->path,
                         "its GGUF version is %" PRIu64 ", where little-endian 2 and 3 are "
                         "supported. Use another file of the model",
                         version);
    }
    TW_TRY(read_number(self, 8, &tensors));
    TW_TRY(read_number(self, 8, &pairs));
    TW_TRY(tw_store_has_room(self->checkpoint, self->file->path, tensors, self->err));
    if (pairs > MAX_PAIRS) {
        return TW_REFUSE(self->err, self->file->path,
                         "its header passes the limit of %d keys. " TW_CHECK_SOURCE, MAX_PAIRS);
    }
    for (; pairs > 0; pairs--) {
        TW_TRY(read_pair(self));
    }
    TW_TRY(store_settings(self));
    for (; tensors > 0; tensors--) {
        TW_TRY(read_tensor(self));
    }
    return place_tensors(self);
}

tw_status tw_gguf_read(tw_checkpoint *checkpoint, const tw_head *head, tw_error *err) {
    (void)head;
    header self = {.checkpoint = checkpoint,
                   .file = checkpoint->sources->file,
                   .err = err,
                   .alignment = 32,
                   .settings = json_object(),
                   .shapes = json_object()};
    tw_status status = self.settings && self.shapes ? read_header(&self) : TW_FAIL_ALLOC(err);
    json_decref(self.settings);
    json_decref(self.shapes);
    return status;
}
