#include "engine/budget.h"

#include "base/error.h"
#include "base/util.h"
#include "device/device.h"
#include "host/room.h"

#include <inttypes.h>
#include <stdio.h>

tw_status tw_options_read(const tw_options *given, tw_options *out, tw_error *err) {
    *out = (tw_options)TW_INIT(tw_options);
    TW_TRY(tw_take_options(out, given, err));
    out->ranks = out->ranks ? out->ranks : 1;
    if (out->spill_dir && !*out->spill_dir) {
        out->spill_dir = NULL;
    }
    if (out->resident && !*out->resident) {
        out->resident = NULL;
    }
    out->only_marked |= out->resident != NULL;
    if ((unsigned)out->host_mode > TW_HOST_STREAM) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "%d is not a host mode", (int)out->host_mode);
    }
    if (tw_is_for_gpu(out) ? out->once : out->device != NULL) {
        return TW_FAIL(err, TW_ERR_ARGUMENT,
                       "a device needs a device_budget or device_free, and excludes once");
    }
    return TW_OK;
}

static uint64_t whole_mib(uint64_t bytes) {
    return tw_round_up(bytes, TW_MIB) / TW_MIB;
}

tw_status tw_fail_budget(const char *what, uint64_t needed, uint64_t there, uint64_t host_budget,
                         tw_error *err) {
    uint64_t missing = tw_less(needed, there);
    tw_limits limits = TW_INIT(tw_limits);
    char cause[sizeof limits.source + 256];
    if (host_budget) {
        snprintf(cause, sizeof cause,
                 "The limit is host_budget, which is set to %s. Set it to %" PRIu64 "MiB or more",
                 tw_size_format(host_budget).text, whole_mib(host_budget + missing));
    } else {
        TW_TRY(tw_limits_read(NULL, &limits, err));
        /* Where nothing is left, part of the margin may be missing too. */
        uint64_t more = missing + missing / 32 + (there ? TW_MIB : 2 * tw_margin(limits.limit));
        snprintf(cause, sizeof cause,
                 "The limit is %s, set by %s, and the rest of it is in use. Free some memory, or "
                 "raise the limit to %" PRIu64 "MiB or more; activations come on top",
                 tw_size_format(limits.limit).text, tw_without_path(limits.source),
                 whole_mib(limits.limit + more));
    }
    return TW_FAIL(err, TW_ERR_BUDGET,
                   "%s needs %s (%" PRIu64 " bytes) of host memory, but there is %s (%" PRIu64
                   " bytes): %s short. %s",
                   what, tw_size_format(needed).text, needed, tw_size_format(there).text, there,
                   tw_size_format(missing).text, cause);
}

static tw_status fail_device(const tw_needs *needs, const tw_options *options, const tw_plan *plan,
                             tw_error *err) {
    char gpu[32] = "the GPU";
    if (options->device) {
        snprintf(gpu, sizeof gpu, "cuda:%d", tw_device_ordinal(options->device));
    }
    char origin[160] = "";
    if (plan->device_budget != options->device_budget) {
        snprintf(origin, sizeof origin,
                 ". That budget is the %s that is free on %s, less a reserve for activations",
                 tw_size_format(options->device_free).text, gpu);
    }
    return TW_FAIL(err, TW_ERR_BUDGET,
                   "running this model, whose largest weight is %.256s, needs %s (%" PRIu64
                   " bytes) of GPU memory, but the device_budget is %s (%" PRIu64
                   " bytes). It must be %" PRIu64 "MiB or more%s%s",
                   needs->largest ? needs->largest : "a table",
                   tw_size_format(plan->device_floor).text, plan->device_floor,
                   tw_size_format(plan->device_budget).text, plan->device_budget,
                   whole_mib(plan->device_floor),
                   options->only_marked ? ", or fewer weights must be resident" : "", origin);
}

tw_status tw_fail_plan(const tw_needs *needs, const tw_options *options, const tw_plan *plan,
                       tw_error *err) {
    if (plan->device_floor > plan->device_budget) {
        return fail_device(needs, options, plan, err);
    }
    char ranks[32] = "";
    if (options->ranks > 1) {
        snprintf(ranks, sizeof ranks, " in %u ranks", options->ranks);
    }
    char what[400];
    if (options->host_mode == TW_HOST_PINNED && !options->once) {
        snprintf(what, sizeof what,
                 "holding every weight%s, as host_mode \"pinned\" does and \"auto\" need not,",
                 ranks);
    } else {
        snprintf(what, sizeof what, "running this model%s, whose largest weight is %.256s,", ranks,
                 needs->largest ? needs->largest : "a table");
    }
    return tw_fail_budget(what, plan->floor, plan->budget,
                          plan->budget == options->host_budget ? options->host_budget : 0, err);
}

static tw_status sample_room(uint64_t *room, tw_error *err) {
    tw_host *host;
    tw_host_room sample;
    TW_TRY(tw_host_open(NULL, &host, err));
    tw_status status = tw_host_sample(host, &sample, err);
    tw_host_close(host);
    *room = status == TW_OK ? tw_room_for_weights(&sample, 0) : 0;
    return status;
}

tw_status tw_plan_make(const tw_weight *weights, size_t count, const tw_options *options,
                       tw_plan *plan, tw_home *homes, tw_error *err) {
    tw_options chosen;
    uint64_t room;
    TW_TRY(tw_options_read(options, &chosen, err));
    TW_TRY(sample_room(&room, err));
    tw_needs needs;
    tw_status status = tw_needs_list(weights, count, &chosen, &needs, err);
    if (status == TW_OK) {
        uint64_t budget = chosen.host_budget ? chosen.host_budget : room;
        tw_means means = {.budget = budget, .room = tw_max(room, budget), .ranks = chosen.ranks};
        tw_sizing sizing = tw_plan_solve(&needs, &chosen, means);
        tw_copy_sized(plan, &sizing.plan);
        for (size_t i = 0; homes && i < count; i++) {
            homes[i] = needs.of[i].home;
        }
        status = sizing.plan.fits ? TW_OK : tw_fail_plan(&needs, &chosen, &sizing.plan, err);
    }
    tw_needs_free(&needs);
    return status;
}
