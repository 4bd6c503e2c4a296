/* What planning and opening share: options, and the words of a refusal. */
#ifndef TW_ENGINE_BUDGET_H
#define TW_ENGINE_BUDGET_H

#include "plan/plan.h"

/* The caller's options, which may be NULL, in this release's sizing and with `ranks` above 0. */
TW_NODISCARD tw_status tw_options_read(const tw_options *given, tw_options *out, tw_error *err);

/* Fails with TW_ERR_BUDGET: `what` needs `needed` bytes, and has `there`. `host_budget` is the
 * caller's setting if that is what falls short, and 0 if the host's limit does. */
tw_status tw_fail_budget(const char *what, uint64_t needed, uint64_t there, uint64_t host_budget,
                         tw_error *err);

/* Likewise, for a plan that does not fit. */
tw_status tw_fail_plan(const tw_needs *needs, const tw_options *options, const tw_plan *plan,
                       tw_error *err);

#endif
