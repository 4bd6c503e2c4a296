/* Works out which values each scale covers. A grid's shape does not always tell: two rows of scales
 * over 192 rows are blocks of 96, or of 128 with a partial edge. */
#include "quant/layer.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct shape_text {
    char text[TW_MAX_RANK * 22 + 1];
} shape_text;

static shape_text show(const tw_tensor *tensor) {
    shape_text shown = {""};
    for (int d = 0, at = 0; d < tensor->rank; d++) {
        at += snprintf(shown.text + at, sizeof shown.text - (size_t)at, "%s%" PRIu64, d ? ", " : "",
                       tensor->shape[d]);
    }
    return shown;
}

tw_status tw_refuse_scales(const tw_tensor *weight, const tw_tensor *scales, tw_error *err) {
    return TW_REFUSE(err, scales->file,
                     "\"%.200s\" (%s [%s]) does not fit \"%.200s\" (%s [%s]) in any known layout. "
                     "%s",
                     scales->name, tw_dtype_name(scales->dtype), show(scales).text, weight->name,
                     tw_dtype_name(weight->dtype), show(weight).text, TW_OTHER_CHECKPOINT);
}

static bool tiles(uint64_t size, uint64_t block, uint64_t count) {
    return (size - 1) / block + 1 == count;
}

/* The block that cuts `size` into `count`: an even share, or a power of 2 with a partial edge.
 * 0 where there is none, or where both would do. */
static uint64_t infer_block(uint64_t size, uint64_t count) {
    if (count == 1) {
        return size;
    }
    uint64_t power = 1;
    while ((size - 1) / power + 1 > count) {
        power *= 2;
    }
    uint64_t even = size % count == 0 ? size / count : 0;
    if (!tiles(size, power, count)) {
        return even;
    }
    return even == 0 || even == power ? power : 0;
}

/* The one block among `given` that cuts `matrix` into `grid`; zeros if none or several do. */
static tw_block_shape choose_block(const tw_block_shape *given, size_t count, tw_block_shape matrix,
                                   tw_block_shape grid) {
    tw_block_shape chosen = {0};
    for (size_t i = 0; i < count; i++) {
        tw_block_shape block = {tw_min(given[i].rows, matrix.rows),
                                tw_min(given[i].columns, matrix.columns)};
        if (tiles(matrix.rows, block.rows, grid.rows) &&
            tiles(matrix.columns, block.columns, grid.columns)) {
            if (chosen.rows && (chosen.rows != block.rows || chosen.columns != block.columns)) {
                return (tw_block_shape){0};
            }
            chosen = block;
        }
    }
    return chosen;
}

static tw_block_shape find_block(const tw_scheme *scheme, const tw_layer *layer,
                                 tw_block_shape matrix, tw_block_shape grid) {
    static const tw_block_shape customary = {128, 128};
    bool by_row = grid.columns == 1 && (grid.rows == 1 || grid.rows == matrix.rows);
    if (scheme->block_count && !by_row) {
        tw_block_shape block = choose_block(scheme->blocks, scheme->block_count, matrix, grid);
        /* transformers goes by the grid alone, so its models mix blocks that no config lists. */
        bool by_grid = !block.rows && layer->as_transformers && !scheme->stated &&
                       matrix.rows % grid.rows == 0 && matrix.columns % grid.columns == 0;
        return by_grid ? (tw_block_shape){matrix.rows / grid.rows, matrix.columns / grid.columns}
                       : block;
    }
    tw_block_shape block = choose_block(&customary, 1, matrix, grid);
    if (block.rows && !by_row && (scheme->family == TW_FAMILY_MODELOPT || layer->as_transformers)) {
        return block;
    }
    return (tw_block_shape){infer_block(matrix.rows, grid.rows),
                            infer_block(matrix.columns, grid.columns)};
}

/* False unless the scales are a grid over the weight's last two dimensions. */
static bool grid_of(const tw_tensor *weight, const tw_tensor *scales, tw_block_shape *grid) {
    const uint64_t *shape = scales->shape;
    int rank = weight->rank;
    if (rank == 2 && scales->rank == 4) { /* ModelOpt keeps the blocks' own dimensions */
        *grid = (tw_block_shape){shape[0], shape[2]};
        return shape[1] == 1 && shape[3] == 1;
    }
    if (rank < 2 || scales->rank != rank) {
        return false;
    }
    *grid = (tw_block_shape){shape[rank - 2], shape[rank - 1]};
    return memcmp(shape, weight->shape, (size_t)(rank - 2) * sizeof *shape) == 0;
}

tw_status tw_find_grid(const tw_layer *layer, const tw_scheme *scheme, tw_coding *coding,
                       tw_error *err) {
    const tw_tensor *weight = layer->codes;
    const tw_tensor *scales = layer->scales;
    uint64_t count = tw_elements(scales);
    bool per_channel = weight->rank > 1 && count == weight->shape[0] && count == scales->shape[0];
    if (count == 1 || per_channel) {
        coding->matrix_rows = weight->rank > 1 ? weight->shape[0] : 1;
        coding->columns = coding->block_columns = tw_elements(weight) / coding->matrix_rows;
        coding->block_rows = per_channel ? 1 : coding->matrix_rows;
        return TW_OK;
    }
    tw_block_shape grid;
    if (count == 0 || !grid_of(weight, scales, &grid)) {
        return tw_refuse_scales(weight, scales, err);
    }
    tw_block_shape matrix = {weight->shape[weight->rank - 2], weight->shape[weight->rank - 1]};
    tw_block_shape block = find_block(scheme, layer, matrix, grid);
    if (!block.rows || !block.columns) {
        return TW_REFUSE(err, scales->file,
                         "it is not clear which blocks of \"%.200s\" [%s] the scales \"%.200s\" "
                         "[%s] cover. State their size with the option `layout`, as in "
                         "compressed-tensors:128x128",
                         weight->name, show(weight).text, scales->name, show(scales).text);
    }
    coding->matrix_rows = matrix.rows;
    coding->columns = matrix.columns;
    coding->block_rows = block.rows;
    coding->block_columns = block.columns;
    return TW_OK;
}
