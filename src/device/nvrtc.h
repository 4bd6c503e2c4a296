/* Compiles kernels/widen.h with NVRTC, which is found at run time as the driver is. */
#ifndef TW_DEVICE_NVRTC_H
#define TW_DEVICE_NVRTC_H

#include "tensorweir.h"

typedef struct tw_nvrtc_program_s *tw_nvrtc_program;

/* X(name, parameters) */
#define TW_NVRTC_CALLS(X)                                                                          \
    X(Version, (int *, int *))                                                                     \
    X(GetNumSupportedArchs, (int *))                                                               \
    X(GetSupportedArchs, (int *))                                                                  \
    X(CreateProgram, (tw_nvrtc_program *, const char *, const char *, int, const char *const *,    \
                      const char *const *))                                                        \
    X(DestroyProgram, (tw_nvrtc_program *))                                                        \
    X(CompileProgram, (tw_nvrtc_program, int, const char *const *))                                \
    X(GetProgramLogSize, (tw_nvrtc_program, size_t *))                                             \
    X(GetProgramLog, (tw_nvrtc_program, char *))                                                   \
    X(GetCUBINSize, (tw_nvrtc_program, size_t *))                                                  \
    X(GetCUBIN, (tw_nvrtc_program, char *))                                                        \
    X(GetPTXSize, (tw_nvrtc_program, size_t *))                                                    \
    X(GetPTX, (tw_nvrtc_program, char *))

typedef struct tw_nvrtc {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define TW_NVRTC_FIELD(name, parameters) unsigned(*name) parameters;
    TW_NVRTC_CALLS(TW_NVRTC_FIELD)
#undef TW_NVRTC_FIELD
    int major, minor;
    int architecture; /* that it compiles for, such as 86 */
    bool exact;       /* that is the GPU's own; else an older one, whose PTX the driver compiles */
} tw_nvrtc;

/* Loads, for the life of the process, the file in TENSORWEIR_NVRTC, or else the newest NVRTC that
 * suits the driver's version of CUDA and the GPU. Looks in `folders`, which are separated by
 * colons, and then where the dynamic linker does. */
TW_NODISCARD tw_status tw_nvrtc_load(tw_nvrtc *nvrtc, const char *folders, int driver_major,
                                     int architecture, tw_error *err);

typedef struct tw_kernel_name {
    char text[40];
} tw_kernel_name;

/* `kinds` and `tasks` are the source's TW_KINDS and TW_TASKS. */
tw_kernel_name tw_kernel_name_of(uint64_t kinds, unsigned tasks);

/* A module for cuModuleLoadData, which the caller frees. It is kept in the folder `cache` for later
 * processes, unless that is NULL or cannot be written. */
TW_NODISCARD tw_status tw_nvrtc_compile(const tw_nvrtc *nvrtc, uint64_t kinds, unsigned tasks,
                                        const char *cache, char **image, tw_error *err);

#endif
