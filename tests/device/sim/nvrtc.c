/* Stands for NVRTC where a test is not about it, and so spares each test a compilation. The image
 * holds only what the simulated driver reads in a real one. */
#include "device/nvrtc.h"
#include "kernels.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define DECLARE(name, parameters) SIM_API unsigned nvrtc##name parameters;
TW_NVRTC_CALLS(DECLARE)

struct tw_nvrtc_program_s {
    char image[128];
};

static const int architectures[] = {75, 80, 86, 90};

unsigned nvrtcVersion(int *major, int *minor) {
    *major = sim_the_gpu.nvrtc_major ? (int)sim_the_gpu.nvrtc_major : 12;
    *minor = 99;
    return 0;
}

unsigned nvrtcGetNumSupportedArchs(int *count) {
    *count = sizeof architectures / sizeof *architectures;
    return 0;
}

unsigned nvrtcGetSupportedArchs(int *all) {
    memcpy(all, architectures, sizeof architectures);
    return 0;
}

unsigned nvrtcCreateProgram(tw_nvrtc_program *out, const char *source, const char *name, int count,
                            const char *const *headers, const char *const *names) {
    (void)source, (void)name, (void)count, (void)headers, (void)names;
    *out = calloc(1, sizeof **out);
    return *out == NULL;
}

unsigned nvrtcDestroyProgram(tw_nvrtc_program *program) {
    free(*program);
    return 0;
}

unsigned nvrtcCompileProgram(tw_nvrtc_program program, int count, const char *const *options) {
    const char *target = "", *kernel = "";
    for (int i = 0; i < count; i++) {
        target = strstr(options[i], "--gpu-architecture=") ? strchr(options[i], '_') : target;
        kernel = strstr(options[i], "-DTW_KERNEL=") ? strchr(options[i], '=') + 1 : kernel;
    }
    snprintf(program->image, sizeof program->image, ".target sm%s\n.entry %s(", target, kernel);
    __atomic_fetch_add(&sim_the_gpu.compilations, 1, __ATOMIC_RELAXED);
    return 0;
}

unsigned nvrtcGetProgramLogSize(tw_nvrtc_program program, size_t *bytes) {
    (void)program;
    *bytes = 1;
    return 0;
}

unsigned nvrtcGetProgramLog(tw_nvrtc_program program, char *log) {
    (void)program;
    *log = '\0';
    return 0;
}

unsigned nvrtcGetPTXSize(tw_nvrtc_program program, size_t *bytes) {
    *bytes = sizeof program->image;
    return 0;
}

unsigned nvrtcGetPTX(tw_nvrtc_program program, char *image) {
    memcpy(image, program->image, sizeof program->image);
    return 0;
}

unsigned nvrtcGetCUBINSize(tw_nvrtc_program program, size_t *bytes) {
    return nvrtcGetPTXSize(program, bytes);
}

unsigned nvrtcGetCUBIN(tw_nvrtc_program program, char *image) {
    return nvrtcGetPTX(program, image);
}
