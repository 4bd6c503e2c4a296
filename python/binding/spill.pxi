cdef extern from "tensorweir.h" nogil:
    ctypedef struct tw_spill
    tw_status tw_spill_open(const char *folder, uint64_t bytes, tw_spill **out, tw_error *err)
    void tw_spill_close(tw_spill *spill)
    void *tw_spill_data(const tw_spill *spill)
    tw_status tw_spill_unshare(tw_spill *spill, tw_error *err)
    tw_status tw_spill_replace(tw_spill *spill, tw_spill *other, tw_error *err)
    tw_status tw_spill_flush(tw_spill *spill, uint64_t offset, uint64_t bytes, tw_error *err)


cdef class Spill:
    """A writable buffer of zeros that a nameless file backs."""

    cdef tw_spill *handle
    cdef readonly uint64_t bytes
    cdef object __weakref__

    def __cinit__(self, folder, uint64_t size):
        cdef tw_error err
        cdef tw_status status
        path = c_text(folder)
        cdef const char *c_path = path
        with nogil:
            status = tw_spill_open(c_path, size, &self.handle, &err)
        check(status, &err)
        self.bytes = size

    def __dealloc__(self):
        with nogil:
            tw_spill_close(self.handle)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, tw_spill_data(self.handle), self.bytes, 0, flags)

    def flush(self, uint64_t offset, uint64_t size):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_spill_flush(self.handle, offset, size, &err)
        check(status, &err)

    def unshare(self):
        cdef tw_error err
        check(tw_spill_unshare(self.handle, &err), &err)

    def replace(self, Spill other not None):
        cdef tw_error err
        check(tw_spill_replace(self.handle, other.handle, &err), &err)
