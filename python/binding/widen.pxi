cdef extern from "tensorweir.h" nogil:
    ctypedef struct tw_kernels
    ctypedef struct tw_widener
    tw_status tw_kernels_open(
        int ordinal, const char *folders, const char *cache, tw_kernels **out, tw_error *err)
    void tw_kernels_close(tw_kernels *kernels)
    tw_status tw_widener_open(
        tw_kernels *kernels, const tw_recipe *recipe, tw_widener **out, tw_error *err)
    void tw_widener_close(tw_widener *widener)
    tw_status tw_widen(
        const tw_widener *widener, const void *packed, void *to, void *stream, tw_error *err)


cdef class Kernels:
    cdef tw_kernels *handle

    def __cinit__(self, int ordinal, folders, cache):
        cdef tw_error err
        cdef bytes c_folders = c_text(folders), c_cache = c_text(cache)
        check(tw_kernels_open(
            ordinal, or_null(c_folders), or_null(c_cache), &self.handle, &err), &err)

    def __dealloc__(self):
        with nogil:
            tw_kernels_close(self.handle)


cdef class Widener:
    cdef tw_widener *handle

    def __cinit__(self, Kernels kernels not None, Recipe recipe not None):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_widener_open(kernels.handle, recipe.handle, &self.handle, &err)
        check(status, &err)

    def __dealloc__(self):
        with nogil:
            tw_widener_close(self.handle)

    def run(self, uintptr_t packed, uintptr_t to, uintptr_t stream):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_widen(self.handle, <const void *>packed, <void *>to, <void *>stream, &err)
        check(status, &err)
