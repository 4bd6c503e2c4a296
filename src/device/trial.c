#include "device/trial.h"

#include "base/error.h"
#include "os/os.h"

#include <stdlib.h>
#include <string.h>

tw_status tw_trial_begin(tw_trial *trial, const tw_driver *cu, size_t room, void *input,
                         size_t bytes, tw_error *err) {
    uint64_t noise = 1;
    for (size_t i = 0; i < bytes; i++) {
        noise = noise * 6364136223846793005U + 1442695040888963407U;
        ((uint8_t *)input)[i] = (uint8_t)(noise >> 56);
    }
    /* In the default mode, these calls would spoil a graph that any thread is capturing. */
    *trial = (tw_trial){.cu = cu, .other_capture_mode = TW_CU_STREAM_CAPTURE_MODE_RELAXED};
    cu->ThreadExchangeStreamCaptureMode(&trial->other_capture_mode);
    TW_TRY(TW_CU(cu, err, StreamCreate, &trial->stream, TW_CU_STREAM_NON_BLOCKING));
    TW_TRY(TW_CU(cu, err, EventCreate, &trial->event,
                 TW_CU_EVENT_BLOCKING_SYNC | TW_CU_EVENT_DISABLE_TIMING));
    tw_cu_result result = cu->MemAlloc(&trial->memory, room);
    if (result == TW_CU_ERROR_OUT_OF_MEMORY) {
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "the GPU has no room for a test of %s: free some of its memory",
                       tw_size_format(room).text);
    }
    TW_TRY(tw_driver_check(cu, "cuMemAlloc", result, err));
    return TW_CU(cu, err, MemcpyHtoDAsync, trial->memory, input, bytes, trial->stream);
}

static tw_status read_back(const tw_trial *trial, size_t offset, void *output, size_t bytes,
                           tw_error *err) {
    const tw_driver *cu = trial->cu;
    TW_TRY(TW_CU(cu, err, MemcpyDtoHAsync, output, trial->memory + offset, bytes, trial->stream));
    TW_TRY(TW_CU(cu, err, EventRecord, trial->event, trial->stream));
    return TW_CU(cu, err, EventSynchronize, trial->event);
}

tw_status tw_trial_end(tw_trial *trial, tw_status status, size_t offset, void *output, size_t bytes,
                       tw_error *err) {
    const tw_driver *cu = trial->cu;
    status = status == TW_OK ? read_back(trial, offset, output, bytes, err) : status;
    if (trial->stream) {
        if (status != TW_OK) {
            cu->StreamSynchronize(trial->stream);
        }
        cu->StreamDestroy(trial->stream);
    }
    if (trial->event) {
        cu->EventDestroy(trial->event);
    }
    if (trial->memory) {
        cu->MemFree(trial->memory);
    }
    cu->ThreadExchangeStreamCaptureMode(&trial->other_capture_mode);
    return status;
}

tw_status tw_trial_copy(const tw_driver *cu, char *lane, size_t bytes, bool *same, tw_error *err) {
    char *back = tw_os.calloc(1, bytes);
    TW_TRY(back ? TW_OK : TW_FAIL_ALLOC(err));
    tw_trial trial;
    tw_status status = tw_trial_begin(&trial, cu, bytes, lane, bytes, err);
    status = tw_trial_end(&trial, status, 0, back, bytes, err);
    *same = memcmp(back, lane, bytes) == 0;
    free(back);
    return status;
}
