/* Follows the room under the limit, and shares it among windows, kept weights and other ranks. */
#include "base/error.h"
#include "base/util.h"
#include "engine/engine.h"
#include "host/heap.h"
#include "host/room.h"
#include "os/os.h"

#define TICK_SECONDS 0.02
/* While no model is in use, but pinned memory may have to give way. */
#define DOZE_SECONDS 0.2
#define LEAST_EPOCH_SECONDS 0.1

/* Ticks without a use after which a model gives back its buffers. */
enum {
    REST_IF_CROWDED = 3,
    REST_IF_ANOTHER_RUNS = 50,
    REST = 500
};

static uint64_t held_by(const tw_model *model) {
    return model->window.warm + model->loose_filled;
}

static bool claims_window(const tw_model *model) {
    return model->streams && !model->gpu.device &&
           (model->idle_ticks < REST_IF_ANOTHER_RUNS || model->window.touched);
}

uint64_t tw_claim(const tw_model *model) {
    return tw_max(claims_window(model) ? model->window.limit : 0, model->window.touched) +
           model->ram_pending + tw_max(model->loose_peak[0], model->loose_peak[1]);
}

static uint64_t held_by_others(const tw_model *model) {
    uint64_t bytes = 0;
    const tw_model *other;
    LIST_FOREACH (other, &tw_pool.models, link) {
        bytes += other == model ? 0 : other->window.touched + other->loose;
    }
    return bytes;
}

/* What the limit leaves for a model's window and loose slots. */
static uint64_t room_for(const tw_model *model) {
    uint64_t taken = tw_max(tw_pool.peers.held, tw_pool.peers.floor) + held_by_others(model);
    const tw_model *other;
    LIST_FOREACH (other, &tw_pool.models, link) {
        taken += other->ram_pending;
    }
    return tw_less(tw_pool.room, taken);
}

uint64_t tw_allowance(const tw_model *model, bool *by_setting) {
    uint64_t real = room_for(model);
    uint64_t set = tw_less(model->options.host_budget / model->options.ranks,
                           model->ram_planned + tw_bounce_bytes(model));
    bool binds = model->options.host_budget && set <= real;
    if (by_setting) {
        *by_setting = binds;
    }
    return tw_max(binds ? set : real, model->floor) + model->orphaned;
}

bool tw_is_crowded(const tw_model *model, uint64_t bytes) {
    return held_by_others(model) && bytes > room_for(model);
}

void tw_monitor_share_windows(void) {
    uint64_t wanted = 0;
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        wanted += claims_window(model) ? model->sizing.window : 0;
    }
    LIST_FOREACH (model, &tw_pool.models, link) {
        uint64_t own = model->sizing.window;
        uint64_t all = wanted + (claims_window(model) ? 0 : own);
        if (all > tw_pool.window_room) {
            double part = (double)own / (double)all;
            own = tw_round_down((uint64_t)(part * (double)tw_pool.window_room), TW_IO_ALIGN);
        }
        model->window.limit = tw_max(own, model->floor);
        if (model->window.touched > model->window.limit) {
            tw_window_trim(model, model->window.limit);
        }
    }
}

void tw_monitor_note_use(tw_model *model) {
    bool rested = model->idle_ticks >= REST_IF_ANOTHER_RUNS;
    model->idle_ticks = 0;
    if (rested) {
        tw_monitor_share_windows();
    }
}

static void add_figures(uint64_t figures[TW_FIGURES]) {
    const tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        figures[TW_HELD] += held_by(model);
        figures[TW_CLAIMED] += tw_claim(model);
        figures[TW_FLOOR] += model->floor + model->ram_pending;
        figures[TW_KEPT] += model->mapped;
        figures[TW_WEIGHTS] += model->fingerprint;
    }
}

/* Small changes are ignored, so that the kept set stays put while the room wavers. */
static void share_out(uint64_t room, uint64_t claimed) {
    const tw_peers *peers = &tw_pool.peers;
    tw_pool.window_room = room / (peers->count + 1) / 2;
    tw_monitor_share_windows();
    uint64_t cache = tw_less(room, peers->claimed + claimed);
    uint64_t ours = tw_max(cache / (peers->sets + 1), tw_less(cache, peers->kept));
    uint64_t step = ours / 128;
    if (ours + claimed < tw_pool.keep_room || ours + claimed > tw_pool.keep_room + 4 * step) {
        tw_pool.keep_room = ours + claimed - step;
        tw_keep_choose();
    }
}

/* Buffers that are being filled for the first time may have left the room and not yet be counted
 * as held. That dip must not pass for a peak of the activations. */
static uint64_t arriving(void) {
    uint64_t bytes = tw_less(tw_pool.peers.claimed, tw_pool.peers.held);
    const tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        bytes += tw_less(model->window.touched + model->loose, held_by(model));
    }
    return bytes;
}

/* `held` is what this process's buffers held when `unused` was measured. */
static void apply(uint64_t unused, uint64_t held) {
    uint64_t figures[TW_FIGURES] = {0};
    add_figures(figures);
    tw_pool.room = unused + tw_min(held, figures[TW_HELD]) + tw_pool.peers.held;
    tw_pool.lowest[0] = tw_min(tw_pool.lowest[0], tw_pool.room + arriving());
    uint64_t lowest = tw_min(tw_pool.lowest[0], tw_pool.lowest[1]);
    share_out(tw_min(lowest, tw_pool.room), figures[TW_CLAIMED]);
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        tw_pinned_review(model);
    }
}

/* One thread samples at a time: it has the seat to itself, and no older sample follows its own.
 * After a failure the last sample stands. */
static tw_status sample(uint64_t *unused, tw_error *err) {
    while (tw_pool.sampling) {
        pthread_cond_wait(&tw_pool.changed, &tw_pool.lock);
    }
    uint64_t figures[TW_FIGURES] = {0};
    add_figures(figures);
    uint64_t mapped = figures[TW_KEPT];
    /* The kernel will take an idle process's cache first, so others may plan on that room. */
    figures[TW_KEPT] = tw_pool.asleep ? 0 : mapped;
    tw_pool.sampling = true;
    tw_pool_begin_io(NULL);
    tw_host_room host;
    tw_status status = tw_host_sample(tw_pool.host, &host, err);
    *unused = status == TW_OK ? tw_room_for_weights(&host, mapped) : 0;
    /* Post before looking: of two that start together, at least one then sees the other. */
    tw_seat_post(&tw_pool.seat, figures);
    tw_peers peers = tw_seat_look(&tw_pool.seat);
    tw_pool_end_io(NULL);
    tw_pool.sampling = false;
    pthread_cond_broadcast(&tw_pool.changed);
    if (status == TW_OK) {
        tw_pool.peers = peers;
        apply(*unused, figures[TW_HELD]);
    }
    return status;
}

tw_status tw_monitor_sample(tw_error *err) {
    uint64_t unused;
    return sample(&unused, err);
}

void tw_monitor_end_epoch(void) {
    double now = tw_now();
    if (now < tw_pool.epoch_began + LEAST_EPOCH_SECONDS) {
        return;
    }
    tw_pool.epoch_began = now;
    tw_pool.lowest[1] = tw_pool.lowest[0];
    tw_pool.lowest[0] = UINT64_MAX;
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        model->loose_peak[1] = model->loose_peak[0];
        model->loose_peak[0] = model->loose;
    }
}

/* Returns whether any model has been used of late. */
static bool rest_idle_models(void) {
    uint64_t held = 0;
    unsigned least_idle = REST;
    tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        held += held_by(model);
        least_idle = (unsigned)tw_min(least_idle, model->idle_ticks);
    }
    unsigned patience = held > tw_pool.room / 2 ? REST_IF_CROWDED : REST_IF_ANOTHER_RUNS;
    LIST_FOREACH (model, &tw_pool.models, link) {
        if (model->idle_ticks >= (least_idle == 0 ? patience : REST) &&
            (model->window.touched || model->bounces_warm)) {
            tw_window_rest(model);
        }
        model->idle_ticks += model->idle_ticks < REST;
    }
    return least_idle < REST;
}

static bool is_short_of_room(void) {
    bool rereads = false;
    const tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        rereads |= model->rereads;
    }
    return rereads;
}

static bool has_ram_to_give(void) {
    bool any = false;
    const tw_model *model;
    LIST_FOREACH (model, &tw_pool.models, link) {
        any |= tw_pinned_may_give_way(model);
    }
    return any;
}

static void tick(tw_heap *heap) {
    tw_pool.asleep = !rest_idle_models();
    tw_tidy();
    uint64_t unused;
    if (sample(&unused, NULL) == TW_OK && !tw_pool.asleep && is_short_of_room()) {
        tw_pool_unlock();
        tw_heap_tend(heap, unused);
        tw_pool_lock();
    }
    tw_tidy();
}

void *tw_monitor_run(void *unused) {
    tw_heap heap = {0};
    tw_pool_lock();
    while (!tw_pool.stopping) {
        if (tw_pool.asleep && !has_ram_to_give()) {
            pthread_cond_wait(&tw_pool.tick, &tw_pool.lock);
            continue;
        }
        tw_pool_wait(&tw_pool.tick, tw_pool.asleep ? DOZE_SECONDS : TICK_SECONDS);
        if (!tw_pool.stopping && !tw_pool.forking) {
            tick(&heap);
        }
    }
    tw_pool_unlock();
    return unused;
}
