#include "run/advice.h"

#include "run/files.h"

#include <stdio.h>
#include <tensorweir.h>

#define SIZE(bytes) (tw_size_format(bytes).text)

#define AUTO "tensorweir run --auto -- COMMAND, or python -m tensorweir.auto SCRIPT"
#define PLAN "see what a model needs before it loads: tensorweir plan PATH"
#define SMALLER "lower the batch size, length or resolution"
#define ATTACH                                                                                     \
    "build the model on the meta device and call tensorweir.attach, or call tensorweir.offload"

/* Loading can widen a file twofold and hold it twice, so smaller files cannot be half of it. */
static bool could_fill(uint64_t stored, uint64_t held) {
    return stored >= held / 8;
}

static advice for_streamed(const clues *seen) {
    advice out = {.remedies = {SMALLER}};
    snprintf(out.cause, sizeof out.cause, "%s, since the weights (%s) were streamed",
             seen->keeps_much
                 ? "activations, or the weights that a TENSORWEIR_ variable keeps in RAM"
                 : "activations or the program's other data",
             SIZE(seen->streamed.bytes));
    out.remedies[1] = seen->keeps_much ? "lower TENSORWEIR_HOST_BUDGET, and unset "
                                         "TENSORWEIR_HOST_MODE if it is pinned"
                      : seen->keeps_nothing
                          ? NULL
                          : "leave more memory for it: TENSORWEIR_HOST_MODE=stream";
    return out;
}

static advice for_unstreamed(const clues *seen, uint64_t stored) {
    advice out = {.remedies = {seen->under_auto ? ATTACH : "stream them: " AUTO, PLAN,
                               "if it is activations, " SMALLER}};
    snprintf(out.cause, sizeof out.cause, "probably weights: %s of checkpoints was loaded %s",
             SIZE(stored),
             seen->under_auto ? "in a way that tensorweir did not stream" : "without streaming");
    return out;
}

static advice for_unknown(const clues *seen) {
    const char *weights =
        seen->under_auto ? "if it is weights, " ATTACH : "if it is weights, stream them: " AUTO;
    if (!seen->checkpoints.bytes) {
        return seen->under_auto
                   ? (advice){"tensorweir.auto was on, but no checkpoint was seen to be opened",
                              {weights, "if it is activations, " SMALLER}}
                   : (advice){"", {weights, PLAN, "if it is activations, " SMALLER}};
    }
    advice out = {.remedies = {SMALLER, weights}};
    snprintf(out.cause, sizeof out.cause,
             "probably activations or other data: it had opened only %s of checkpoints",
             SIZE(seen->checkpoints.bytes));
    return out;
}

advice advice_for(const holders *top) {
    const process *largest = &(process){0};
    for (size_t i = top->count; i-- > 0;) {
        largest = top->at[i].outsider ? largest : &top->at[i];
    }
    const clues *seen = &largest->loading;
    uint64_t unstreamed = tw_less(seen->checkpoints.bytes, seen->streamed.bytes);
    if (unstreamed && could_fill(unstreamed, largest->use.bytes[ANONYMOUS])) {
        return for_unstreamed(seen, unstreamed);
    }
    return seen->streamed.bytes ? for_streamed(seen) : for_unknown(seen);
}
