/* Modules, launches and cuMemAlloc. A launch runs the kernel's own source, thread by thread, with
 * the GPU's way of loading. An image, real or simulated, only says which kernel and which GPU. */
#include "kernels.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>

static uint64_t compiled_kinds; /* of the launch that runs */
#define TW_KINDS compiled_kinds
#define TW_GPU_MEMORY
#include "kernels/widen.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define DECLARE(name, suffix, parameters) SIM_API tw_cu_result cu##name##suffix parameters;
TW_DRIVER_CALLS(DECLARE)

/* NOLINTBEGIN(performance-no-int-to-ptr): the driver's addresses are integers */

enum {
    NO_BINARY_FOR_GPU = 209,
    NOT_FOUND = 500
};

struct CUfunc_st {
    uint64_t kinds;
    unsigned tasks, queued;
};

struct CUmod_st {
    char name[40];
    struct CUfunc_st function;
};

typedef struct launch {
    struct CUfunc_st *function;
    unsigned blocks;
    tw_task tasks[TW_MOST_TASKS];
    float globals[TW_MOST_GLOBALS];
    const uint8_t *packed;
    uint8_t *result;
} launch;

typedef struct allocation {
    struct allocation *next;
    char *at;
    size_t bytes;
} allocation;

sim_gpu sim_the_gpu;
static allocation *allocations;

#define ENTER_OR_FAIL(needs_context)                                                               \
    tw_cu_result entered = sim_enter(needs_context);                                               \
    if (entered != TW_CU_SUCCESS) {                                                                \
        return sim_leave(entered, 0);                                                              \
    }

static void *must(void *memory) {
    if (!memory) {
        abort();
    }
    return memory;
}

static int architecture(void) {
    return sim_the_gpu.architecture ? (int)sim_the_gpu.architecture : 86;
}

bool sim_describes_architecture(unsigned attribute, int *value) {
    bool major = attribute == TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    *value = major ? architecture() / 10 : architecture() % 10;
    return major || attribute == TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
}

tw_cu_result cuDriverGetVersion(int *version) {
    ENTER_OR_FAIL(false)
    *version = sim_the_gpu.driver_version ? (int)sim_the_gpu.driver_version : 12040;
    return sim_leave(TW_CU_SUCCESS, 0);
}

static void require_relaxed(void) {
    unsigned mode = 0;
    cuThreadExchangeStreamCaptureMode(&mode);
    sim_require(mode == TW_CU_STREAM_CAPTURE_MODE_RELAXED, "a call may spoil a graph's capture");
    cuThreadExchangeStreamCaptureMode(&mode);
}

static allocation **link_to(tw_cu_address at) {
    allocation **link = &allocations;
    while (*link && at - (uintptr_t)(*link)->at >= (*link)->bytes) {
        link = &(*link)->next;
    }
    return link;
}

tw_cu_result cuMemAlloc_v2(tw_cu_address *out, size_t bytes) {
    ENTER_OR_FAIL(true)
    require_relaxed();
    if (sim_the_gpu.is_full) {
        return sim_leave(TW_CU_ERROR_OUT_OF_MEMORY, 0);
    }
    allocation *added = must(malloc(sizeof *added));
    *added = (allocation){allocations, memset(must(malloc(bytes)), SIM_POISON, bytes), bytes};
    allocations = added;
    *out = (uintptr_t)added->at;
    return sim_leave(TW_CU_SUCCESS, 1);
}

tw_cu_result cuMemFree_v2(tw_cu_address at) {
    tw_cu_result result = sim_enter(true);
    require_relaxed();
    allocation **link = link_to(at), *found = must(*link);
    sim_require(!sim_is_in_flight(found->at, found->bytes), "memory is freed during a copy");
    *link = found->next;
    free(found->at);
    free(found);
    return sim_leave(result, -1);
}

static void spoil(void *byte) {
    *(char *)byte ^= 1;
}

bool sim_queue_trial_copy(sim_stream *stream, tw_cu_address to, const void *from, size_t bytes,
                          bool pinned) {
    if (!*link_to(to)) {
        return false;
    }
    sim_queue(stream, (sim_work){.to = (char *)to, .from = from, .bytes = bytes});
    if (sim_the_gpu.spoils_copies > !pinned) {
        sim_queue_kernel(stream, spoil, (char *)to + bytes - 1);
    }
    return true;
}

tw_cu_result cuMemcpyDtoHAsync_v2(void *to, tw_cu_address from, size_t bytes, tw_cu_stream stream) {
    ENTER_OR_FAIL(true)
    sim_require(*link_to(from) && *link_to(from) == *link_to(from + bytes - 1),
                "a copy reads outside an allocation");
    sim_queue(stream, (sim_work){.to = to, .from = (const char *)from, .bytes = bytes});
    return sim_leave(TW_CU_SUCCESS, 0);
}

tw_cu_result cuCtxSynchronize(void) {
    tw_cu_result result = sim_enter(true);
    for (sim_stream *stream = sim_streams; stream < sim_streams + SIM_STREAMS; stream++) {
        sim_run_to(sim_mark_now(stream));
    }
    return sim_leave(result, 0);
}

/* The kernel's name in a cubin for this very GPU, or in PTX for it or an older one. */
static const char *name_in(const char *image) {
    if (strncmp(image, ELFMAG, SELFMAG) != 0) {
        const char *target = strstr(image, ".target sm_");
        bool suits = target && strtol(target + strlen(".target sm_"), NULL, 10) <= architecture();
        return suits ? strstr(image, "tw_widen_") : NULL;
    }
    const Elf64_Ehdr *header = (const void *)image;
    unsigned target = header->e_flags >> (header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 255;
    return (int)target == architecture() ? memmem(image, header->e_shoff, "tw_widen_", 9) : NULL;
}

tw_cu_result cuModuleLoadData(tw_cu_module *out, const void *image) {
    ENTER_OR_FAIL(true)
    require_relaxed();
    const char *name = name_in(image);
    if (!name) {
        return sim_leave(NO_BINARY_FOR_GPU, 0);
    }
    tw_cu_module module = must(calloc(1, sizeof *module));
    char *end;
    module->function.kinds = strtoull(name + strlen("tw_widen_"), &end, 16);
    module->function.tasks = (unsigned)strtoul(end + 1, &end, 10);
    snprintf(module->name, sizeof module->name, "%.*s", (int)(end - name), name);
    *out = module;
    return sim_leave(TW_CU_SUCCESS, 1);
}

tw_cu_result cuModuleUnload(tw_cu_module module) {
    tw_cu_result result = sim_enter(true);
    sim_require(!module->function.queued, "a module is unloaded under its kernels");
    free(module);
    return sim_leave(result, -1);
}

tw_cu_result cuModuleGetFunction(tw_cu_function *out, tw_cu_module module, const char *name) {
    ENTER_OR_FAIL(true)
    *out = &module->function;
    return sim_leave(strcmp(name, module->name) ? NOT_FOUND : TW_CU_SUCCESS, 0);
}

static void flush_subnormals(bool on) {
#if defined(__x86_64__)
    unsigned modes = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(on ? modes | 0x8040 : modes & ~0x8040U);
#else
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    __asm__ volatile("msr fpcr, %0" : : "r"(on ? modes | 1U << 24 : modes & ~(1ULL << 24)));
#endif
}

/* Backwards, since a GPU promises no order. */
static void run(void *argument) {
    launch *l = argument;
    compiled_kinds = l->function->kinds;
    flush_subnormals(sim_the_gpu.flushes_subnormals);
    for (unsigned block = l->blocks; block-- > 0;) {
        for (unsigned thread = TW_THREADS; thread-- > 0;) {
            tw_widen_thread(l->tasks, l->function->tasks, l->globals, l->packed, l->result, block,
                            thread);
        }
    }
    flush_subnormals(false);
    l->function->queued--;
    free(l);
}

tw_cu_result cuLaunchKernel(tw_cu_function function, unsigned blocks, unsigned grid_y,
                            unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
                            unsigned shared_bytes, tw_cu_stream stream, void **parameters,
                            void **extra) {
    ENTER_OR_FAIL(true)
    sim_require(blocks && blocks <= INT32_MAX && threads == TW_THREADS &&
                    grid_y * grid_z * block_y * block_z == 1 && !shared_bytes && !extra,
                "a launch has a shape that the kernel does not take");
    launch *l = must(calloc(1, sizeof *l));
    l->function = function;
    l->blocks = blocks;
    memcpy(l->tasks, parameters[0], function->tasks * sizeof *l->tasks);
    memcpy(l->globals, parameters[1], function->tasks > 1 ? sizeof l->globals : sizeof(float));
    memcpy(&l->packed, parameters[2], sizeof l->packed);
    memcpy(&l->result, parameters[3], sizeof l->result);
    sim_require((uintptr_t)l->result % 16 == 0, "a kernel's wide stores are not aligned");
    sim_the_gpu.launches += !*link_to((uintptr_t)l->result);
    function->queued++;
    sim_queue_kernel(stream, run, l);
    return sim_leave(TW_CU_SUCCESS, 0);
}

/* NOLINTEND(performance-no-int-to-ptr) */
