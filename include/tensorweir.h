/* tensorweir: run a model inside the memory that the host really has.
 *
 * Conventions
 *   - A function that can fail returns a tw_status. On failure it fills `err`, which may be
 *     NULL, sets the handle that it was to return to NULL, and leaves nothing open.
 *   - A struct that the caller allocates starts with `size`, which the caller sets with
 *     TW_INIT. Later releases add fields at its end, and zero always means the default.
 *     Options with no `size` give TW_ERR_ARGUMENT.
 *   - A struct that the library returns by pointer may also grow at its end.
 *   - Strings are copied. Every close or free function accepts NULL.
 *   - Any thread may call any function, but not on a handle that is being closed.
 *   - The library never exits, and prints nothing unless tw_explain_bus_errors asks it to.
 */
#ifndef TENSORWEIR_H
#define TENSORWEIR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TW_API __attribute__((visibility("default")))
#define TW_NODISCARD __attribute__((warn_unused_result))

/* Initialises a caller-allocated struct: `tw_limits limits = TW_INIT(tw_limits);` */
#if defined(__cplusplus) && __cplusplus >= 201103L
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
extern "C++" template <typename type> constexpr type tw_initial() {
    return type{sizeof(type)};
}
#pragma GCC diagnostic pop
#define TW_INIT(type)                                                                              \
    { tw_initial<type>() }
#else
#define TW_INIT(type)                                                                              \
    { .size = sizeof(type) }
#endif

/* The library's version, such as "0.1.0". */
TW_API const char *tw_version(void);

/* ---- Errors and text ---------------------------------------------------------------------- */

typedef enum tw_status {
    TW_OK = 0,
    TW_ERR_ARGUMENT = 1,    /* the caller's input is wrong */
    TW_ERR_CHECKPOINT = 2,  /* a file is missing, damaged, unreadable or not understood */
    TW_ERR_BUDGET = 3,      /* memory or disk is too small */
    TW_ERR_SYSTEM = 4,      /* an allocation, a thread or another system call failed */
    TW_ERR_UNSUPPORTED = 5, /* the request is valid, but the library cannot express it */
    TW_ERR_INTERRUPTED = 6, /* the caller ended a wait */
    TW_ERR_DEVICE = 7       /* the GPU driver is missing, or one of its calls failed */
} tw_status;

/* One line with the file, the cause and the remedy, escaped as by tw_text_escape. */
typedef struct tw_error {
    char message[2048];
} tw_error;

/* Copies `text` so that it is safe to print: control characters, bidirectional overrides and
 * invalid UTF-8 become \xNN. Cuts the copy to fit `capacity` (at least 1). Returns `out`. */
TW_API char *tw_text_escape(const char *text, char *out, size_t capacity);

/* Parses a byte count, or text such as "46GB", "1.5 GiB" or "512m". Bare k, m, g and t are
 * binary. Fails with TW_ERR_ARGUMENT. */
TW_API TW_NODISCARD tw_status tw_size_parse(const char *text, uint64_t *bytes, tw_error *err);

typedef struct tw_size_text {
    char text[24];
} tw_size_text;

/* Formats a size for people, such as "1.50 GiB": `printf("%s", tw_size_format(n).text)`. */
TW_API tw_size_text tw_size_format(uint64_t bytes);

/* ---- The real memory limit ---------------------------------------------------------------- */

typedef struct tw_limits {
    size_t size;
    uint64_t limit;     /* the smallest ceiling: the machine's, a cgroup's or Slurm's */
    uint64_t available; /* the least room under any ceiling; clean file cache counts as room */
    uint64_t machine;   /* the RAM that `free` shows */
    char source[1024];  /* who sets `limit`, as a phrase for people */
    int cgroup_version; /* of the memory controller: 1, 2, or 0 where none is visible */
    char cgroup[4096];  /* the folder of this process's own memory cgroup, or "" */
    char limiting_cgroup[4096]; /* the folder of the cgroup that sets `limit`, or "" */
} tw_limits;

/* Reads the limits of the calling process. `root` stands for "/" and is normally NULL.
 * Swap never counts. Fails with TW_ERR_SYSTEM when /proc/meminfo cannot be read. */
TW_API TW_NODISCARD tw_status tw_limits_read(const char *root, tw_limits *limits, tw_error *err);

/* ---- Element types ------------------------------------------------------------------------ */

typedef enum tw_dtype {
    TW_DTYPE_NONE = 0,
    TW_BOOL,
    TW_U8,
    TW_I8,
    TW_U16,
    TW_I16,
    TW_U32,
    TW_I32,
    TW_U64,
    TW_I64,
    TW_F16,
    TW_BF16,
    TW_F32,
    TW_F64,
    TW_C64,
    TW_F8_E4M3,
    TW_F8_E5M2,
    TW_F8_E8M0,
    TW_F8_E4M3FNUZ,
    TW_F8_E5M2FNUZ,
    TW_F6_E2M3,
    TW_F6_E3M2,
    TW_F4,
    /* GGUF's block types, which only stored tensors have */
    TW_Q4_0,
    TW_Q4_1,
    TW_Q5_0,
    TW_Q5_1,
    TW_Q8_0,
    TW_Q2_K,
    TW_Q3_K,
    TW_Q4_K,
    TW_Q5_K,
    TW_Q6_K,
    TW_IQ4_NL,
    TW_IQ4_XS,
    TW_IQ1_S,
    TW_IQ1_M,
    TW_IQ2_XXS,
    TW_IQ2_XS,
    TW_IQ2_S,
    TW_IQ3_XXS,
    TW_IQ3_S,
    TW_TQ1_0,
    TW_TQ2_0,
    TW_MXFP4,
    TW_NVFP4
} tw_dtype;

/* The name as safetensors spells it, or NULL. */
TW_API const char *tw_dtype_name(tw_dtype dtype);

/* Accepts safetensors' and PyTorch's spellings ("BF16", "bfloat16", "fp16"), in any case.
 * Returns TW_DTYPE_NONE for any other. */
TW_API tw_dtype tw_dtype_parse(const char *name);

/* Bits an element; 0 for a block type, and for what is no dtype. */
TW_API unsigned tw_dtype_bits(tw_dtype dtype);

/* ---- Checkpoints -------------------------------------------------------------------------- */

#define TW_MAX_RANK 8

typedef struct tw_checkpoint tw_checkpoint;

typedef struct tw_tensor {
    const char *name;
    const char *component; /* the pipeline's subfolder, or "" */
    const char *file;      /* the path, with symbolic links unresolved */
    tw_dtype dtype;
    int rank;
    uint64_t shape[TW_MAX_RANK];
    uint64_t offset; /* from the start of the file */
    uint64_t bytes;
} tw_tensor;

typedef struct tw_checkpoint_options {
    size_t size;
    const char *variant;    /* such as "fp16"; by default the files without a variant */
    const char *components; /* comma-separated parts of a pipeline to open; by default all */
} tw_checkpoint_options;

/* Opens a safetensors or GGUF file, a shard index, a model's folder or a pipeline's folder, and
 * checks every header; no weight is read. `options` may be NULL. The files stay open, so one that
 * is later renamed over or deleted still gives its old bytes. Fails with TW_ERR_CHECKPOINT. */
TW_API TW_NODISCARD tw_status tw_checkpoint_open(const char *path,
                                                 const tw_checkpoint_options *options,
                                                 tw_checkpoint **out, tw_error *err);

/* Opens one file in a format that only the caller can parse, given its tensors' `name`, `dtype`,
 * `rank`, `shape` and `offset`. Tensors may overlap, but must lie inside the file. A tensor
 * that sets `file` lies in that shard instead; list each shard's tensors together. */
TW_API TW_NODISCARD tw_status tw_checkpoint_describe(const char *path,
                                                     const tw_tensor *const *tensors, size_t count,
                                                     tw_checkpoint **out, tw_error *err);

TW_API void tw_checkpoint_close(tw_checkpoint *checkpoint);

/* Tensors are ordered by component, then by name, with numbers in numeric order. What these
 * functions return lives as long as the checkpoint, and is NULL where there is no such thing.
 * tw_tensor_metadata and tw_recipe_stored take such a pointer itself, never one to a copy. */
TW_API size_t tw_checkpoint_count(const tw_checkpoint *checkpoint);
TW_API const tw_tensor *tw_checkpoint_tensor(const tw_checkpoint *checkpoint, size_t index);

/* `component` may be NULL for "". */
TW_API const tw_tensor *tw_checkpoint_find(const tw_checkpoint *checkpoint, const char *component,
                                           const char *name);

/* The `__metadata__` of the file that holds `tensor`, as a JSON object. For GGUF, the architecture
 * and its single-valued settings, as strings. */
TW_API const char *tw_tensor_metadata(const tw_tensor *tensor);

/* Oddities that do not stop the checkpoint from being used, one line each, escaped. */
TW_API const char *tw_checkpoint_warning(const tw_checkpoint *checkpoint, size_t index);

/* ---- Recipes ------------------------------------------------------------------------------ */

/* How one weight is made from stored tensors. A recipe never changes, reads nothing until it is
 * run, and does not depend on the checkpoint or the recipes that it was made from staying open.
 * Its result is dense and row-major. */
typedef struct tw_recipe tw_recipe;

typedef struct tw_recipe_info {
    tw_dtype dtype;
    int rank;
    uint64_t shape[TW_MAX_RANK];
    uint64_t bytes;        /* of the result */
    uint64_t stored_bytes; /* that are read to make it */
    uint64_t offset;       /* in its file, if the result is stored there as it stands; or else 0 */
} tw_recipe_info;

/* A checkpoint's tensor as it is stored, with no scale applied. A block type is dequantised to F32.
 * Types of less than a byte give TW_ERR_UNSUPPORTED. */
TW_API TW_NODISCARD tw_status tw_recipe_stored(const tw_tensor *tensor, tw_recipe **out,
                                               tw_error *err);

/* Casts as PyTorch does: among F32, F16 and BF16, and from F64 and FP8 to those. Other casts, and a
 * third rounding of the same values, give TW_ERR_UNSUPPORTED. The first narrowing of a dequantised
 * weight gives what its layout's library gives in that dtype, which may round the scales too. */
TW_API TW_NODISCARD tw_status tw_recipe_cast(tw_recipe *from, tw_dtype dtype, tw_recipe **out,
                                             tw_error *err);

/* Slices, transposes or reshapes: element (i, j, ...) is element number
 * `offset + i * strides[0] + j * strides[1] + ...` of `from`. After an earlier view or a join, a
 * view that cuts across the parts' rows may give TW_ERR_UNSUPPORTED. */
TW_API TW_NODISCARD tw_status tw_recipe_view(tw_recipe *from, int rank, const uint64_t *shape,
                                             const uint64_t *strides, uint64_t offset,
                                             tw_recipe **out, tw_error *err);

/* Joins parts of one dtype along `dimension`. To stack, first view each with one more dimension. */
TW_API TW_NODISCARD tw_status tw_recipe_join(tw_recipe *const *parts, size_t count, int dimension,
                                             tw_recipe **out, tw_error *err);

/* Entry `number` of the first dimension, which stays as a dimension of size 1. Of the result of
 * tw_recipe_pack, it gives that entry of the weight, packed. */
TW_API TW_NODISCARD tw_status tw_recipe_slice(const tw_recipe *from, uint64_t number,
                                              tw_recipe **out, tw_error *err);

TW_API void tw_recipe_free(tw_recipe *recipe);

/* Lives as long as the recipe. */
TW_API const tw_recipe_info *tw_recipe_describe(const tw_recipe *recipe);

/* Writes `count` elements of the result, from number `first` on, to `to`. Runs on the calling
 * thread, with a buffer of at most 2 MiB. */
TW_API TW_NODISCARD tw_status tw_recipe_read(const tw_recipe *recipe, uint64_t first,
                                             uint64_t count, void *to, tw_error *err);

/* Fails with TW_ERR_CHECKPOINT if a file that these recipes read was written to or cut since it was
 * opened. Looks at each file once. */
TW_API TW_NODISCARD tw_status tw_recipe_check_files(tw_recipe *const *recipes, size_t count,
                                                    tw_error *err);

/* For widening a weight elsewhere, such as on a GPU: `*out` gives the bytes that `from` reads, as
 * one dimension of U8. `*description`, which the caller frees with free(), is JSON that says how
 * they become the result. Its form may change in any release. tw_widen needs none, and
 * `description` may be NULL. */
TW_API TW_NODISCARD tw_status tw_recipe_pack(const tw_recipe *from, tw_recipe **out,
                                             char **description, tw_error *err);

/* Recipes on their way to another process. */
typedef struct tw_exported {
    const void *data;
    size_t size;
    const int *fds; /* of the files that they read, which the caller passes along in this order */
    size_t fd_count;
} tw_exported;

/* The caller frees `*out` with free(). Its descriptors are the recipes', and close with them. */
TW_API TW_NODISCARD tw_status tw_recipe_export(tw_recipe *const *recipes, size_t count,
                                               tw_exported **out, tw_error *err);

/* Fills `out` with the `count` recipes that the same build of the library exported. The data is
 * trusted. The caller's descriptors stay its own. */
TW_API TW_NODISCARD tw_status tw_recipe_import(const tw_exported *exported, tw_recipe **out,
                                               size_t count, tw_error *err);

/* ---- Named weights ------------------------------------------------------------------------ */

/* A model's weights as recipes, ordered by name with numbers in numeric order. It does not depend
 * on the checkpoint staying open. */
typedef struct tw_recipes tw_recipes;

typedef struct tw_recipes_options {
    size_t size;
    const char *component; /* which part of a pipeline */
    /* How the weights are quantised, where the files do not say: "comfy", "modelopt",
     * "modelopt-swizzled", "compressed-tensors" or "transformers", with a block size such as
     * ":128x128" if need be. "none" gives codes and scales as stored. Dequantised weights are F32.
     */
    const char *layout;
    /* JSON, {regex: name} or {regex: [name, index, total]}, in the syntax of Python's `re`. The
     * parts of one name are joined along dimension 0, and an empty name drops the tensor. */
    const char *mapping;
    /* JSON, {regex: dimension}, searched for in mapped names. `rank` gets its one of `world_size`
     * chunks of each part, as torch.chunk cuts them. */
    const char *split;
    unsigned rank;
    unsigned world_size;
    tw_dtype dtype; /* for floating-point weights; by default as stored */
} tw_recipes_options;

/* Dequantises, renames, splits, casts and joins; no weight is read. `options` may be NULL. A
 * malformed rule gives TW_ERR_ARGUMENT. Rules that do not suit the checkpoint, as with an
 * incomplete join or two sources for one name, give TW_ERR_CHECKPOINT. */
TW_API TW_NODISCARD tw_status tw_recipes_make(const tw_checkpoint *checkpoint,
                                              const tw_recipes_options *options, tw_recipes **out,
                                              tw_error *err);
TW_API void tw_recipes_free(tw_recipes *recipes);

TW_API size_t tw_recipes_count(const tw_recipes *recipes);

/* Lives as long as the list. NULL past the last. */
TW_API const char *tw_recipes_name(const tw_recipes *recipes, size_t index);

/* The caller frees the result with tw_recipe_free. NULL past the last. */
TW_API tw_recipe *tw_recipes_get(const tw_recipes *recipes, size_t index);

/* ---- GPUs --------------------------------------------------------------------------------- */

/* A CUDA GPU's primary context, which PyTorch uses too, with a ring of pinned host memory and a
 * copy stream. The caller allocates all device memory. A `stream` is one of the caller's CUstreams
 * in that context, or NULL for the default stream. */
typedef struct tw_device tw_device;

typedef struct tw_device_info {
    size_t size;
    bool shares_host;      /* the GPU's memory is the host's, as on DGX Spark and Jetson */
    uint64_t ring;         /* host memory that copies pass through */
    uint64_t pinned;       /* the ring and weights in ram, as far as the driver agreed */
    uint64_t bytes_copied; /* to the GPU, so far */
} tw_device_info;

/* Loads the driver and pins the ring: an eighth of `host_budget`, from 4 to 256 MiB. A budget of 0
 * stands for half of what the limit leaves. Fails with TW_ERR_DEVICE. */
TW_API TW_NODISCARD tw_status tw_device_open(int ordinal, uint64_t host_budget, tw_device **out,
                                             tw_error *err);

/* The ring lives on until the models that use it are closed too. */
TW_API void tw_device_close(tw_device *device);

TW_API void tw_device_describe(tw_device *device, tw_device_info *info);

/* True once, with a line for the user, after the driver has first refused to pin, or if a test
 * copy from pinned memory arrived changed. */
TW_API bool tw_device_notice(tw_device *device, tw_error *notice);

/* Copies any host memory to the GPU through the ring, as if on `stream`: after the work that it
 * has now, and before later work. `from` may be changed as soon as the call returns. */
TW_API TW_NODISCARD tw_status tw_device_copy(tw_device *device, void *to, const void *from,
                                             uint64_t bytes, void *stream, tw_error *err);

/* A GPU's kernels for widening weights. They need no tw_device. Any thread may use these calls. */
typedef struct tw_kernels tw_kernels;
typedef struct tw_widener tw_widener;

/* Loads the driver and NVRTC, which is looked for first in `folders`, separated by colons. Compiled
 * kernels are kept in the folder `cache`. Both may be NULL. Fails with TW_ERR_DEVICE. */
TW_API TW_NODISCARD tw_status tw_kernels_open(int ordinal, const char *folders, const char *cache,
                                              tw_kernels **out, tw_error *err);

/* They live on until their wideners are closed too. The last to close waits for the GPU. */
TW_API void tw_kernels_close(tw_kernels *kernels);

/* Prepares tw_widen for a recipe, which it does not keep. The first time for a layout, this
 * compiles a kernel and compares a sample of its output with the host's, which waits for the GPU:
 * do it before capturing a graph. After a failure, use tw_recipe_read. */
TW_API TW_NODISCARD tw_status tw_widener_open(tw_kernels *kernels, const tw_recipe *recipe,
                                              tw_widener **out, tw_error *err);
TW_API void tw_widener_close(tw_widener *widener);

/* Queues a kernel on `stream` that turns the bytes of tw_recipe_pack into the recipe's result. `to`
 * is a multiple of 16. It neither allocates nor waits, so a graph can capture it. */
TW_API TW_NODISCARD tw_status tw_widen(const tw_widener *widener, const void *packed, void *to,
                                       void *stream, tw_error *err);

/* ---- Converting --------------------------------------------------------------------------- */

typedef struct tw_convert_options {
    size_t size;
    const char *variant;      /* as in tw_checkpoint_options; the result has none */
    const char *layout;       /* as in tw_recipes_options */
    const char *mapping_file; /* holds the `mapping` of tw_recipes_options */
    const char *dtype;        /* such as "bf16", or for a pipeline "bf16,vae=fp32" */
    const char *lora;         /* the file or folder of an adapter to merge */
    uint64_t shard_bytes;     /* the most weights in one file; by default 5 GB */
    /* Called after each chunk, with bytes of weights. Returning false ends the conversion. */
    bool (*progress)(void *context, uint64_t done, uint64_t total);
    void (*notice)(void *context, const char *text); /* a warning, escaped */
    void *context;
    const char *const *loras;     /* more adapters, which are merged in order after `lora` */
    const double *lora_strengths; /* a factor for each of those, or NULL for 1 */
    size_t lora_count;
} tw_convert_options;

/* Writes the checkpoint at `source` as safetensors, with its configs, into a new or empty folder.
 * The result appears whole or not at all. Memory does not grow with the size of a tensor.
 * `options` may be NULL. A disk that is too small gives TW_ERR_BUDGET. */
TW_API TW_NODISCARD tw_status tw_convert(const char *source, const char *destination,
                                         const tw_convert_options *options, tw_error *err);

/* ---- Plans -------------------------------------------------------------------------------- */

typedef enum tw_home {
    TW_HOME_STREAMED = 0, /* read again on every use */
    TW_HOME_MAPPED = 1,   /* a clean mapping that the kernel can take back */
    TW_HOME_RAM = 2,      /* anonymous memory */
    TW_HOME_DEVICE = 3    /* GPU memory */
} tw_home;

typedef enum tw_host_mode {
    TW_HOST_AUTO = 0,   /* map what fits; ram for what must be converted, given a wide margin */
    TW_HOST_PINNED = 1, /* hold all in ram */
    TW_HOST_MMAP = 2,   /* map all, and leave eviction to the kernel */
    TW_HOST_STREAM = 3  /* keep nothing */
} tw_host_mode;

enum {
    TW_WEIGHT_BY_ROW = 1, /* a table that is only looked up, and so needs no room in the window */
    TW_WEIGHT_IN_RAM = 2, /* must live in ram; with a GPU, must be resident for good */
    /* Must start on a multiple of 16 bytes. Otherwise a weight that is used as stored starts where
     * it would in a mapping of its file, modulo 64, if that address suits its dtype: some BLAS
     * results depend on the address. */
    TW_WEIGHT_ALIGNED = 4,
    TW_WEIGHT_ON_DEVICE = 8, /* must be resident on the GPU while its component runs */
    /* Starts as in a mapping even if the address does not suit its dtype. */
    TW_WEIGHT_UNALIGNED = 16,
    /* Only some tokens use it. It is read ahead only after tw_model_expect. It is kept after the
     * weights that every token uses, and only while it is among the most used. */
    TW_WEIGHT_EXPERT = 32,
    /* Each entry of its first dimension is such an expert: see tw_model_expert. The plan has room
     * for one of them, and the whole can be acquired only if memory allows. */
    TW_WEIGHT_STACKED = 64
};

typedef struct tw_weight {
    size_t size;
    /* For messages and `resident`. Names that agree up to their first number, as "layers.3." does,
     * form a block, unless that numbered list has under a tenth of its component. */
    const char *name;
    tw_recipe *recipe;
    unsigned component; /* weights that run together share a number; neighbours in the array */
    unsigned flags;
    /* For a GPU only, in place of a recipe: host memory, valid for as long as the model is open. */
    const void *memory;
    uint64_t bytes;
    uint64_t widened; /* its bytes once the caller has widened it on a GPU; 0 for as it is sent */
    double chance;    /* that a token uses a given expert, such as 8.0 / 128; 0 if it is unknown */
} tw_weight;

typedef struct tw_options {
    size_t size;
    uint64_t host_budget; /* for weights, window and kept cache; by default what the limit leaves */
    tw_host_mode host_mode;
    bool once;             /* each weight is taken once, in order, so nothing is worth keeping */
    const char *spill_dir; /* where narrowed weights may be written; by default nowhere */
    /* Polled during waits, with no lock held. Returning true ends the wait. */
    bool (*interrupted)(void);
    /* Processes that run these weights under one limit, and share the budget. tw_model_open finds
     * those that have started; this leaves room for the others, but never causes a refusal. */
    unsigned ranks;
    /* GPU memory for weights, in each rank. A GPU is planned for if this or `device_free` is set.
     */
    uint64_t device_budget;
    tw_device *device; /* goes with either, though tw_plan_make can do without */
    bool only_marked;  /* spare GPU memory stays free: see TW_WEIGHT_ON_DEVICE */
    /* GPU memory that this model could have. The budget is at most this, less a reserve for
     * activations. */
    uint64_t device_free;
    /* Marks weights TW_WEIGHT_ON_DEVICE, and implies `only_marked`: a decimal number of leading
     * blocks of each component, or a regex in Python's syntax that is searched for in names. */
    const char *resident;
} tw_options;

typedef struct tw_plan {
    size_t size;
    bool fits;
    uint64_t weights; /* all weights, as they are used */
    uint64_t budget;  /* the host budget that was planned for */
    uint64_t floor;   /* the least host budget that works */
    uint64_t window;  /* the buffers that streamed weights pass through */
    uint64_t ram;     /* bytes in each home, in the form that is held or read there */
    uint64_t mapped;
    uint64_t streamed;
    uint64_t read_per_pass; /* from disk, to use every weight once, after the first passes */
    uint64_t spill;         /* disk space for weights that are kept in their narrower dtype */
    /* With a GPU, `window` is the ring and the readers' buffers, and these are set too. */
    uint64_t device_floor;  /* the least device budget that works */
    uint64_t device_window; /* the GPU memory that streamed weights pass through */
    uint64_t device;        /* resident at once: unless all fit, components take turns */
    uint64_t copy_per_pass; /* to the GPU, after the first pass */
    uint64_t device_budget; /* the one that was planned for */
    /* Every weight can be taken, or uploaded and widened, for good, and the model then closed. */
    bool stays;
    /* Of experts, a pass is a prompt that uses them all. A token's figures suppose that each is as
     * likely as the next, and that one with no `chance` is always used. */
    uint64_t experts;        /* of `weights` */
    uint64_t read_per_token; /* from disk */
    uint64_t copy_per_token; /* to the GPU */
    uint64_t device_experts; /* the part of `device_window` that keeps the most used experts */
} tw_plan;

/* Plans as tw_model_open would, and reads no weight. A `host_budget` is taken at its word, even
 * above this host's limit. `homes`, if not NULL, gets one entry a weight. Where nothing fits, the
 * result is TW_ERR_BUDGET with the reason, and `plan` is filled all the same. */
TW_API TW_NODISCARD tw_status tw_plan_make(const tw_weight *weights, size_t count,
                                           const tw_options *options, tw_plan *plan, tw_home *homes,
                                           tw_error *err);

typedef struct tw_report_options {
    size_t size;
    const char *const *components; /* a name for each number that the weights use, or NULL */
    bool estimate;                 /* the dtypes are a guess from headers, and the text says so */
} tw_report_options;

/* Plans, and describes the result in one JSON object, which the caller frees with free(). It has
 * the keys of `tensorweir plan --json`, and the report for people as "text". A plan that does not
 * fit is no failure here. Where a pass reads from disk, this reads for 40 ms to measure it. */
TW_API TW_NODISCARD tw_status tw_plan_report(const tw_weight *weights, size_t count,
                                             const tw_options *options,
                                             const tw_report_options *asked, char **json,
                                             tw_error *err);

/* ---- Streaming ---------------------------------------------------------------------------- */

/* A set of weights under one plan. All models of a process share its reader threads and the room
 * under its limit. */
typedef struct tw_model tw_model;

/* The bytes of one weight or group, which stay valid until the lease is released, even if the model
 * is closed first. The child of a fork has its own copy of each lease and model, except those on a
 * GPU, which it may only release and close. */
typedef struct tw_lease tw_lease;

/* Plans, and reads no weight. List `weights` in the order in which they are likely to be used;
 * read-ahead then learns the real order. Fails with TW_ERR_BUDGET. `options` may be NULL. */
TW_API TW_NODISCARD tw_status tw_model_open(const tw_weight *weights, size_t count,
                                            const tw_options *options, tw_model **out,
                                            tw_error *err);

TW_API void tw_model_close(tw_model *model);

/* The plan made at open. It lives as long as the model. */
TW_API const tw_plan *tw_model_plan(const tw_model *model);

/* Where the weight is meant to live now. Weights move between mapped and streamed. */
TW_API tw_home tw_model_home(tw_model *model, size_t index);

/* Waits for a weight, and lends it. A caller that writes to it must call tw_model_forget. A failed
 * read comes out of the call that needed its bytes, and the next call tries again. If leases that
 * are still held leave no room within the budget, the call fails with TW_ERR_BUDGET. */
TW_API TW_NODISCARD tw_status tw_model_acquire(tw_model *model, size_t index, tw_lease **out,
                                               tw_error *err);

enum {
    /* Gives TW_OK and no lease, at once, if the group should be split: it would take over half the
     * window, leave no room for one more weight, or be over a quarter of the budget as well as
     * half the window. */
    TW_GROUP_IF_ROOMY = 1
};

/* Lends several weights under one lease, and reads them side by side. `addresses` gets one entry a
 * weight. Holds nothing after a failure. On a GPU it is as tw_model_acquire_on, with one wait on
 * `stream` and, at the release, one event; on the host `stream` is ignored. */
TW_API TW_NODISCARD tw_status tw_model_acquire_group(tw_model *model, const size_t *indices,
                                                     size_t count, unsigned flags, void *stream,
                                                     void **addresses, tw_lease **out,
                                                     tw_error *err);

/* The index of one expert of a TW_WEIGHT_STACKED weight, for any call that takes a weight's index.
 * A stack's experts have consecutive indices. SIZE_MAX if there is no such expert. */
TW_API size_t tw_model_expert(const tw_model *model, size_t index, size_t number);

/* Says which experts will be acquired next, in order, in the place of those expected so far. They
 * are read side by side, as room allows. It does not wait. */
TW_API TW_NODISCARD tw_status tw_model_expect(tw_model *model, const size_t *indices, size_t count,
                                              tw_error *err);

/* Says that the caller wrote to a weight's `memory`, or to a lease of it that is not yet released.
 * Leases keep their bytes, and the next acquire gives those of the source. Until then the weight
 * is neither read ahead nor kept. */
TW_API void tw_model_forget(tw_model *model, size_t index);

/* As tw_model_acquire, but in memory of its own that the model forgets. If the plan `stays`, that
 * is a private mapping for a weight whose home is mapped. Reads ahead among weights whose home is
 * ram, and among all if the plan stays or the model was opened with `once`. Any other lease counts
 * against the budget until it is released. */
TW_API TW_NODISCARD tw_status tw_model_take(tw_model *model, size_t index, tw_lease **out,
                                            tw_error *err);

/* Aligned for the weight's dtype. Of a group, the first weight. */
TW_API void *tw_lease_data(const tw_lease *lease);
TW_API void tw_lease_release(tw_lease *lease);

/* Copies the given entries of a weight's first dimension to `to`, without making the whole. */
TW_API TW_NODISCARD tw_status tw_model_read_rows(tw_model *model, size_t index, const int64_t *rows,
                                                 size_t count, void *to, tw_error *err);

typedef struct tw_stats {
    size_t size;
    uint64_t bytes_read;    /* from files; a kept weight counts when it is brought in */
    uint64_t bytes_written; /* to spill files */
    double stall_seconds;   /* that callers waited for weights, and their streams for copies */
    uint64_t window;        /* the rest are bytes held now */
    uint64_t ram;
    uint64_t mapped;
    uint64_t streamed;     /* stored bytes of the weights that are held nowhere */
    uint64_t device;       /* GPU memory: the window, and resident weights */
    uint64_t bytes_copied; /* to the GPU, a running total */
    /* Running totals: experts that were acquired, read from disk, and sent to the GPU. */
    uint64_t expert_uses, expert_reads, expert_copies;
} tw_stats;

TW_API void tw_model_stats(tw_model *model, tw_stats *stats);

/* Moves the oldest notice, such as a fallback to buffered reads, into `notice`. False if there is
 * none. Each kind is given once a model. */
TW_API bool tw_model_notice(tw_model *model, tw_error *notice);

/* A mapped file that is cut short or fails while its bytes are in use can only raise SIGBUS. This
 * installs a handler that names the file on stderr, and then lets the signal take its earlier
 * course. Later calls do nothing. */
TW_API void tw_explain_bus_errors(void);

/* ---- Streaming to a GPU ------------------------------------------------------------------- */

/* A model that was opened with a device lends GPU memory, all of which its caller gives it. Copies
 * to such memory wait for the work that `stream` has when it is given. */

/* Gives the model its window, once: normally the plan's `device_window` bytes. The memory is the
 * caller's again once all leases are released and the model is then closed, which waits for their
 * kernels. */
TW_API TW_NODISCARD tw_status tw_model_set_window(tw_model *model, void *at, uint64_t bytes,
                                                  void *stream, tw_error *err);

/* Makes a weight resident: it is copied to `at` once, when it is first used or read ahead. Meant
 * for those whose home is TW_HOME_DEVICE. NULL makes it streamed again, and waits until no copy
 * goes to its place any more. After a failure nothing has changed. */
TW_API TW_NODISCARD tw_status tw_model_place(tw_model *model, size_t index, void *at, void *stream,
                                             tw_error *err);

/* Takes the place of tw_model_acquire. The weight is valid for the work that is queued on `stream`
 * from now until the lease is released, and neither call waits for that work. */
TW_API TW_NODISCARD tw_status tw_model_acquire_on(tw_model *model, size_t index, void *stream,
                                                  tw_lease **out, tw_error *err);

/* Copies weights to the caller's own GPU memory, side by side, after the work that `stream` has
 * now. When it returns, no copy is under way, and after TW_OK they are valid on every stream. They
 * then count as resident: until one is next acquired it is not read ahead, nor kept on the host
 * unless it has been uploaded before. */
TW_API TW_NODISCARD tw_status tw_model_upload(tw_model *model, const size_t *indices,
                                              void *const *to, size_t count, void *stream,
                                              tw_error *err);

typedef enum tw_turn_cause {
    TW_TURN_BEGIN = 0, /* a component starts a pass: weights may come and go */
    TW_TURN_ROOM = 1,  /* weights go until `wanted` is free */
    /* An allocation failed. Idle components' weights go, or else an eighth of the running one's. */
    TW_TURN_SHORT = 2
} tw_turn_cause;

enum {
    TW_STATE_STREAMED = 0,
    TW_STATE_RESIDENT = 1,
    TW_STATE_UNMOVABLE = 2 /* resident, and the caller cannot free it */
};

typedef struct tw_turn {
    size_t size;
    tw_turn_cause why;
    int component; /* that runs; -1 for none of this model's */
    uint64_t free; /* GPU memory now, which excludes a window that has been given */
    /* To be free afterwards, beside a window that is still to be given; by default half the
     * reserve for activations. */
    uint64_t wanted;
    /* The rest are results. */
    uint64_t lacks;  /* more free memory would give the component all that is planned for it */
    uint64_t low;    /* this component needs no other BEGIN until less than this is free */
    uint64_t window; /* for tw_model_set_window; 0 while the model can do without */
} tw_turn;

/* Decides which weights are resident. `states` has a TW_STATE for each weight: as it is, and then
 * as it should be. The caller frees what goes, and uploads what comes. Weights that went for ROOM
 * or SHORT do not come back when the same component begins again. */
TW_API TW_NODISCARD tw_status tw_model_turn(tw_model *model, tw_turn *turn, uint8_t *states,
                                            tw_error *err);

/* ---- Spill files -------------------------------------------------------------------------- */

/* Writable memory that is backed by a nameless file, so that the kernel can take it back. */
typedef struct tw_spill tw_spill;

/* Reserves `bytes` of zeros in `folder`, which is created if it is missing. Fails with
 * TW_ERR_BUDGET if the disk is full, or the folder is backed by RAM or cannot be written. */
TW_API TW_NODISCARD tw_status tw_spill_open(const char *folder, uint64_t bytes, tw_spill **out,
                                            tw_error *err);
TW_API void tw_spill_close(tw_spill *spill);

/* Aligned to a page, and shared with the children of a fork. */
TW_API void *tw_spill_data(const tw_spill *spill);

/* For the child of a fork: its edits from now on are its own, in memory that cannot be taken back.
 * Pages that it has not edited still show the parent's edits. */
TW_API TW_NODISCARD tw_status tw_spill_unshare(tw_spill *spill, tw_error *err);

/* Puts the file of `other`, which has the same size, behind the address of `spill`. After success
 * `other` can only be closed. */
TW_API TW_NODISCARD tw_status tw_spill_replace(tw_spill *spill, tw_spill *other, tw_error *err);

/* Writes edits in the range to disk. Until then they are memory that cannot be taken back. */
TW_API TW_NODISCARD tw_status tw_spill_flush(tw_spill *spill, uint64_t offset, uint64_t bytes,
                                             tw_error *err);

#ifdef __cplusplus
}
#endif

#endif
