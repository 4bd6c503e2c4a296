/* A GPU's kernels: each is compiled when a weight first needs it, and each path through it is
 * compared with the host before a weight takes that path. */
#include "base/error.h"
#include "base/util.h"
#include "device/nvrtc.h"
#include "device/trial.h"
#include "os/os.h"
#include "recipe/pack.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* The answer to a question that is asked once. */
typedef struct verdict {
    tw_status status;
    tw_error cause;
} verdict;

typedef struct tried_path {
    struct tried_path *next;
    tw_path path;
    bool turned;
} tried_path;

typedef struct kernel {
    struct kernel *next;
    uint64_t kinds;
    unsigned tasks;
    tw_cu_module module;
    tw_cu_function function;
    tried_path *tried;
    verdict verdict; /* after one failure, no new weight gets this kernel */
} kernel;

struct tw_kernels {
    tw_driver cu;
    tw_nvrtc nvrtc;
    int handle;
    tw_cu_context context;
    pid_t owner;
    atomic_int references;
    char *cache;
    pthread_mutex_t lock; /* of `loaded`; a launch needs none */
    kernel *loaded;
};

struct tw_widener {
    tw_kernels *kernels;
    tw_cu_function function;
    tw_launch *launches;
};

static tw_status enter(const tw_kernels *kernels, tw_error *err) {
    if (kernels->owner != getpid()) {
        return TW_FAIL(err, TW_ERR_DEVICE,
                       "a GPU cannot be used in the child of a fork: start the process with spawn");
    }
    return TW_CU(&kernels->cu, err, CtxPushCurrent, kernels->context);
}

static tw_status leave(const tw_kernels *kernels, tw_status status) {
    tw_cu_context ours;
    kernels->cu.CtxPopCurrent(&ours);
    return status;
}

static tw_status start(tw_kernels *kernels, int ordinal, const char *folders, tw_error *err) {
    const tw_driver *cu = &kernels->cu;
    int version, major, minor;
    TW_TRY(tw_driver_load(&kernels->cu, err));
    TW_TRY(TW_CU(cu, err, DriverGetVersion, &version));
    TW_TRY(TW_CU(cu, err, DeviceGet, &kernels->handle, ordinal));
    TW_TRY(TW_CU(cu, err, DeviceGetAttribute, &major,
                 TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, kernels->handle));
    TW_TRY(TW_CU(cu, err, DeviceGetAttribute, &minor,
                 TW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, kernels->handle));
    TW_TRY(tw_nvrtc_load(&kernels->nvrtc, folders, version / 1000, 10 * major + minor, err));
    return TW_CU(cu, err, DevicePrimaryCtxRetain, &kernels->context, kernels->handle);
}

tw_status tw_kernels_open(int ordinal, const char *folders, const char *cache, tw_kernels **out,
                          tw_error *err) {
    *out = NULL;
    tw_kernels *kernels = tw_os.calloc(1, sizeof *kernels);
    TW_TRY(kernels ? TW_OK : TW_FAIL_ALLOC(err));
    kernels->owner = getpid();
    kernels->references = 1;
    kernels->cache = cache ? tw_strdup(cache) : NULL;
    pthread_mutex_init(&kernels->lock, NULL);
    tw_status status =
        cache && !kernels->cache ? TW_FAIL_ALLOC(err) : start(kernels, ordinal, folders, err);
    if (status != TW_OK) {
        tw_kernels_close(kernels);
        return status;
    }
    *out = kernels;
    return TW_OK;
}

static void unload(tw_kernels *kernels) {
    bool entered = enter(kernels, NULL) == TW_OK;
    if (kernels->loaded) {
        kernels->cu.CtxSynchronize(); /* launches may be queued on any stream */
    }
    for (kernel *k = kernels->loaded, *next; k; k = next) {
        next = k->next;
        if (k->module) {
            kernels->cu.ModuleUnload(k->module);
        }
        for (tried_path *path = k->tried, *later; path; path = later) {
            later = path->next;
            free(path);
        }
        free(k);
    }
    if (entered) {
        leave(kernels, TW_OK);
    }
    kernels->cu.DevicePrimaryCtxRelease(kernels->handle);
}

void tw_kernels_close(tw_kernels *kernels) {
    if (!kernels || kernels->owner != getpid() || --kernels->references) {
        return;
    }
    if (kernels->context) {
        unload(kernels);
    }
    pthread_mutex_destroy(&kernels->lock);
    free(kernels->cache);
    free(kernels);
}

static tw_status launch(const tw_kernels *kernels, tw_cu_function function, tw_launch *what,
                        tw_cu_address packed, tw_cu_address result, void *stream, tw_error *err) {
    /* The driver copies as much of each as the kernel declares. */
    void *parameters[] = {what->tasks, what->globals, &packed, &result};
    return TW_CU(&kernels->cu, err, LaunchKernel, function, what->blocks, 1, 1, TW_THREADS, 1, 1, 0,
                 stream, parameters, NULL);
}

static tw_status compare(const tw_path *path, const uint8_t *got, const uint8_t *expected,
                         size_t count, tw_error *err) {
    for (size_t i = 0; i < count; i++) {
        float a = tw_element(path->dtype, got, i), b = tw_element(path->dtype, expected, i);
        if (tw_bits(a) != tw_bits(b) && !(isnan(a) && isnan(b))) {
            return TW_FAIL(err, TW_ERR_DEVICE,
                           "the GPU's kernel from %s to %s gave %.9g for a sample where the host "
                           "gives %.9g: report this, with the output of nvidia-smi",
                           tw_dtype_name(path->kind), tw_dtype_name(path->dtype), a, b);
        }
    }
    return TW_OK;
}

/* Noise has every code and every sort of scale, subnormals too, which a weight's own bytes lack. */
static tw_status try_sample(const tw_kernels *kernels, const kernel *k, tw_launch *sample,
                            size_t count, tw_error *err) {
    const tw_path *path = &sample->tasks[0].path;
    size_t bytes = count * tw_item_size(path->dtype);
    uint8_t *noise = tw_os.calloc(1, TW_SAMPLE_BYTES + 2 * bytes);
    TW_TRY(noise ? TW_OK : TW_FAIL_ALLOC(err));
    uint8_t *got = noise + TW_SAMPLE_BYTES, *expected = got + bytes;
    tw_trial t;
    tw_status status =
        tw_trial_begin(&t, &kernels->cu, TW_SAMPLE_BYTES + bytes, noise, TW_SAMPLE_BYTES, err);
    if (status == TW_OK) {
        status = launch(kernels, k->function, sample, t.memory, t.memory + TW_SAMPLE_BYTES,
                        t.stream, err);
    }
    status = tw_trial_end(&t, status, TW_SAMPLE_BYTES, got, bytes, err);
    if (status == TW_OK) {
        tw_launch_on_host(sample, noise, expected);
        status = compare(path, got, expected, count, err);
    }
    free(noise);
    return status;
}

static tw_status try_once(const tw_kernels *kernels, kernel *k, const tw_task *task,
                          tw_error *err) {
    bool turned = task->run_stride > 1;
    for (const tried_path *known = k->tried; known; known = known->next) {
        if (known->turned == turned && memcmp(&known->path, &task->path, sizeof task->path) == 0) {
            return TW_OK;
        }
    }
    size_t count;
    tw_launch *sample = tw_launch_sample(task, k->tasks, &count);
    tw_status status = sample ? try_sample(kernels, k, sample, count, err) : TW_FAIL_ALLOC(err);
    tw_launches_free(sample);
    TW_TRY(status);
    tried_path *added = tw_os.calloc(1, sizeof *added);
    TW_TRY(added ? TW_OK : TW_FAIL_ALLOC(err));
    *added = (tried_path){k->tried, task->path, turned};
    k->tried = added;
    return TW_OK;
}

static tw_status load(const tw_kernels *kernels, kernel *k, tw_error *err) {
    char *image;
    TW_TRY(tw_nvrtc_compile(&kernels->nvrtc, k->kinds, k->tasks, kernels->cache, &image, err));
    unsigned mode = TW_CU_STREAM_CAPTURE_MODE_RELAXED;
    kernels->cu.ThreadExchangeStreamCaptureMode(&mode);
    tw_status status = TW_CU(&kernels->cu, err, ModuleLoadData, &k->module, image);
    if (status == TW_OK) {
        status = TW_CU(&kernels->cu, err, ModuleGetFunction, &k->function, k->module,
                       tw_kernel_name_of(k->kinds, k->tasks).text);
    }
    kernels->cu.ThreadExchangeStreamCaptureMode(&mode);
    free(image);
    return status;
}

/* The kernel for these launches, loaded or with the reason why not. NULL for lack of memory. */
static kernel *kernel_for(tw_kernels *kernels, const tw_launch *launches) {
    uint64_t kinds = 0;
    unsigned tasks = launches->capacity;
    for (const tw_launch *each = launches; each; each = each->next) {
        for (size_t i = 0; i < each->task_count; i++) {
            kinds |= (uint64_t)1 << each->tasks[i].path.kind;
        }
    }
    kernel *k = kernels->loaded;
    while (k && (k->kinds != kinds || k->tasks != tasks)) {
        k = k->next;
    }
    if (!k && (k = tw_os.calloc(1, sizeof *k))) {
        *k = (kernel){.next = kernels->loaded, .kinds = kinds, .tasks = tasks};
        k->verdict.status = load(kernels, k, &k->verdict.cause);
        kernels->loaded = k;
    }
    return k;
}

static tw_status prepare(tw_widener *widener, tw_error *err) {
    kernel *k = kernel_for(widener->kernels, widener->launches);
    TW_TRY(k ? TW_OK : TW_FAIL_ALLOC(err));
    verdict *v = &k->verdict;
    for (tw_launch *each = widener->launches; each; each = each->next) {
        for (size_t i = 0; v->status == TW_OK && i < each->task_count; i++) {
            v->status = try_once(widener->kernels, k, &each->tasks[i], &v->cause);
        }
    }
    if (v->status != TW_OK && err) {
        *err = v->cause;
    }
    widener->function = k->function;
    return v->status;
}

static tw_status bind(tw_widener *widener, tw_kernels *kernels, tw_error *err) {
    TW_TRY(enter(kernels, err));
    kernels->references++;
    widener->kernels = kernels;
    pthread_mutex_lock(&kernels->lock);
    tw_status status = widener->launches ? prepare(widener, err) : TW_OK;
    pthread_mutex_unlock(&kernels->lock);
    return leave(kernels, status);
}

tw_status tw_widener_open(tw_kernels *kernels, const tw_recipe *recipe, tw_widener **out,
                          tw_error *err) {
    *out = NULL;
    tw_widener *widener = tw_os.calloc(1, sizeof *widener);
    TW_TRY(widener ? TW_OK : TW_FAIL_ALLOC(err));
    tw_status status = tw_launches_make(recipe, &widener->launches, err);
    if (status == TW_OK) {
        status = bind(widener, kernels, err);
    }
    if (status != TW_OK) {
        tw_widener_close(widener);
        return status;
    }
    *out = widener;
    return TW_OK;
}

void tw_widener_close(tw_widener *widener) {
    if (widener) {
        tw_kernels_close(widener->kernels);
        tw_launches_free(widener->launches);
        free(widener);
    }
}

tw_status tw_widen(const tw_widener *widener, const void *packed, void *to, void *stream,
                   tw_error *err) {
    if ((uintptr_t)to % sizeof(tw_sixteen_bytes)) {
        return TW_FAIL(err, TW_ERR_ARGUMENT, "a widened weight must start on a multiple of 16");
    }
    const tw_kernels *kernels = widener->kernels;
    TW_TRY(enter(kernels, err));
    tw_status status = TW_OK;
    for (tw_launch *each = widener->launches; each && status == TW_OK; each = each->next) {
        status =
            launch(kernels, widener->function, each, (uintptr_t)packed, (uintptr_t)to, stream, err);
    }
    return leave(kernels, status);
}
