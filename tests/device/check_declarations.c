/* Compiles only if our declarations of the driver agree with cuda.h. */
#include "device/driver.h"

#include <cuda.h>

/* CUDA 13 gives this name to a symbol that older drivers lack. Newer ones keep the first. */
#ifdef cuEventElapsedTime
#undef cuEventElapsedTime
extern __typeof__(cuEventElapsedTime_v2) cuEventElapsedTime;
#endif

#define TEXT(name) #name
#define EXPANDED(name) TEXT(name)

/* cuda.h turns each name into that of the current symbol, which must be the one that we load. */
#define CHECK_CALL(name, suffix, parameters)                                                       \
    _Static_assert(                                                                                \
        __builtin_types_compatible_p(__typeof__(&cu##name), __typeof__(((tw_driver *)0)->name)),   \
        "the type of cu" #name);                                                                   \
    _Static_assert(sizeof EXPANDED(cu##name) == sizeof "cu" #name #suffix,                         \
                   "the symbol of cu" #name);                                                      \
    _Static_assert(sizeof &cu##name##suffix, "the symbol of cu" #name);
TW_DRIVER_CALLS(CHECK_CALL)

#define CHECK_VALUE(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #theirs)
CHECK_VALUE(TW_CU_SUCCESS, CUDA_SUCCESS);
CHECK_VALUE(TW_CU_ERROR_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
CHECK_VALUE(TW_CU_ERROR_NOT_READY, CUDA_ERROR_NOT_READY);
CHECK_VALUE(TW_CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_INTEGRATED);
CHECK_VALUE(TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
CHECK_VALUE(TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
CHECK_VALUE(TW_CU_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
CHECK_VALUE(TW_CU_EVENT_BLOCKING_SYNC, CU_EVENT_BLOCKING_SYNC);
CHECK_VALUE(TW_CU_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
CHECK_VALUE(TW_CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE);
CHECK_VALUE(TW_CU_STREAM_CAPTURE_STATUS_NONE, CU_STREAM_CAPTURE_STATUS_NONE);
CHECK_VALUE(TW_CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
