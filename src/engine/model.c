/* Opens and closes models, and reports on them. */
#include "base/error.h"
#include "base/util.h"
#include "device/device.h"
#include "engine/budget.h"
#include "engine/engine.h"
#include "os/os.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

/* The same in every process that reads the same bytes of the same files. */
static uint64_t fingerprint(uint64_t hash, const tw_recipe *recipe) {
    tw_span span;
    for (size_t i = 0; tw_recipe_span(recipe, i, &span); i++) {
        const struct timespec *time = &span.file->modified;
        hash = mix(mix(hash, (uint64_t)time->tv_sec), (uint64_t)time->tv_nsec);
        hash = mix(mix(hash, span.offset), span.bytes);
    }
    return hash;
}

/* A weight in the caller's memory gets a recipe that reads nothing. */
static tw_status take_source(const tw_model *model, const tw_weight *weight, tw_entry *entry,
                             tw_error *err) {
    if (weight->recipe) {
        entry->recipe = tw_recipe_retain(weight->recipe);
        return TW_OK;
    }
    entry->memory = weight->memory;
    return model->gpu.device
               ? tw_recipe_new(TW_U8, 1, &weight->bytes, 0, &entry->recipe, err)
               : TW_FAIL(err, TW_ERR_ARGUMENT, "%s needs a recipe, or a GPU", weight->name);
}

static tw_status list_entries(tw_model *model, const tw_weight *weights, tw_error *err) {
    size_t count = model->needs.count;
    size_t components = 0;
    for (size_t first = 0; first < count; first = tw_component_end(&model->needs, first)) {
        components++;
    }
    model->components = tw_os.calloc(components + 1, sizeof *model->components);
    model->entries = tw_os.calloc(model->needs.total + 1, sizeof *model->entries);
    if (!model->components || !model->entries) {
        return TW_FAIL_ALLOC(err);
    }
    tw_component *component = NULL;
    for (size_t i = 0; i < count; i++) {
        if (!component || i == component->end) {
            component = &model->components[model->component_count++];
            *component = (tw_component){model, i, .end = tw_component_end(&model->needs, i),
                                        .ceiling = UINT64_MAX};
        }
        tw_weight weight = tw_weight_at(weights, i);
        tw_entry *entry = &model->entries[i];
        *entry = (tw_entry){.name = tw_strdup(weight.name), .component = component};
        TW_TRY(entry->name ? TW_OK : TW_FAIL_ALLOC(err));
        TW_TRY(take_source(model, &weight, entry, err));
        model->fingerprint = fingerprint(model->fingerprint, entry->recipe);
    }
    return tw_experts_list(model, err);
}

static tw_status describe(tw_model *model, const tw_weight *weights, size_t count,
                          const tw_options *options, tw_error *err) {
    TW_TRY(tw_options_read(options, &model->options, err));
    if (model->options.device) {
        model->gpu = (tw_gpu){tw_device_retain(model->options.device), .owner = getpid()};
    } else if (tw_is_for_gpu(&model->options)) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "a device_budget or device_free needs a device");
    }
    if (model->options.spill_dir) {
        model->options.spill_dir = model->spill_dir = tw_strdup(model->options.spill_dir);
        TW_TRY(model->spill_dir ? TW_OK : TW_FAIL_ALLOC(err));
    }
    TW_TRY(tw_needs_list(weights, count, &model->options, &model->needs, err));
    if (model->needs.unmatched) {
        const char *resident = model->options.resident;
        const char *quote = resident[strspn(resident, "0123456789")] ? "'" : "";
        tw_error_set(tw_notice_new(model, TW_NOTICE_UNMATCHED),
                     "resident=%s%.256s%s selects no weight; their names are like %.256s", quote,
                     resident, quote, tw_weight_at(weights, count / 2).name);
    }
    return list_entries(model, weights, err);
}

/* Plans for `room`, which `ranks` processes share. */
static tw_sizing solve(tw_model *model, uint64_t room, unsigned ranks) {
    uint64_t setting = model->options.host_budget;
    if (model->gpu.device) {
        /* The plan counts the ring, which has left the room already. */
        tw_device_info gpu = TW_INIT(tw_device_info);
        tw_device_describe(model->gpu.device, &gpu);
        room += gpu.pinned ? gpu.ring : 0;
    }
    tw_means means = {.budget = setting ? tw_min(setting, room) : room,
                      .room = room,
                      .ranks = ranks,
                      .shared = model->options.ranks > 1 || tw_pool.peers.replicas};
    return tw_plan_solve(&model->needs, &model->options, means);
}

/* Each process under the limit gets an equal part, and replicas pool theirs. One that needs more
 * than its part may have all that the others can do without. */
static tw_status plan(tw_model *model, tw_error *err) {
    const tw_peers *peers = &tw_pool.peers;
    uint64_t room = tw_pool.room;
    const tw_model *other;
    LIST_FOREACH (other, &tw_pool.models, link) {
        room = tw_less(room, other == model ? 0 : other->ram_pending + other->loose);
    }
    unsigned ranks = model->options.ranks;
    if (!model->options.host_budget) {
        ranks = (unsigned)tw_max(ranks, peers->replicas + 1);
    }
    uint64_t part = tw_min(room / tw_max(ranks, peers->count + 1), tw_less(room, peers->floor));
    model->sizing = solve(model, part * ranks, ranks);
    if (!model->sizing.plan.fits) {
        ranks = 1;
        model->sizing = solve(model, tw_less(room, peers->floor), ranks);
    }
    model->options.ranks = ranks;
    return model->sizing.plan.fits
               ? TW_OK
               : tw_fail_plan(&model->needs, &model->options, &model->sizing.plan, err);
}

static void adopt_plan(tw_model *model) {
    const tw_plan *made = &model->sizing.plan;
    model->floor = model->gpu.device ? 0 : model->sizing.least_window;
    model->ram_planned = model->ram_pending = made->ram;
    model->options.resident = NULL; /* the caller's, and only for planning */
    for (size_t i = 0; i < model->needs.count; i++) {
        const tw_need *need = tw_need_at(model, i);
        bool cycles = !tw_is_owned(model, i) && tw_is_regular(need);
        model->entries[i].component->bytes += cycles ? need->bytes : 0;
        tw_keep_set_dormant(model, (uint32_t)i, need->home == TW_HOME_DEVICE);
    }
    tw_experts_adopt_plan(model);
    tw_ahead_link(model);
    if (made->spill) {
        tw_error_set(
            tw_notice_new(model, TW_NOTICE_SPILL),
            "up to %s of temporary copies will be written to %s, to make later reads smaller. "
            "spill_dir=False forbids that",
            tw_size_format(made->spill).text, model->spill_dir);
    } else {
        model->options.spill_dir = NULL;
    }
}

/* The model is listed before it is planned, so that ranks that start together see its floor. */
static tw_status join_pool(tw_model *model, tw_error *err) {
    tw_sizing least = tw_plan_solve(&model->needs, &model->options, (tw_means){.ranks = 1});
    model->floor = least.plan.floor;
    tw_pool.lowest[0] = tw_pool.lowest[1] = UINT64_MAX;
    LIST_INSERT_HEAD(&tw_pool.models, model, link);
    tw_pool.asleep = true;
    tw_status status = tw_pool_wake(model, err);
    status = status == TW_OK ? plan(model, err) : status;
    if (status != TW_OK) {
        LIST_REMOVE(model, link);
        return status;
    }
    adopt_plan(model);
    for (size_t i = 0; i < model->component_count; i++) {
        TAILQ_INSERT_TAIL(&tw_pool.components, &model->components[i], by_priority);
    }
    tw_keep_choose();
    return TW_OK;
}

/* Frees all but what leases that outlive the model need: the window, and the counts. */
static void empty(tw_model *model) {
    for (size_t i = 0; model->entries && i < model->needs.total; i++) {
        free(i < model->needs.count ? model->entries[i].name : NULL); /* a slice has its stack's */
        tw_recipe_free(model->entries[i].recipe);
    }
    for (size_t i = 0; i < model->component_count; i++) {
        tw_file_release(model->components[i].spill);
    }
    if (model->bounces) {
        munmap(model->bounces, tw_bounce_bytes(model));
    }
    free(model->entries);
    free(model->expected);
    free(model->components);
    free(model->spill_dir);
    tw_needs_free(&model->needs);
    tw_reader_close(&model->gather);
    pthread_mutex_destroy(&model->gather_lock);
}

static void destroy(tw_model *model) {
    assert(!model->slots && TAILQ_EMPTY(&model->passing)); /* invariant 6 */
    tw_device_close(model->gpu.device);
    free(model);
}

void tw_model_unlock(tw_model *model) {
    char *window = NULL;
    uint64_t bytes = model->sizing.window;
    if (model->emptied && !model->window.live && !model->gpu.device) {
        window = model->window.base;
        model->window.base = NULL;
    }
    bool last = model->emptied && !model->slots;
    tw_pool_unlock();
    if (window) {
        munmap(window, bytes);
    }
    if (last) {
        destroy(model);
    }
}

tw_status tw_model_open(const tw_weight *weights, size_t count, const tw_options *options,
                        tw_model **out, tw_error *err) {
    *out = NULL;
    tw_model *model = tw_os.calloc(1, sizeof *model);
    if (!model) {
        return TW_FAIL_ALLOC(err);
    }
    TAILQ_INIT(&model->passing);
    model->window.trim_from = UINT64_MAX;
    pthread_mutex_init(&model->gather_lock, NULL);
    model->totals.size = sizeof model->totals;
    tw_status status = describe(model, weights, count, options, err);
    if (status == TW_OK) {
        tw_pool_join();
        tw_pool_lock();
        status = join_pool(model, err);
        tw_pool_unlock();
        if (status != TW_OK) {
            tw_pool_leave();
        }
    }
    if (status != TW_OK) {
        empty(model);
        destroy(model);
        return status;
    }
    status = model->gpu.device ? tw_pinned_start(model, err) : TW_OK;
    if (status != TW_OK) {
        tw_model_close(model);
        return status;
    }
    *out = model;
    return TW_OK;
}

void tw_model_close(tw_model *model) {
    if (!model) {
        return;
    }
    tw_pool_lock();
    model->closed = true;
    tw_narrow_stop(model);
    LIST_REMOVE(model, link);
    for (size_t i = 0; i < model->component_count; i++) {
        TAILQ_REMOVE(&tw_pool.components, &model->components[i], by_priority);
    }
    for (size_t i = 0; i < model->needs.total; i++) {
        if (model->entries[i].slot) {
            tw_slot_detach(model->entries[i].slot);
        }
    }
    /* Another thread's litter may hold the last reference to one of this model's files. */
    while (model->running || tw_pool.sweeping) {
        pthread_cond_wait(&tw_pool.changed, &tw_pool.lock);
    }
    tw_window_trim(model, 0);
    tw_window_tidy(model);
    tw_keep_choose();
    tw_pool_unlock();
    tw_gpu_stop(model);
    empty(model);
    tw_pool_lock();
    model->emptied = true;
    tw_model_unlock(model);
    tw_pool_leave();
}

tw_status tw_model_enter(tw_model *model, const size_t *indices, size_t count, tw_error *err) {
    for (size_t i = 0; i < count; i++) {
        if (indices[i] >= model->needs.total) {
            return TW_FAIL(err, TW_ERR_ARGUMENT, "the model has %zu weights, and so no number %zu",
                           model->needs.count, indices[i]);
        }
    }
    tw_pool_lock();
    while (tw_pool.forking) {
        pthread_cond_wait(&tw_pool.changed, &tw_pool.lock);
    }
    tw_status status = tw_pool_wake(model, err);
    if (status != TW_OK) {
        tw_pool_unlock();
    }
    return status;
}

const tw_plan *tw_model_plan(const tw_model *model) {
    return &model->sizing.plan;
}

tw_home tw_model_home(tw_model *model, size_t index) {
    tw_home home = TW_HOME_STREAMED;
    tw_pool_lock();
    if (index < model->needs.total) {
        home = tw_need_at(model, index)->home;
        if (home < TW_HOME_RAM && !tw_is_owned(model, index)) {
            home = model->entries[index].kept ? TW_HOME_MAPPED : TW_HOME_STREAMED;
        }
    }
    tw_pool_unlock();
    return home;
}

void tw_model_stats(tw_model *model, tw_stats *stats) {
    tw_pool_lock();
    tw_stats now = model->totals;
    uint64_t window = model->loose ? model->window.warm : model->window.touched;
    now.window = tw_max(window, model->window.live) + model->loose;
    if (model->gpu.device) {
        now.window = model->sizing.plan.window;
        now.device = model->gpu.window_bytes + model->gpu.placed;
    }
    now.ram = model->ram;
    now.mapped = model->mapped;
    for (size_t i = 0; i < model->needs.count; i++) {
        const tw_need *need = tw_need_at(model, i);
        const tw_entry *entry = &model->entries[i];
        bool plain = need->home == TW_HOME_MAPPED && tw_is_owned(model, i);
        bool held =
            need->home == TW_HOME_RAM || plain || entry->kept || entry->place || entry->resident;
        now.device += !entry->resident ? 0 : need->for_good ? tw_used_bytes(need) : need->bytes;
        now.streamed += held ? 0 : need->stored;
    }
    for (size_t i = model->needs.count; i < model->needs.total; i++) {
        now.streamed =
            tw_less(now.streamed, model->entries[i].kept ? tw_need_at(model, i)->stored : 0);
    }
    tw_pool_unlock();
    if (model->gpu.device) {
        now.stall_seconds += tw_device_stalled(model->gpu.device, &model->gpu.stalls);
    }
    tw_copy_sized(stats, &now);
}

tw_error *tw_notice_new(tw_model *model, tw_notice kind) {
    if (model->noticed & 1U << kind) {
        return NULL;
    }
    model->noticed |= 1U << kind;
    return &model->notices[model->notices_made++];
}

void tw_notice_buffered(tw_model *model, const tw_recipe *recipe) {
    tw_span span;
    for (size_t i = 0; tw_recipe_span(recipe, i, &span); i++) {
        if (span.file->buffered) {
            tw_error_set(tw_notice_new(model, TW_NOTICE_BUFFERED),
                         "%s: its filesystem refuses direct I/O, so it is read through the page "
                         "cache, which is slower",
                         span.file->path);
        }
    }
}

bool tw_model_notice(tw_model *model, tw_error *notice) {
    tw_pool_lock();
    bool any = model->notices_read < model->notices_made;
    if (any) {
        *notice = model->notices[model->notices_read++];
    }
    tw_pool_unlock();
    return any;
}
