cdef extern from "tensorweir.h" nogil:
    ctypedef struct tw_recipe
    ctypedef struct tw_recipe_info:
        tw_dtype dtype
        int rank
        uint64_t shape[8]
        uint64_t bytes
        uint64_t stored_bytes
        uint64_t offset
    tw_status tw_recipe_cast(tw_recipe *source, tw_dtype dtype, tw_recipe **out, tw_error *err)
    tw_status tw_recipe_view(
        tw_recipe *source, int rank, const uint64_t *shape, const uint64_t *strides,
        uint64_t offset, tw_recipe **out, tw_error *err)
    tw_status tw_recipe_join(
        tw_recipe **parts, size_t count, int dimension, tw_recipe **out, tw_error *err)
    tw_status tw_recipe_slice(
        const tw_recipe *source, uint64_t number, tw_recipe **out, tw_error *err)
    void tw_recipe_free(tw_recipe *recipe)
    const tw_recipe_info *tw_recipe_describe(const tw_recipe *recipe)
    tw_status tw_recipe_read(
        const tw_recipe *recipe, uint64_t first, uint64_t count, void *to, tw_error *err)
    tw_status tw_recipe_pack(
        const tw_recipe *source, tw_recipe **out, char **description, tw_error *err)
    ctypedef struct tw_exported:
        const void *data
        size_t size
        const int *fds
        size_t fd_count
    tw_status tw_recipe_export(tw_recipe **recipes, size_t count, tw_exported **out, tw_error *err)
    tw_status tw_recipe_import(
        const tw_exported *exported, tw_recipe **out, size_t count, tw_error *err)


cdef Array handles_of(recipes):
    cdef Array handles = Array(len(recipes), sizeof(tw_recipe *))
    for index, recipe in enumerate(recipes):
        (<tw_recipe **>handles.data)[index] = (<Recipe?>recipe).handle
    return handles


def export_recipes(recipes):
    cdef tw_error err
    cdef tw_exported *out
    cdef Array handles = handles_of(recipes)
    check(tw_recipe_export(<tw_recipe **>handles.data, len(recipes), &out, &err), &err)
    try:
        return (<const char *>out.data)[:out.size], [out.fds[i] for i in range(out.fd_count)]
    finally:
        free(out)


def import_recipes(bytes data not None, fds, size_t count):
    cdef tw_error err
    cdef Array handles = Array(count, sizeof(tw_recipe *)), c_fds = Array(len(fds), sizeof(int))
    for index, fd in enumerate(fds):
        (<int *>c_fds.data)[index] = fd
    cdef tw_exported exported = tw_exported(<char *>data, len(data), <int *>c_fds.data, len(fds))
    recipes = [Recipe() for _ in range(count)]
    check(tw_recipe_import(&exported, <tw_recipe **>handles.data, count, &err), &err)
    for index, recipe in enumerate(recipes):
        (<Recipe>recipe).handle = (<tw_recipe **>handles.data)[index]
    return recipes


cdef class Recipe:
    cdef tw_recipe *handle

    def __dealloc__(self):
        tw_recipe_free(self.handle)

    @property
    def dtype(self):
        return text_of(tw_dtype_name(tw_recipe_describe(self.handle).dtype))

    @property
    def shape(self):
        cdef const tw_recipe_info *info = tw_recipe_describe(self.handle)
        return tuple([info.shape[d] for d in range(info.rank)])

    @property
    def bytes(self):
        return tw_recipe_describe(self.handle).bytes

    @property
    def stored_bytes(self):
        return tw_recipe_describe(self.handle).stored_bytes

    @property
    def offset(self):
        return tw_recipe_describe(self.handle).offset

    def cast(self, dtype):
        cdef tw_error err
        cdef Recipe result = Recipe()
        check(tw_recipe_cast(
            self.handle, tw_dtype_parse(c_text(dtype)), &result.handle, &err), &err)
        return result

    def view(self, shape, strides, uint64_t offset):
        cdef tw_error err
        cdef Recipe result = Recipe()
        cdef Array c_shape = numbers(shape), c_strides = numbers(strides)
        check(tw_recipe_view(
            self.handle, len(shape), <uint64_t *>c_shape.data, <uint64_t *>c_strides.data, offset,
            &result.handle, &err), &err)
        return result

    @staticmethod
    def join(parts, int dimension):
        cdef tw_error err
        cdef Recipe result = Recipe()
        cdef Array handles = handles_of(parts)
        check(tw_recipe_join(
            <tw_recipe **>handles.data, len(parts), dimension, &result.handle, &err), &err)
        return result

    def slice(self, uint64_t number):
        cdef tw_error err
        cdef Recipe result = Recipe()
        check(tw_recipe_slice(self.handle, number, &result.handle, &err), &err)
        return result

    def pack(self):
        cdef tw_error err
        cdef Recipe result = Recipe()
        check(tw_recipe_pack(self.handle, &result.handle, NULL, &err), &err)
        return result

    def read(self, uint64_t first, uint64_t count, uintptr_t to):
        cdef tw_error err
        cdef tw_status status
        with nogil:
            status = tw_recipe_read(self.handle, first, count, <void *>to, &err)
        check(status, &err)
