#include "device/nvrtc.h"

#include "base/error.h"
#include "base/util.h"
#include "device/images.h"
#include "device/source.h"
#include "os/os.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define OLDEST_MAJOR 11
/* Host memory that a compilation may take, with a margin. */
#define COMPILER_BYTES (128 * TW_MIB)

static bool find(void *library, const char *symbol, void *field) {
    void *address = dlsym(library, symbol);
    memcpy(field, &address, sizeof address);
    return address != NULL;
}

static void choose_architecture(tw_nvrtc *nvrtc, int wanted) {
    int known[64], count = 0;
    if (nvrtc->GetNumSupportedArchs(&count) || count > (int)TW_COUNT(known) ||
        nvrtc->GetSupportedArchs(known)) {
        count = 0;
    }
    nvrtc->architecture = 0;
    for (int i = 0; i < count; i++) {
        if (known[i] <= wanted && known[i] > nvrtc->architecture) {
            nvrtc->architecture = known[i];
        }
    }
    nvrtc->exact = nvrtc->architecture == wanted;
}

/* NVRTC opens this by its bare name, which the dynamic linker does not look for inside a wheel. */
static void load_builtins(const tw_nvrtc *nvrtc, void *library) {
    char folder[PATH_MAX], path[PATH_MAX + 64];
    if (dlinfo(library, RTLD_DI_ORIGIN, folder) == 0) {
        snprintf(path, sizeof path, "%s/libnvrtc-builtins.so.%d.%d", folder, nvrtc->major,
                 nvrtc->minor);
        dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
}

static bool try_library(tw_nvrtc *nvrtc, const char *path, int driver_major, int architecture) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return false;
    }
#define FIND(name, parameters) &&find(library, "nvrtc" #name, &nvrtc->name)
    bool whole = true TW_NVRTC_CALLS(FIND);
#undef FIND
    /* A driver runs what any release of its own major version or an older one has compiled. */
    if (!whole || nvrtc->Version(&nvrtc->major, &nvrtc->minor) || nvrtc->major > driver_major) {
        return false;
    }
    choose_architecture(nvrtc, architecture);
    load_builtins(nvrtc, library);
    return nvrtc->architecture != 0;
}

static bool search(tw_nvrtc *nvrtc, const char *folders, int driver_major, int architecture) {
    char name[32], path[PATH_MAX];
    for (int major = driver_major; major >= OLDEST_MAJOR; major--) {
        snprintf(name, sizeof name, "libnvrtc.so.%d%s", major, major == 11 ? ".2" : "");
        for (const char *at = folders; at && *at;) {
            int length = (int)strcspn(at, ":");
            snprintf(path, sizeof path, "%.*s/%s", length, at, name);
            if (length && try_library(nvrtc, path, driver_major, architecture)) {
                return true;
            }
            at += length + (at[length] == ':');
        }
        if (try_library(nvrtc, name, driver_major, architecture)) {
            return true;
        }
    }
    return false;
}

tw_status tw_nvrtc_load(tw_nvrtc *nvrtc, const char *folders, int driver_major, int architecture,
                        tw_error *err) {
    const char *path = secure_getenv("TENSORWEIR_NVRTC");
    if (path && *path) {
        return try_library(nvrtc, path, driver_major, architecture)
                   ? TW_OK
                   : TW_FAIL(err, TW_ERR_DEVICE,
                             "%s is no NVRTC for CUDA %d and sm_%d: correct or unset "
                             "TENSORWEIR_NVRTC",
                             path, driver_major, architecture);
    }
    return search(nvrtc, folders, driver_major, architecture)
               ? TW_OK
               : TW_FAIL(err, TW_ERR_DEVICE,
                         "found no NVRTC for CUDA %d and sm_%d: install a CUDA build of PyTorch, "
                         "or set TENSORWEIR_NVRTC to the path of libnvrtc.so",
                         driver_major, architecture);
}

tw_kernel_name tw_kernel_name_of(uint64_t kinds, unsigned tasks) {
    tw_kernel_name name;
    snprintf(name.text, sizeof name.text, "tw_widen_%" PRIx64 "_%u", kinds, tasks);
    return name;
}

static tw_status refuse_with_log(const tw_nvrtc *nvrtc, tw_nvrtc_program program, unsigned result,
                                 tw_error *err) {
    size_t bytes = 0;
    char *log = nvrtc->GetProgramLogSize(program, &bytes) ? NULL : tw_os.calloc(1, bytes + 1);
    bool has_log = log && !nvrtc->GetProgramLog(program, log);
    tw_error_set(err,
                 "NVRTC %d.%d failed with error %u (%.600s): report this, or set TENSORWEIR_NVRTC "
                 "to another release",
                 nvrtc->major, nvrtc->minor, result, has_log ? log : "");
    free(log);
    return TW_ERR_DEVICE;
}

static tw_status check_room(tw_error *err) {
    tw_limits limits = TW_INIT(tw_limits);
    if (tw_limits_read(NULL, &limits, NULL) == TW_OK && limits.available < COMPILER_BYTES) {
        return TW_FAIL(err, TW_ERR_BUDGET,
                       "compiling a kernel needs %s of host memory, and %s leaves %s: run once "
                       "with more, which caches the kernel",
                       tw_size_format(COMPILER_BYTES).text, tw_without_path(limits.source),
                       tw_size_format(limits.available).text);
    }
    return TW_OK;
}

static tw_status compile(const tw_nvrtc *nvrtc, const char *const *options, int count, char **image,
                         size_t *bytes, tw_error *err) {
    TW_TRY(check_room(err));
    tw_nvrtc_program program;
    if (nvrtc->CreateProgram(&program, "#include \"kernels/widen.h\"\n", "widen.cu",
                             TW_SOURCE_FILES, tw_source_texts, tw_source_names)) {
        return TW_FAIL_ALLOC(err);
    }
    unsigned result = nvrtc->CompileProgram(program, count, options);
    result =
        result ? result : (nvrtc->exact ? nvrtc->GetCUBINSize : nvrtc->GetPTXSize)(program, bytes);
    *image = result ? NULL : tw_os.calloc(1, *bytes);
    result = *image ? (nvrtc->exact ? nvrtc->GetCUBIN : nvrtc->GetPTX)(program, *image) : result;
    tw_status status = result   ? refuse_with_log(nvrtc, program, result, err)
                       : *image ? TW_OK
                                : TW_FAIL_ALLOC(err);
    nvrtc->DestroyProgram(&program);
    if (status != TW_OK) {
        free(*image);
        *image = NULL;
    }
    return status;
}

static uint64_t hash_texts(uint64_t hash, const char *const *texts, size_t count) {
    for (size_t i = 0; i < count; i++) {
        hash = tw_hash(hash, texts[i], strlen(texts[i]) + 1);
    }
    return hash;
}

tw_status tw_nvrtc_compile(const tw_nvrtc *nvrtc, uint64_t kinds, unsigned tasks, const char *cache,
                           char **image, tw_error *err) {
    char own[4][64];
    snprintf(own[0], sizeof *own, "--gpu-architecture=%s_%d", nvrtc->exact ? "sm" : "compute",
             nvrtc->architecture);
    snprintf(own[1], sizeof *own, "-DTW_KERNEL=%s", tw_kernel_name_of(kinds, tasks).text);
    snprintf(own[2], sizeof *own, "-DTW_KINDS=0x%" PRIx64 "ULL", kinds);
    snprintf(own[3], sizeof *own, "-DTW_TASKS=%u", tasks);
    /* The host neither fuses a multiply with an add, nor flushes subnormals, nor approximates. */
    const char *const options[] = {own[0],
                                   own[1],
                                   own[2],
                                   own[3],
                                   "--fmad=false",
                                   "--ftz=false",
                                   "--prec-div=true",
                                   "--device-as-default-execution-space"};
    uint64_t key = hash_texts(hash_texts((uint64_t)nvrtc->major << 32 | (unsigned)nvrtc->minor,
                                         options, TW_COUNT(options)),
                              tw_source_texts, TW_SOURCE_FILES);
    *image = cache ? tw_image_read(cache, key) : NULL;
    if (*image) {
        return TW_OK;
    }
    size_t bytes = 0;
    TW_TRY(compile(nvrtc, options, TW_COUNT(options), image, &bytes, err));
    if (cache) {
        tw_image_write(cache, key, *image, bytes);
    }
    return TW_OK;
}
