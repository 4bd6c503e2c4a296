/* The ram home of a model on a GPU. It is one block, so that it is pinned once and at its exact
 * size. Where `auto` chose it, it gives way for good when the room falls. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "os/os.h"

#include <sys/mman.h>
#include <unistd.h>

tw_status tw_pinned_start(tw_model *model, tw_error *err) {
    tw_gpu *gpu = &model->gpu;
    uint64_t bytes = tw_round_up(model->sizing.plan.ram, (uint64_t)sysconf(_SC_PAGESIZE));
    if (!bytes) {
        return TW_OK;
    }
    char *next;
    TW_TRY(tw_memory_map(bytes, &next, err));
    tw_os.madvise(next, bytes, MADV_DONTFORK);
    bool pinned = tw_device_pin(gpu->device, next, bytes);
    if (!pinned) {
        memset(next, 0, bytes); /* the limit must see these pages from now on */
    }
    tw_pool_lock();
    gpu->ram = next;
    gpu->ram_bytes = bytes;
    gpu->ram_pinned = pinned;
    for (size_t i = 0; i < model->needs.count; i++) {
        if (tw_need_at(model, i)->home == TW_HOME_RAM) {
            model->entries[i].ram_copy = next;
            next += tw_need_at(model, i)->bytes;
        }
    }
    model->ram = model->sizing.plan.ram;
    model->ram_pending = 0;
    tw_keep_choose();
    tw_pool_unlock();
    return TW_OK;
}

bool tw_pinned_may_give_way(const tw_model *model) {
    return model->gpu.ram && model->options.host_mode == TW_HOST_AUTO &&
           model->gpu.owner == getpid();
}

/* The plan left at least twice the block's size as room, and this acts when half of that is gone.
 */
void tw_pinned_review(tw_model *model) {
    tw_gpu *gpu = &model->gpu;
    if (!tw_pinned_may_give_way(model)) {
        return;
    }
    if (!gpu->ram_leaving && tw_pool.room < gpu->ram_bytes) {
        gpu->ram_leaving = true;
        for (size_t i = 0; i < model->needs.count; i++) {
            if (model->entries[i].ram_copy) {
                model->entries[i].ram_copy = NULL;
                model->needs.of[i].home = TW_HOME_STREAMED;
                model->needs.of[i].narrows = false; /* the spill files have no room for it */
            }
        }
    }
    if (gpu->ram_leaving) {
        pthread_cond_signal(&tw_pool.work);
    }
}

static void free_block(const tw_gpu *gpu, char *block) {
    if (gpu->ram_pinned) {
        tw_device_unpin(gpu->device, block, gpu->ram_bytes);
    }
    munmap(block, gpu->ram_bytes);
}

bool tw_pinned_shed(void) {
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        tw_gpu *gpu = &model->gpu;
        if (gpu->ram_leaving && !gpu->ram_users && !tw_pool.forking &&
            tw_pinned_may_give_way(model)) {
            char *block = gpu->ram;
            gpu->ram = NULL;
            tw_pool_begin_io(model);
            tw_device_flush(gpu->device);
            free_block(gpu, block);
            tw_pool_end_io(model);
            model->ram = model->ram_planned = 0;
            tw_keep_choose();
            return true;
        }
    }
    return false;
}

void tw_pinned_stop(tw_model *model) {
    if (model->gpu.ram) {
        free_block(&model->gpu, model->gpu.ram);
    }
}
