/* Looks up rows of a table on the caller's thread, without making the whole weight. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/mapping.h"

#include <inttypes.h>

typedef struct lookup {
    tw_recipe *recipe;
    const int64_t *rows;
    size_t count;
    char *to;
    uint64_t row_bytes;
    bool mapped, populate;
    uint64_t bytes_read;
} lookup;

static tw_status check_rows(const tw_entry *entry, lookup *job, tw_error *err) {
    const tw_recipe_info *info = tw_recipe_describe(entry->recipe);
    if (entry->memory) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "%s has no recipe, and so no rows", entry->name);
    }
    uint64_t height = info->rank ? info->shape[0] : 0;
    for (size_t i = 0; i < job->count; i++) {
        if ((uint64_t)job->rows[i] >= height) {
            return TW_FAIL(err, TW_ERR_ARGUMENT, "%s has %" PRIu64 " rows, and so no row %" PRId64,
                           entry->name, height, job->rows[i]);
        }
    }
    job->row_bytes = height ? info->bytes / height : 0;
    return TW_OK;
}

static tw_status fill_rows(const lookup *job, tw_reader *reader, tw_error *err) {
    uint64_t width = job->row_bytes / tw_item_size(tw_recipe_describe(job->recipe)->dtype);
    for (size_t i = 0, run; i < job->count; i += run) {
        for (run = 1; i + run < job->count && job->rows[i + run] == job->rows[i + run - 1] + 1;) {
            run++;
        }
        TW_TRY(tw_recipe_fill(job->recipe, (uint64_t)job->rows[i] * width, run * width,
                              job->to + i * job->row_bytes, reader, err));
    }
    return tw_recipe_check(job->recipe, err);
}

static tw_status read_rows(lookup *job, tw_error *err) {
    tw_span span;
    for (size_t i = 0; job->populate && tw_recipe_span(job->recipe, i, &span); i++) {
        TW_TRY(tw_file_populate(span.file, span.file->mapping + span.offset, span.offset,
                                span.bytes, true, err));
        job->bytes_read += span.bytes;
    }
    tw_reader reader = {0};
    TW_TRY(job->mapped ? tw_recipe_check(job->recipe, err)
                       : tw_reader_open(&reader, job->count * job->row_bytes, err));
    tw_status status = fill_rows(job, &reader, err);
    job->bytes_read += reader.bytes_read;
    tw_reader_close(&reader);
    return status;
}

static tw_status look_up_in_file(tw_model *model, uint32_t index, lookup *job, tw_error *err) {
    tw_entry *entry = &model->entries[index];
    if (!entry->resident) {
        tw_keep_set_dormant(model, index, false);
    }
    job->mapped = entry->kept && tw_keep_map(model, index);
    job->populate = job->mapped && !entry->cached;
    job->recipe = tw_recipe_retain(entry->recipe);
    tw_pool_begin_io(model);
    tw_status status = read_rows(job, err);
    tw_pool_end_io(model);
    model->totals.bytes_read += job->bytes_read;
    if (job->mapped && (!entry->kept || entry->recipe != job->recipe)) {
        tw_tidy_drop_later(job->recipe);
    } else if (job->mapped && status == TW_OK) {
        tw_keep_mark_cached(model, index);
    } else if (!job->mapped) {
        tw_notice_buffered(model, job->recipe);
    }
    tw_recipe_free(job->recipe);
    return status;
}

static tw_status look_up_in_ram(tw_model *model, size_t index, const lookup *job, tw_error *err) {
    tw_lease *lease;
    TW_TRY(tw_model_acquire(model, index, &lease, err));
    for (size_t i = 0; i < job->count; i++) {
        memcpy(job->to + i * job->row_bytes,
               (const char *)tw_lease_data(lease) + (uint64_t)job->rows[i] * job->row_bytes,
               job->row_bytes);
    }
    tw_lease_release(lease);
    return TW_OK;
}

tw_status tw_model_read_rows(tw_model *model, size_t index, const int64_t *rows, size_t count,
                             void *to, tw_error *err) {
    TW_TRY(tw_model_enter(model, &index, 1, err));
    const tw_entry *entry = &model->entries[index];
    lookup job = {.rows = rows, .count = count, .to = to};
    tw_status status = check_rows(entry, &job, err);
    bool wanted = status == TW_OK && count && job.row_bytes;
    /* A weight that was taken has left the model. */
    bool in_ram =
        tw_is_owned(model, index) && !model->options.once && (entry->slot || !entry->delivered);
    if (wanted && !in_ram) {
        status = look_up_in_file(model, (uint32_t)index, &job, err);
    }
    tw_pool_unlock();
    return wanted && in_ram ? look_up_in_ram(model, index, &job, err) : status;
}
