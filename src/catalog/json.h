/* Walks a JSON object in a file, one member at a time.
 *
 * jansson's tree takes up to 78 times its text, and its allocator belongs to the whole process.
 * So this only finds where a value ends, within limits, and jansson parses that value alone. */
#ifndef TW_CATALOG_JSON_H
#define TW_CATALOG_JSON_H

#include "os/file.h"

#include <jansson.h>

/* For each value that is parsed whole. docs/formats.md states them. */
#define TW_JSON_MAX_BYTES ((size_t)16 << 20)
#define TW_JSON_MAX_ITEMS 65536
#define TW_JSON_MAX_DEPTH 32

typedef struct tw_json {
    tw_file *file;
    uint64_t next; /* the part of the file that is still to be read */
    uint64_t end;
    char *buffer; /* buffer[at .. filled) is read but not yet consumed */
    size_t at;
    size_t filled;
    size_t capacity;
    const char *text; /* of the last value, until the next call */
    size_t length;
} tw_json;

/* Called with the reader at a member's value, which it must consume. */
typedef tw_status tw_json_visit(tw_json *json, const char *key, void *context, tw_error *err);

/* Reads `file` from `begin` to `end`. The reader holds a reference to it until it is closed. */
tw_json tw_json_range(tw_file *file, uint64_t begin, uint64_t end);

/* Reads a file that holds an object, after any byte order mark. `expected` is for messages. */
TW_NODISCARD tw_status tw_json_open(const char *path, const char *expected, uint64_t max_bytes,
                                    tw_json *json, tw_error *err);
void tw_json_close(tw_json *json);

/* The caller releases `*out` with json_decref. */
TW_NODISCARD tw_status tw_json_value(tw_json *json, json_t **out, tw_error *err);
TW_NODISCARD tw_status tw_json_members(tw_json *json, tw_json_visit *visit, void *context,
                                       tw_error *err);

/* Passes over a value without parsing it. */
TW_NODISCARD tw_status tw_json_skip(tw_json *json, tw_error *err);

/* Sets `*byte` to the first of the value that comes next. */
TW_NODISCARD tw_status tw_json_peek(tw_json *json, int *byte, tw_error *err);

/* Counts the members of the object that comes next, without parsing or consuming them. */
TW_NODISCARD tw_status tw_json_count(const tw_json *json, size_t *count, tw_error *err);

/* Fails unless only white space is left. */
TW_NODISCARD tw_status tw_json_end(tw_json *json, tw_error *err);

/* Parses a whole file as tw_json_open finds it. The caller releases `*out` with json_decref. */
TW_NODISCARD tw_status tw_json_load(const char *path, const char *expected, uint64_t max_bytes,
                                    json_t **out, tw_error *err);

/* Where the JSON in `text` starts: after any byte order mark. */
size_t tw_json_start(const char *text);

/* The value as a C string, or NULL if it is no string or holds a NUL. */
const char *tw_json_string(const json_t *value);

#endif
