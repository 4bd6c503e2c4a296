cdef extern from "tensorweir.h" nogil:
    ctypedef struct tw_device
    ctypedef struct tw_device_info:
        size_t size
        c_bool shares_host
        uint64_t ring
        uint64_t pinned
        uint64_t bytes_copied
    tw_status tw_device_open(int ordinal, uint64_t host_budget, tw_device **out, tw_error *err)
    void tw_device_close(tw_device *device)
    void tw_device_describe(tw_device *device, tw_device_info *info)
    c_bool tw_device_notice(tw_device *device, tw_error *notice)
    tw_status tw_device_copy(
        tw_device *device, void *to, const void *source, uint64_t bytes, void *stream,
        tw_error *err)


cdef class Device:
    """A GPU's pinned ring and copy stream."""

    cdef tw_device *handle
    cdef object __weakref__

    def __cinit__(self, int ordinal, uint64_t host_budget):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_device_open(ordinal, host_budget, &self.handle, &err)
        check(status, &err)
        self.give_notice()

    def __dealloc__(self):
        with nogil:
            tw_device_close(self.handle)

    cdef give_notice(self):
        cdef tw_error notice
        if tw_device_notice(self.handle, &notice):
            warn(&notice)

    def describe(self):
        cdef tw_device_info info
        info.size = sizeof(info)
        tw_device_describe(self.handle, &info)
        cdef dict fields = info
        del fields["size"]
        return fields

    def copy(self, uintptr_t to, uintptr_t source, uint64_t size, uintptr_t stream):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_device_copy(
                self.handle, <void *>to, <const void *>source, size, <void *>stream, &err)
        check(status, &err)
