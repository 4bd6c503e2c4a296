/* What a checkpoint shows of the layer that holds a weight. Where only the model's class could
 * tell how peft would merge, these refuse. */
#ifndef TW_CONVERT_LAYERS_H
#define TW_CONVERT_LAYERS_H

#include "convert/adapter.h"
#include "convert/targets.h"

/* Whether a square weight is stored as [inputs, outputs], as in GPT-2's Conv1D. */
TW_NODISCARD tw_status tw_layer_is_transposed(const tw_job *job, const tw_target *target,
                                              const tw_update *update, bool *transposed,
                                              tw_error *err);

/* Refuses an update of a table that may be tied, unless peft would change just what we do. */
TW_NODISCARD tw_status tw_layer_check_ties(const tw_target *target, const tw_update *update,
                                           tw_error *err);

#endif
