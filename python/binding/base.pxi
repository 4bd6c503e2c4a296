cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

cdef extern from "tensorweir.h" nogil:
    ctypedef enum tw_status:
        TW_OK
        TW_ERR_ARGUMENT
        TW_ERR_CHECKPOINT
        TW_ERR_BUDGET
        TW_ERR_UNSUPPORTED
        TW_ERR_INTERRUPTED
    ctypedef struct tw_error:
        char message[2048]
    ctypedef struct tw_size_text:
        char text[24]
    ctypedef struct tw_limits:
        size_t size
        uint64_t limit
        uint64_t available
        char source[1024]
    ctypedef enum tw_dtype:
        TW_DTYPE_NONE
    const char *tw_version()
    char *tw_text_escape(const char *text, char *out, size_t capacity)
    tw_status tw_size_parse(const char *text, uint64_t *bytes, tw_error *err)
    tw_size_text tw_size_format(uint64_t bytes)
    tw_status tw_limits_read(const char *root, tw_limits *limits, tw_error *err)
    const char *tw_dtype_name(tw_dtype dtype)
    tw_dtype tw_dtype_parse(const char *name)


cdef str text_of(const char *text):
    return text.decode("utf-8", "surrogateescape")


cdef bytes c_text(value):
    """A name or a path. An empty one stands for None."""
    cdef bytes encoded = os.fspath(value or "").encode("utf-8", "surrogateescape")
    if b"\0" in encoded:
        raise _errors.ArgumentError(f"{value!r} contains a NUL character")
    return encoded


cdef const char *or_null(bytes text) noexcept:
    return <const char *>text if text else NULL


cdef int check(tw_status status, tw_error *err) except -1:
    if status == TW_OK:
        return 0
    if status == TW_ERR_INTERRUPTED:
        return -1  # a signal handler has raised already
    kinds = {
        TW_ERR_ARGUMENT: _errors.ArgumentError,
        TW_ERR_CHECKPOINT: _errors.CheckpointError,
        TW_ERR_BUDGET: _errors.BudgetError,
        TW_ERR_UNSUPPORTED: _errors.UnsupportedError,
    }
    raise kinds.get(status, _errors.Error)(text_of(err.message))


cdef int warn(tw_error *notice) except -1:
    from tensorweir._messages import warn_once  # which imports this module

    warn_once(text_of(notice.message))
    return 0


cdef class Array:
    """Zeroed C memory that lives as long as this object."""

    cdef void *data

    def __cinit__(self, size_t count, size_t item):
        self.data = PyMem_Malloc(count * item)
        if not self.data:
            raise MemoryError
        memset(self.data, 0, count * item)

    def __dealloc__(self):
        PyMem_Free(self.data)


cdef Array numbers(values):
    cdef Array array = Array(len(values), sizeof(uint64_t))
    for index, value in enumerate(values):
        (<uint64_t *>array.data)[index] = value
    return array


def version():
    return text_of(tw_version())


def escape(text):
    cdef tw_error line
    encoded = text.replace("\0", "\\x00").encode("utf-8", "surrogateescape")
    return text_of(tw_text_escape(encoded, line.message, sizeof(line.message)))


def parse_size(text):
    cdef tw_error err
    cdef uint64_t size
    check(tw_size_parse(c_text(text), &size, &err), &err)
    return size


def format_size(uint64_t size):
    cdef tw_size_text formatted = tw_size_format(size)
    return text_of(formatted.text)


def parse_dtype(name):
    cdef const char *known = tw_dtype_name(tw_dtype_parse(c_text(name)))
    return text_of(known) if known else None


def limits():
    cdef tw_error err
    cdef tw_limits found
    found.size = sizeof(found)
    check(tw_limits_read(NULL, &found, &err), &err)
    return found.limit, found.available, text_of(found.source)
