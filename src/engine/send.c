/* A reader's work for a model on a GPU: one chunk, through the ring's lanes. It runs without the
 * pool's lock, and returns once the copies are queued. */
#include "base/error.h"
#include "base/util.h"
#include "device/device.h"
#include "engine/engine.h"
#include "os/scratch.h"

/* The part of a weight, in bytes, that one lane takes. */
typedef struct part {
    uint64_t first, bytes;
    uint64_t skew; /* where it starts in its lane */
} part;

/* `at` and `bytes` count from the slot's base, which lies `skew` before the weight's start. */
static part clip(const tw_slot *slot, uint64_t at, uint64_t bytes) {
    uint64_t skew = slot->need.skew;
    uint64_t first = tw_less(at, skew);
    uint64_t end = tw_min(tw_less(at + bytes, skew), slot->need.bytes);
    return (part){first, tw_less(end, first), tw_less(skew, at)};
}

static tw_status fill_lane(const tw_slot *slot, part piece, char *lane, tw_reader *reader,
                           tw_error *err) {
    if (slot->from_mapping) {
        TW_TRY(tw_recipe_check(slot->recipe, err));
    }
    tw_span span;
    tw_recipe_span(slot->recipe, 0, &span);
    if (!slot->need.verbatim) {
        size_t item = tw_item_size(tw_recipe_describe(slot->recipe)->dtype);
        TW_TRY(tw_recipe_fill(slot->recipe, piece.first / item, piece.bytes / item, lane, reader,
                              err));
    } else if (slot->from_mapping) {
        memcpy(lane + piece.skew, span.file->mapping + span.offset + piece.first, piece.bytes);
    } else {
        TW_TRY(tw_file_read_direct(span.file, span.offset + piece.first - piece.skew,
                                   tw_round_up(piece.skew + piece.bytes, TW_IO_ALIGN), lane, err));
        reader->bytes_read += piece.bytes;
    }
    return tw_recipe_check(slot->recipe, err);
}

static tw_status send_part(const tw_slot *slot, part piece, tw_reader *reader, tw_error *err) {
    const tw_gpu *gpu = &slot->model->gpu;
    char *to = slot->data + piece.first;
    if (slot->source) {
        const char *from = slot->source + piece.first;
        return slot->source_pinned ? tw_device_send(gpu->device, NULL, to, from, piece.bytes, err)
                                   : tw_device_relay(gpu->device, to, from, piece.bytes, err);
    }
    char *lane;
    TW_TRY(tw_device_lend(gpu->device, &lane, err));
    tw_status status = fill_lane(slot, piece, lane, reader, err);
    if (status != TW_OK) {
        tw_device_return(gpu->device, lane);
        return status;
    }
    if (slot->ram_copy) {
        memcpy(slot->ram_copy + piece.first, lane + piece.skew, piece.bytes);
    }
    return tw_device_send(gpu->device, lane, to, lane + piece.skew, piece.bytes, err);
}

tw_status tw_send_chunk(const tw_slot *slot, uint64_t first, uint64_t count, tw_reader *reader,
                        uint64_t *bytes_copied, tw_error *err) {
    size_t item = slot->need.verbatim ? 1 : tw_item_size(tw_recipe_describe(slot->recipe)->dtype);
    uint64_t step = tw_device_lane_bytes(slot->model->gpu.device);
    for (uint64_t at = first * item, end = at + count * item; at < end; at += step) {
        part piece = clip(slot, at, tw_min(step, end - at));
        TW_TRY(piece.bytes ? send_part(slot, piece, reader, err) : TW_OK);
        *bytes_copied += piece.bytes;
    }
    return TW_OK;
}

static tw_status spill_part(const tw_slot *slot, const tw_span *to, uint64_t at, uint64_t bytes,
                            tw_reader *reader, tw_error *err) {
    tw_device *device = slot->model->gpu.device;
    char *lane;
    TW_TRY(tw_device_lend(device, &lane, err));
    tw_status status = fill_lane(slot, clip(slot, at, bytes), lane, reader, err);
    if (status == TW_OK) {
        status = tw_scratch_write(to->file, to->offset + at, bytes, lane, err);
    }
    tw_device_return(device, lane);
    return status;
}

tw_status tw_spill_chunk(const tw_slot *slot, const tw_span *to, uint64_t first, uint64_t count,
                         uint64_t *bytes_read, tw_error *err) {
    tw_reader reader = {0};
    TW_TRY(slot->from_mapping ? TW_OK : tw_reader_open(&reader, TW_MIB, err));
    tw_status status = TW_OK;
    uint64_t step = tw_device_lane_bytes(slot->model->gpu.device);
    for (uint64_t at = first; at < first + count && status == TW_OK; at += step) {
        status = spill_part(slot, to, at, tw_min(step, first + count - at), &reader, err);
    }
    *bytes_read = reader.bytes_read;
    tw_reader_close(&reader);
    return status;
}

void tw_send_prepare(tw_slot *draft) {
    const tw_gpu *gpu = &draft->model->gpu;
    const tw_entry *entry = &draft->model->entries[draft->index];
    bool copied = entry->ram_copy && entry->ram_copy_whole;
    draft->source = copied ? entry->ram_copy : entry->memory;
    draft->source_pinned = copied && gpu->ram_pinned;
    draft->uses_ram = entry->ram_copy != NULL;
    draft->ram_copy = copied ? NULL : entry->ram_copy;
    if (draft->source || !draft->need.bytes) {
        draft->need.verbatim = true;
        draft->need.skew = 0;
    }
}
