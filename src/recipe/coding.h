/* How one quantised tensor is stored. Recipes address its values, as if they were F32 elements of
 * a dense matrix, so views and joins need to know nothing of it. */
#ifndef TW_RECIPE_CODING_H
#define TW_RECIPE_CODING_H

#include "kernels/scale.h"
#include "os/file.h"

#define TW_MAX_ROTATION 4096

typedef struct tw_span {
    tw_file *file;
    uint64_t offset;
    uint64_t bytes;
} tw_span;

typedef enum tw_part {
    TW_PART_CODES,
    TW_PART_SCALES, /* one for each block */
    TW_PART_ZEROS,  /* INT8 zero points, arranged as the scales */
    TW_PARTS
} tw_part;

typedef struct tw_coding {
    atomic_int references;
    struct {
        tw_file *file; /* NULL if there is no such part */
        uint64_t offset;
    } parts[TW_PARTS];
    uint64_t columns;
    tw_dtype blocks; /* a GGUF type, which makes each row one block and leaves the rest unused */

    tw_code code;
    tw_dtype scale_dtype;
    uint64_t matrix_rows; /* blocks start afresh after this many rows */
    uint64_t block_rows, block_columns;
    bool swizzled;
    float global;      /* multiplies every scale; with no scales, it is the only one */
    bool divides;      /* the scales are divided by `global` instead */
    bool narrows;      /* the scales' arithmetic is in the result's type, not in F32 */
    tw_dtype rounded;  /* a type that the values are rounded to first, or none */
    uint64_t rotation; /* ConvRot's group, or 0 */
} tw_coding;

/* A shared copy of `draft` that holds its files, or NULL for lack of memory. */
tw_coding *tw_coding_new(const tw_coding *draft);

/* Both accept NULL. */
void tw_coding_retain(tw_coding *coding);
void tw_coding_release(tw_coding *coding);

/* Values are decoded in runs that start and end on multiples of this many. */
uint64_t tw_coding_unit(const tw_coding *coding);

/* The grid of scales: which of its rows serves a row of values, and how long its rows are. */
uint64_t tw_coding_grid_row(const tw_coding *coding, uint64_t row);
uint64_t tw_coding_grid_columns(const tw_coding *coding);

/* What the values from `first` to before `end` need of a part: whole units of codes, whole rows of
 * the grid, whole bands of swizzled tiles. Its file is NULL if there is no such part. */
tw_span tw_coding_span(const tw_coding *coding, tw_part part, uint64_t first, uint64_t end);

#endif
