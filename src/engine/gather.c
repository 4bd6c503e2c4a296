/* Small weights with memory of their own. The caller's thread reads them, many to a request. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"

#define SMALL TW_TINY_WEIGHT
#define BUFFER (512 * TW_KIB)

bool tw_is_gathered(const tw_model *model, size_t index) {
    const tw_need *need = tw_need_at(model, index);
    return tw_is_owned(model, index) && need->bytes <= SMALL && need->stored <= SMALL;
}

/* Widens `run` over the small weights that come next, while they lie near it in the file. What it
 * reads of those weights never changes, so it needs no lock. */
static void widen(const tw_model *model, uint32_t index, tw_span *run) {
    for (unsigned looked = 0; looked < 4096; looked++) {
        index = model->entries[index].following;
        if (index == TW_NO_WEIGHT) {
            return;
        }
        tw_span span;
        if (!tw_is_gathered(model, index) ||
            !tw_recipe_span(model->entries[index].recipe, 0, &span)) {
            continue;
        }
        uint64_t begin = tw_min(run->offset, span.offset);
        uint64_t bytes = tw_max(run->offset + run->bytes, span.offset + span.bytes) - begin;
        if (span.file != run->file || bytes > tw_min(run->bytes + span.bytes + SMALL, BUFFER)) {
            return;
        }
        *run = (tw_span){span.file, begin, bytes};
    }
}

static tw_status fill(const tw_slot *slot, tw_reader *reader, tw_error *err) {
    tw_span run;
    if (!tw_recipe_span(slot->recipe, 0, &run)) {
        return TW_OK;
    }
    if (!reader->buffer) {
        TW_TRY(tw_reader_open(reader, BUFFER, err));
    }
    if (run.file != reader->file || run.offset < reader->begin ||
        run.offset + run.bytes > reader->end) {
        widen(slot->model, slot->index, &run);
        const char *unused;
        TW_TRY(tw_reader_fetch(reader, run.file, run.offset, run.bytes, 0, &unused, err));
    }
    uint64_t count = slot->need.bytes / tw_item_size(tw_recipe_describe(slot->recipe)->dtype);
    TW_TRY(tw_recipe_fill(slot->recipe, 0, count, slot->data, reader, err));
    return tw_recipe_check(slot->recipe, err);
}

void tw_gather(tw_slot *slot) {
    tw_model *model = slot->model;
    tw_error err;
    slot->running++;
    tw_pool_begin_io(model);
    pthread_mutex_lock(&model->gather_lock);
    model->gather.bytes_read = 0;
    tw_status status = fill(slot, &model->gather, &err);
    uint64_t bytes_read = model->gather.bytes_read;
    pthread_mutex_unlock(&model->gather_lock);
    tw_pool_end_io(model);
    model->totals.bytes_read += bytes_read;
    tw_work_done(slot, status, &err);
}
