cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"()

cdef extern from "tensorweir.h" nogil:
    ctypedef enum tw_home:
        pass
    ctypedef enum tw_host_mode:
        pass
    enum:
        TW_WEIGHT_BY_ROW
        TW_WEIGHT_IN_RAM
        TW_WEIGHT_ALIGNED
        TW_WEIGHT_UNALIGNED
        TW_WEIGHT_EXPERT
        TW_WEIGHT_STACKED
    ctypedef struct tw_weight:
        size_t size
        const char *name
        tw_recipe *recipe
        unsigned component
        unsigned flags
        const void *memory
        uint64_t bytes
        uint64_t widened
        double chance
    ctypedef struct tw_options:
        size_t size
        uint64_t host_budget
        tw_host_mode host_mode
        c_bool once
        const char *spill_dir
        c_bool (*interrupted)() noexcept nogil
        unsigned ranks
        uint64_t device_budget
        tw_device *device
        uint64_t device_free
        const char *resident
    ctypedef struct tw_plan:
        size_t size
        c_bool fits
        uint64_t weights
        uint64_t budget
        uint64_t floor
        uint64_t window
        uint64_t ram
        uint64_t mapped
        uint64_t streamed
        uint64_t read_per_pass
        uint64_t spill
        uint64_t device_floor
        uint64_t device_window
        uint64_t device
        uint64_t copy_per_pass
        uint64_t device_budget
        c_bool stays
        uint64_t experts
        uint64_t read_per_token
        uint64_t copy_per_token
        uint64_t device_experts
    ctypedef struct tw_report_options:
        size_t size
        const char **components
        c_bool estimate
    tw_status tw_plan_report(
        const tw_weight *weights, size_t count, const tw_options *options,
        const tw_report_options *asked, char **json, tw_error *err)
    tw_status tw_plan_make(
        const tw_weight *weights, size_t count, const tw_options *options, tw_plan *plan,
        tw_home *homes, tw_error *err)
    tw_status tw_recipe_check_files(tw_recipe **recipes, size_t count, tw_error *err)

BY_ROW = TW_WEIGHT_BY_ROW
IN_RAM = TW_WEIGHT_IN_RAM
ALIGNED = TW_WEIGHT_ALIGNED
UNALIGNED = TW_WEIGHT_UNALIGNED
EXPERT = TW_WEIGHT_EXPERT
STACKED = TW_WEIGHT_STACKED
# In the order of their C enums.
HOMES = ("streamed", "mapped", "ram", "device")
HOST_MODES = ("auto", "pinned", "mmap", "stream")


cdef c_bool interrupted() noexcept with gil:
    return check_signals() != 0


cdef dict plan_fields(const tw_plan *plan):
    cdef dict fields = plan[0]
    del fields["size"]
    return fields


cdef class Request:
    """Weights, each `(name, recipe, component, flags, widened)`, and the options for their plan.

    For a GPU, a flat tensor in host memory may stand for a recipe. An expert's `chance` may
    follow `widened`.
    """

    cdef Array weights
    cdef size_t count
    cdef tw_options options
    cdef list referenced
    cdef list sources  # host tensors, which a model reads for as long as it is open
    cdef Device device
    cdef Array recipes
    cdef size_t recipe_count

    def __cinit__(
        self, weights, *, host_budget=0, host_mode="auto", once=False, spill_dir=None, ranks=0,
        device_budget=0, device_free=0, resident=None, Device device=None
    ):
        cdef tw_weight *weight
        cdef size_t index
        self.count = len(weights)
        self.weights = Array(self.count, sizeof(tw_weight))
        self.recipes = Array(self.count, sizeof(tw_recipe *))
        self.referenced, self.sources, self.device = [], [], device
        for index, (name, recipe, component, flags, widened, *chance) in enumerate(weights):
            name = c_text(name)
            self.referenced += [name, recipe]
            weight = <tw_weight *>self.weights.data + index
            weight.size = sizeof(tw_weight)
            weight.name = name
            if isinstance(recipe, Recipe):
                weight.recipe = (<Recipe>recipe).handle
                (<tw_recipe **>self.recipes.data)[self.recipe_count] = weight.recipe
                self.recipe_count += 1
            else:
                weight.memory = <const void *><uintptr_t>recipe.data_ptr()
                weight.bytes = recipe.nbytes
                self.sources.append(recipe)
            weight.component = component
            weight.flags = flags
            weight.widened = widened
            weight.chance = chance[0] if chance else 0
        spill_dir = c_text(spill_dir)
        resident = c_text(None if resident is None else str(resident))
        self.referenced += [spill_dir, resident]
        self.options.size = sizeof(tw_options)
        self.options.host_budget = host_budget
        self.options.host_mode = <tw_host_mode><int>HOST_MODES.index(host_mode)
        self.options.once = once
        self.options.spill_dir = or_null(spill_dir)
        self.options.interrupted = interrupted
        self.options.ranks = ranks
        self.options.device_budget = device_budget
        self.options.device = device.handle if device else NULL
        self.options.device_free = device_free
        self.options.resident = or_null(resident)

    cdef const tw_weight *first(self) noexcept nogil:
        return <const tw_weight *>self.weights.data

    cdef uint64_t bytes_at(self, size_t index):
        cdef const tw_weight *weight = self.first() + index
        return tw_recipe_describe(weight.recipe).bytes if weight.recipe else weight.bytes

    def check_files(self):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_recipe_check_files(<tw_recipe **>self.recipes.data, self.recipe_count, &err)
        check(status, &err)

    def plan(self):
        """The plan, and each weight's home."""
        cdef tw_error err
        cdef tw_status status
        cdef tw_plan plan
        cdef Array array = Array(self.count, sizeof(tw_home))
        cdef tw_home *homes = <tw_home *>array.data
        plan.size = sizeof(plan)
        with nogil:
            status = tw_plan_make(self.first(), self.count, &self.options, &plan, homes, &err)
        check(status, &err)
        return plan_fields(&plan), [HOMES[<int>homes[index]] for index in range(self.count)]

    def report(self, components, *, estimate=False):
        """The plan as JSON. `components` has a name for each number."""
        cdef tw_error err
        cdef tw_status status
        cdef tw_report_options asked
        cdef char *json
        cdef Array pointers = Array(len(components), sizeof(char *))
        names = [c_text(name) for name in components]
        for index in range(len(names)):
            (<const char **>pointers.data)[index] = names[index]
        memset(&asked, 0, sizeof(asked))
        asked.size = sizeof(asked)
        asked.components = <const char **>pointers.data
        asked.estimate = estimate
        with nogil:
            status = tw_plan_report(self.first(), self.count, &self.options, &asked, &json, &err)
        check(status, &err)
        try:
            return text_of(json)
        finally:
            free(json)
