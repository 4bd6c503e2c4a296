# The two steps of lending that run for each weight of each call. In Python they would cost as much
# as the rest of a small layer. _runtime/README.md has the context.

from cpython.dict cimport PyDict_DelItem, PyDict_GetItemWithError, PyDict_SetItem
from cpython.object cimport (
    PyObject, PyObject_CallFunctionObjArgs, PyObject_TypeCheck, PyTypeObject, Py_TYPE)
from cpython.ref cimport Py_REFCNT

import copy

cdef object wrapper_type, thread_state, is_grad_enabled


def set_up_lending(wrapper, thread, grad_mode):
    """`thread.call` is the `Views` of the block that the calling thread runs, or None."""
    global wrapper_type, thread_state, is_grad_enabled
    wrapper_type, thread_state, is_grad_enabled = wrapper, thread, grad_mode


cdef class Views:
    """What a running block has been lent. A subclass has `lend(wrapper)` and `wrapper_of(view)`."""

    cdef public dict views  # by the id of their wrappers
    cdef public set used  # the ids of the wrappers that it has asked for
    cdef public bint has_graph


@cython.auto_pickle(False)
cdef class TableSlots:
    """The part of `Table` that must be quick. The stable ABI lets no C type extend dict."""

    def __getitem__(self, key):
        cdef PyObject *found = PyDict_GetItemWithError(self, key)
        if not found:
            raise KeyError(key)
        tensor = <object>found
        cdef bint is_foreign = <object>Py_TYPE(tensor) is not wrapper_type
        if is_foreign and not PyObject_TypeCheck(tensor, <PyTypeObject *>wrapper_type):
            return tensor
        cdef Views call = thread_state.call
        if call is None:
            return tensor
        # A library's autograd function may keep its own class of weight where no hook sees it.
        if is_foreign if call.has_graph else is_grad_enabled() is True:
            return tensor
        cdef object identity = <uintptr_t>found
        call.used.add(identity)
        view = call.views.get(identity)
        return call.lend(tensor) if view is None else view

    def __setitem__(self, key, tensor):
        call = thread_state.call
        PyDict_SetItem(self, key, tensor if call is None else call.wrapper_of(tensor))

    def __delitem__(self, key):
        PyDict_DelItem(self, key)


class Table(TableSlots, dict):
    """A module's parameters or buffers. It always holds the wrappers.

    Only `module.weight`, and only in a thread that runs a block, gives a view. So other threads,
    `parameters()` and `state_dict()` see the real objects, and Ctrl-C leaves nothing to put back.
    """

    __slots__ = ()
    __new__ = dict.__new__

    def __reduce__(self):
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo):
        return Table([(key, copy.deepcopy(tensor, memo)) for key, tensor in self.items()])


@cython.final
cdef class Readings:
    """Tells whether some objects' reference counts, and the numbers that functions give for others,
    are as they were. Each probe is a function and its argument."""

    cdef list counted, probes
    cdef Array counts

    def __cinit__(self, list counted not None, list probes not None):
        self.counted, self.probes = counted, probes
        self.counts = Array(len(counted) + len(probes), sizeof(Py_ssize_t))
        for at in range(len(counted) + len(probes)):
            (<Py_ssize_t *>self.counts.data)[at] = self.count(at)

    cdef Py_ssize_t count(self, Py_ssize_t at) except? -1:
        if at < len(self.counted):
            return Py_REFCNT(self.counted[at])
        cdef tuple probe = self.probes[at - len(self.counted)]
        return PyObject_CallFunctionObjArgs(probe[0], <PyObject *>probe[1], NULL)  # makes no tuple

    def hold(self):
        cdef Py_ssize_t at
        for at in range(len(self.counted) + len(self.probes)):
            if self.count(at) != (<Py_ssize_t *>self.counts.data)[at]:
                return False
        return True
