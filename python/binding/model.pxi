# Every call that takes the engine's lock lets go of the GIL first.
cdef extern from "tensorweir.h" nogil:
    ctypedef struct tw_stats:
        size_t size
        uint64_t bytes_read
        uint64_t bytes_written
        double stall_seconds
        uint64_t window
        uint64_t ram
        uint64_t mapped
        uint64_t streamed
        uint64_t device
        uint64_t bytes_copied
        uint64_t expert_uses
        uint64_t expert_reads
        uint64_t expert_copies
    ctypedef struct tw_model
    ctypedef struct tw_lease
    tw_status tw_model_open(
        const tw_weight *weights, size_t count, const tw_options *options, tw_model **out,
        tw_error *err)
    void tw_explain_bus_errors()
    void tw_model_close(tw_model *model)
    const tw_plan *tw_model_plan(const tw_model *model)
    tw_home tw_model_home(tw_model *model, size_t index)
    enum:
        TW_GROUP_IF_ROOMY
    tw_status tw_model_acquire_group(
        tw_model *model, const size_t *indices, size_t count, unsigned flags, void *stream,
        void **addresses, tw_lease **out, tw_error *err)
    size_t tw_model_expert(const tw_model *model, size_t index, size_t number)
    tw_status tw_model_expect(tw_model *model, const size_t *indices, size_t count, tw_error *err)
    void tw_model_forget(tw_model *model, size_t index)
    tw_status tw_model_take(tw_model *model, size_t index, tw_lease **out, tw_error *err)
    void *tw_lease_data(const tw_lease *lease)
    void tw_lease_release(tw_lease *lease)
    tw_status tw_model_read_rows(
        tw_model *model, size_t index, const int64_t *rows, size_t count, void *to, tw_error *err)
    void tw_model_stats(tw_model *model, tw_stats *stats)
    c_bool tw_model_notice(tw_model *model, tw_error *notice)
    tw_status tw_model_set_window(
        tw_model *model, void *at, uint64_t bytes, void *stream, tw_error *err)
    tw_status tw_model_upload(
        tw_model *model, const size_t *indices, void **to, size_t count, void *stream,
        tw_error *err)
    ctypedef enum tw_turn_cause:
        pass
    ctypedef struct tw_turn:
        size_t size
        tw_turn_cause why
        int component
        uint64_t free
        uint64_t wanted
        uint64_t lacks
        uint64_t low
        uint64_t window
    tw_status tw_model_turn(tw_model *model, tw_turn *turn, uint8_t *states, tw_error *err)

cdef tuple TURN_CAUSES = ("begin", "room", "short")  # in the order of their C enum


cdef class Group:
    """The indices of weights that are acquired together."""

    cdef Array indices
    cdef size_t count

    def __cinit__(self, indices):
        cdef size_t at
        indices = tuple(indices)
        self.count = len(indices)
        self.indices = Array(self.count, sizeof(size_t))
        for at in range(self.count):
            (<size_t *>self.indices.data)[at] = indices[at]


@cython.no_gc
cdef class Lease:
    cdef tw_lease *handle
    cdef readonly tuple addresses
    cdef object model  # whose closing waits for this lease's kernels
    cdef object __weakref__

    cdef void end(self) noexcept:
        cdef tw_lease *handle = self.handle
        self.handle = NULL
        if handle:
            with nogil:
                tw_lease_release(handle)
            self.model = None

    def release(self):
        self.end()

    def __dealloc__(self):
        self.end()


cdef class Memory:
    """A writable buffer at an address, which keeps `owner` alive."""

    cdef uintptr_t address
    cdef Py_ssize_t size
    cdef object owner
    cdef object __weakref__

    def __cinit__(self, uintptr_t address, Py_ssize_t size, owner=None):
        self.address, self.size, self.owner = address, size, owner

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <void *>self.address, self.size, 0, flags)


# The cycle collector would drop the tensors before the model has stopped copying.
@cython.no_gc
cdef class Model:
    """Keeps alive the tensors that it copies from and to."""

    cdef tw_model *handle
    cdef list sizes
    cdef list sources
    cdef object window
    cdef object __weakref__

    def __cinit__(self, Request request not None):
        cdef tw_error err
        cdef tw_status status
        tw_explain_bus_errors()
        self.sources = request.sources
        with nogil:
            status = tw_model_open(
                request.first(), request.count, &request.options, &self.handle, &err)
        check(status, &err)
        self.sizes = [request.bytes_at(index) for index in range(request.count)]
        if request.device is not None:
            request.device.give_notice()
        self.give_notices()

    def __dealloc__(self):
        with nogil:
            tw_model_close(self.handle)

    cdef int give_notices(self) except -1:
        cdef tw_error notice
        cdef c_bool any
        while True:
            with nogil:
                any = tw_model_notice(self.handle, &notice)
            if not any:
                return 0
            warn(&notice)

    def acquire(self, Group group not None, uintptr_t stream=0, bint if_roomy=False):
        """None if `if_roomy` is set and the group should be split."""
        cdef tw_error err, notice
        cdef tw_status status
        cdef c_bool noticed
        cdef size_t at
        cdef Lease lease = Lease.__new__(Lease)
        cdef void **addresses = <void **>PyMem_Malloc(group.count * sizeof(void *))
        if not addresses:
            raise MemoryError
        lease.model = self
        try:
            with nogil:
                status = tw_model_acquire_group(
                    self.handle, <const size_t *>group.indices.data, group.count,
                    TW_GROUP_IF_ROOMY if if_roomy else 0, <void *>stream, addresses, &lease.handle,
                    &err)
                noticed = status == TW_OK and tw_model_notice(self.handle, &notice)
            check(status, &err)
            if lease.handle:
                lease.addresses = tuple([<uintptr_t>addresses[at] for at in range(group.count)])
        finally:
            PyMem_Free(addresses)
        if noticed:
            warn(&notice)
            self.give_notices()
        return lease if lease.handle else None

    def expert(self, size_t index, size_t number):
        return tw_model_expert(self.handle, index, number)

    def expect(self, Group group not None):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_model_expect(
                self.handle, <const size_t *>group.indices.data, group.count, &err)
        check(status, &err)

    def take(self, size_t index):
        """Memory that does not keep the model open."""
        cdef tw_error err
        cdef tw_status status
        cdef Lease lease = Lease.__new__(Lease)
        with nogil:
            status = tw_model_take(self.handle, index, &lease.handle, &err)
        check(status, &err)
        self.give_notices()
        return Memory(<uintptr_t>tw_lease_data(lease.handle), self.sizes[index], lease)

    def forget(self, size_t index):
        with nogil:
            tw_model_forget(self.handle, index)

    def read_rows(self, size_t index, uintptr_t rows, size_t count, uintptr_t to):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_model_read_rows(
                self.handle, index, <const int64_t *>rows, count, <void *>to, &err)
        check(status, &err)

    def set_window(self, tensor, uintptr_t stream):
        cdef tw_error err
        cdef tw_status status
        cdef uintptr_t at = tensor.data_ptr()
        cdef uint64_t size = tensor.nbytes
        with nogil:
            status = tw_model_set_window(self.handle, <void *>at, size, <void *>stream, &err)
        check(status, &err)
        self.window = tensor

    def upload(self, indices, addresses, uintptr_t stream):
        cdef tw_error err
        cdef tw_status status
        cdef size_t at
        cdef Group group = Group(indices)
        cdef Array to = Array(group.count, sizeof(void *))
        if len(addresses) != group.count:
            raise _errors.ArgumentError("each weight needs one address")
        for at in range(group.count):
            (<void **>to.data)[at] = <void *><uintptr_t>addresses[at]
        with nogil:
            status = tw_model_upload(
                self.handle, <const size_t *>group.indices.data, <void **>to.data, group.count,
                <void *>stream, &err)
        check(status, &err)
        self.give_notices()

    def turn(self, bytearray states not None, why, component, uint64_t free, uint64_t wanted=0):
        """Changes `states` to what they should be."""
        cdef tw_error err
        cdef tw_status status
        cdef tw_turn turn
        if len(states) != len(self.sizes):
            raise _errors.ArgumentError("each weight needs one state")
        cdef Array copy = Array(len(states), 1)  # another thread may resize `states`
        cdef uint8_t *first = <uint8_t *>copy.data
        memcpy(first, <char *>states, len(states))
        memset(&turn, 0, sizeof(turn))
        turn.size = sizeof(turn)
        turn.why = <tw_turn_cause><int>TURN_CAUSES.index(why)
        turn.component = -1 if component is None else component
        turn.free, turn.wanted = free, wanted
        with nogil:
            status = tw_model_turn(self.handle, &turn, first, &err)
        check(status, &err)
        states[:] = (<char *>first)[:len(self.sizes)]
        return {"lacks": turn.lacks, "low": turn.low, "window": turn.window}

    def home(self, size_t index):
        cdef tw_home home
        with nogil:
            home = tw_model_home(self.handle, index)
        return HOMES[<int>home]

    def plan(self):
        return plan_fields(tw_model_plan(self.handle))

    def stats(self):
        cdef tw_stats stats
        stats.size = sizeof(stats)
        with nogil:
            tw_model_stats(self.handle, &stats)
        cdef dict fields = stats
        del fields["size"]
        return fields
