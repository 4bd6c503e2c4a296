/* The part of the CUDA driver that we call. It is found at run time, so no build needs CUDA.
 * tests/device/check_declarations.c compares all of this with cuda.h. */
#ifndef TW_DEVICE_DRIVER_H
#define TW_DEVICE_DRIVER_H

#include "tensorweir.h"

typedef unsigned tw_cu_result;
typedef unsigned long long tw_cu_address;
typedef struct CUmod_st *tw_cu_module;
typedef struct CUfunc_st *tw_cu_function;
typedef struct CUctx_st *tw_cu_context;
typedef struct CUstream_st *tw_cu_stream;
typedef struct CUevent_st *tw_cu_event;

enum {
    TW_CU_SUCCESS = 0,
    TW_CU_ERROR_OUT_OF_MEMORY = 2,
    TW_CU_ERROR_NOT_READY = 600,
    TW_CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
    TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    TW_CU_STREAM_NON_BLOCKING = 1,
    TW_CU_EVENT_BLOCKING_SYNC = 1,
    TW_CU_EVENT_DISABLE_TIMING = 2,
    TW_CU_MEMHOSTREGISTER_PORTABLE = 1,
    TW_CU_STREAM_CAPTURE_STATUS_NONE = 0,
    TW_CU_STREAM_CAPTURE_MODE_RELAXED = 2
};

/* X(name, suffix of its symbol, parameters). cuda.h adds the suffix, and dlsym does not. */
#define TW_DRIVER_CALLS(X)                                                                         \
    X(Init, , (unsigned))                                                                          \
    X(GetErrorString, , (tw_cu_result, const char **))                                             \
    X(DeviceGet, , (int *, int))                                                                   \
    X(DeviceGetAttribute, , (int *, unsigned, int))                                                \
    X(DevicePrimaryCtxRetain, , (tw_cu_context *, int))                                            \
    X(DevicePrimaryCtxRelease, _v2, (int))                                                         \
    X(CtxPushCurrent, _v2, (tw_cu_context))                                                        \
    X(CtxPopCurrent, _v2, (tw_cu_context *))                                                       \
    X(CtxSynchronize, , (void))                                                                    \
    X(DriverGetVersion, , (int *))                                                                 \
    X(ModuleLoadData, , (tw_cu_module *, const void *))                                            \
    X(ModuleUnload, , (tw_cu_module))                                                              \
    X(ModuleGetFunction, , (tw_cu_function *, tw_cu_module, const char *))                         \
    X(LaunchKernel, ,                                                                              \
      (tw_cu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
       tw_cu_stream, void **, void **))                                                            \
    X(MemAlloc, _v2, (tw_cu_address *, size_t))                                                    \
    X(MemFree, _v2, (tw_cu_address))                                                               \
    X(MemcpyDtoHAsync, _v2, (void *, tw_cu_address, size_t, tw_cu_stream))                         \
    X(MemHostRegister, _v2, (void *, size_t, unsigned))                                            \
    X(MemHostUnregister, , (void *))                                                               \
    X(MemcpyHtoDAsync, _v2, (tw_cu_address, const void *, size_t, tw_cu_stream))                   \
    X(StreamCreate, , (tw_cu_stream *, unsigned))                                                  \
    X(StreamDestroy, _v2, (tw_cu_stream))                                                          \
    X(StreamIsCapturing, , (tw_cu_stream, unsigned *))                                             \
    X(StreamSynchronize, , (tw_cu_stream))                                                         \
    X(StreamWaitEvent, , (tw_cu_stream, tw_cu_event, unsigned))                                    \
    X(ThreadExchangeStreamCaptureMode, , (unsigned *))                                             \
    X(EventCreate, , (tw_cu_event *, unsigned))                                                    \
    X(EventDestroy, _v2, (tw_cu_event))                                                            \
    X(EventElapsedTime, , (float *, tw_cu_event, tw_cu_event))                                     \
    X(EventQuery, , (tw_cu_event))                                                                 \
    X(EventRecord, , (tw_cu_event, tw_cu_stream))                                                  \
    X(EventSynchronize, , (tw_cu_event))

typedef struct tw_driver {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define TW_DRIVER_FIELD(name, suffix, parameters) tw_cu_result(*name) parameters;
    TW_DRIVER_CALLS(TW_DRIVER_FIELD)
#undef TW_DRIVER_FIELD
} tw_driver;

/* Loads libcuda.so.1, or the file in TENSORWEIR_CUDA_DRIVER, for the life of the process. */
TW_NODISCARD tw_status tw_driver_load(tw_driver *driver, tw_error *err);

/* TW_OK, or TW_ERR_DEVICE with the driver's own words for `result`. */
TW_NODISCARD tw_status tw_driver_check(const tw_driver *driver, const char *call,
                                       tw_cu_result result, tw_error *err);

/* `TW_TRY(TW_CU(driver, err, EventRecord, event, stream))` */
#define TW_CU(driver, err, name, ...)                                                              \
    tw_driver_check(driver, "cu" #name, (driver)->name(__VA_ARGS__), err)

#endif
