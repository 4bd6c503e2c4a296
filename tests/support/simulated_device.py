"""A PyTorch device whose memory is the host's, and whose rules are CUDA's.

It is the PrivateUse1 backend, defined in Python. An operator runs its CPU kernel on aliases of its
arguments, and the results become the device's with no copy. PyTorch cannot unregister a backend,
and prefers this one to CUDA: a process that has installed it cannot go on to use a real GPU.
"""

import collections
import contextlib
import functools
import itertools
import mmap
import tempfile
import threading
import types
import warnings
import weakref

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

NAME = "simgpu"
DEVICE = torch.device("privateuseone", 0)  # it takes NAME in `install`
_CPU = torch.device("cpu")
_CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
_NEVER_COMPILE = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)
_storage_at = torch._C._construct_storage_from_data_pointer
_generators = weakref.WeakValueDictionary()  # the device's: a kernel gets them as the CPU's
aten = torch.ops.aten


class Card:
    """The state of one GPU. Operators use `Card.current`."""

    current: "Card"

    def __init__(self, memory, folder=None):
        """With `folder`, large allocations other than operators' results are files there."""
        self.memory = memory
        self.fraction = 1.0  # of `memory`, as torch.cuda.set_per_process_memory_fraction sets it
        self.is_available = False
        self.peak = 0
        self.waits = collections.Counter()  # of the host for the device, by operator
        self.other_engines = 0  # convolutions that found no room for their workspace
        self._folder = folder
        self._lock = threading.RLock()
        self._allocated = 0
        self._sizes = {}
        self._freed = []  # filled by a callback with no Python frame, which Ctrl-C cannot stop

    @property
    def allocated(self):
        with self._lock:
            while self._freed:
                size = self._sizes.pop(self._freed.pop())
                self._allocated -= size
            return self._allocated

    def free_memory(self):
        return max(int(self.memory * self.fraction) - self.allocated, 0)

    def wait(self, reason):
        self.waits[reason] += 1

    def allocate(self, size):
        """Bytes of the device. They can stand for activations, or for another program."""
        return torch.empty(size, dtype=torch.uint8, device=DEVICE)

    def require(self, size):
        if size > self.free_memory():
            raise torch.OutOfMemoryError(f"the simulated GPU has no room for {size} bytes")

    def adopt(self, host):
        """A storage of the device over the bytes of `host`, which it keeps alive."""
        size = host.nbytes()
        storage = _storage_at(host.data_ptr(), DEVICE, size)
        storage.backing = host
        with self._lock:
            self.require(size)
            self._sizes[weakref.ref(storage, self._freed.append)] = size
            self._allocated += size
            self.peak = max(self.peak, self._allocated)
        return storage

    def new_storage(self, size):
        self.require(size)
        if self._folder and size >= 1 << 16:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                file.truncate(size)
                host = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        else:
            host = torch.full((size,), 0xFF, dtype=torch.uint8, device=_CPU)  # NaNs
        return self.adopt(host.untyped_storage())


def _is_ours(tensor):
    return tensor.device == DEVICE


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *layout)


def _with_signs_of(like, tensor):
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def _on_device(storage, like):
    made = torch._C._acc.create_empty_tensor((0,), like.dtype)
    return _with_signs_of(like, _point(made, storage, like))


def _on_host(tensor):
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    if not address and tensor.numel():
        raise RuntimeError("illegal memory access: a kernel got a tensor with no memory behind it")
    host = _storage_at(address, _CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_signs_of(tensor, alias)


def _mixed(name):
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{DEVICE} and cpu! (in {name})"
    )


# CUDA's kernels for these wait for the device, to learn a value or the size of their result.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique"),
    *("_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}
# These touch no values, so their CPU kernels serve any device.
_VIEWING = {
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "set_"),
}


class _Operator:
    """Runs one overload on the host."""

    def __init__(self, name, overload):
        self.name = name
        self.run = getattr(getattr(aten, name), overload or "default")
        arguments = self.run._schema.arguments
        self.names = [each.name for each in arguments]
        self.written = {each.name for each in arguments if each.is_write}
        # Python gets a number for the tensor that PyTorch made of one, and few operators take that.
        self.tensors = {each.name for each in arguments if str(each.type) == "Tensor"}
        if torch._C._should_allow_numbers_as_tensors(name):
            self.tensors = set()

    def __call__(self, *args, **kwargs):
        given = dict(zip(self.names, args, strict=False), **kwargs)
        pairs = []
        lowered = [self.lower(name, value, given, pairs) for name, value in given.items()]
        if self.name in _WAITING or (self.name == "repeat_interleave" and not kwargs):
            Card.current.wait(self.name)
        kwargs = dict(zip(kwargs, lowered[len(args) :], strict=True))
        if "device" in self.names:
            kwargs["device"] = _CPU
        result = self.run(*lowered[: len(args)], **kwargs)
        for alias, tensor in pairs if self.written else ():
            if alias.shape != tensor.shape:  # an `out` that the kernel has resized
                _point(tensor, self.storage_of(alias, pairs), alias)
        return self.lift(result, pairs)

    def lower(self, name, value, given, pairs):
        if isinstance(value, Tensor):
            is_index = name == "indices" and self.name in _INDEXING
            if not _is_ours(value):
                if not is_index and (value.dim() or name in self.written):
                    raise _mixed(self.run)
                return value
            if is_index and value.dtype == torch.bool:
                Card.current.wait("nonzero")
            if name in self.written and not value.untyped_storage().nbytes():
                alias = torch.empty(value.shape, dtype=value.dtype, device=_CPU)  # it can grow
            else:
                alias = _on_host(value)
            pairs.append((alias, value))
            return alias
        if isinstance(value, list | tuple):
            return [self.lower(name, each, given, pairs) for each in value]
        if isinstance(value, torch.Generator) and value._cdata not in _generators:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        if name in self.tensors and value is not None:
            other = next(each for each in given.values() if isinstance(each, Tensor))
            return torch.tensor(value, dtype=torch.result_type(other, value), device=_CPU)
        return value

    def storage_of(self, result, pairs):
        storage = result.untyped_storage()
        for alias, tensor in () if storage.resizable() else pairs:
            if alias.untyped_storage() is storage:
                return tensor.untyped_storage()
        return Card.current.adopt(storage)

    def lift(self, result, pairs):
        if isinstance(result, Tensor):
            for alias, tensor in pairs:
                if alias is result:
                    return tensor
            return _on_device(self.storage_of(result, pairs), result)
        if isinstance(result, list | tuple):
            return type(result)(self.lift(each, pairs) for each in result)
        return result


_operator = functools.cache(_Operator)


def _compute(name, overload, /, *args, **kwargs):
    return _operator(name, overload)(*args, **kwargs)


def _view(operator, /, *args, **kwargs):
    return operator.redispatch(_CPU_KEY, *args, **kwargs)


def _allocated_like(layout):
    return _on_device(Card.current.new_storage(layout.untyped_storage().nbytes()), layout)


def _empty(size, dtype=None, memory_format=None, **_):
    layout = torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format)
    return _allocated_like(layout)


def _empty_strided(size, stride, dtype=None, **_):
    return _allocated_like(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    layout = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    needed = (offset + layout.numel()) * tensor.itemsize
    if needed > storage.nbytes():
        storage, old = Card.current.new_storage(needed), storage
        storage[: old.nbytes()].copy_(old)
    return _view(
        aten.set_.source_Storage_storage_offset, tensor, storage, offset, size, layout.stride()
    )


def _clear(tensor):
    return _view(aten.set_.source_Storage, tensor, Card.current.new_storage(0))


def _copy(to, source, non_blocking=False):
    ends = [
        _on_host(each) if isinstance(each, Tensor) and _is_ours(each) else each
        for each in (to, source)
    ]
    if not non_blocking and isinstance(source, Tensor) and to.device != source.device:
        Card.current.wait("copy to the device" if _is_ours(to) else "copy to the host")
    ends[0].copy_(ends[1])
    return to


def _convolution(x, weight, bias, *settings):
    """As with cuDNN, a workspace that does not fit is no error: another engine gives other bits."""
    result = _compute("convolution", "", x, weight, bias, *settings)
    card = Card.current
    workspace = x.nbytes + result.nbytes  # both, in another memory format
    if workspace <= card.free_memory():
        card.peak = max(card.peak, card.allocated + workspace)
    else:
        card.other_engines += 1
        wide = (each if each is None else _on_host(each).double() for each in (x, weight, bias))
        _on_host(result).copy_(aten.convolution(*wide, *settings))
    return result


def _histogram(x, *settings):
    """Unlike the CPU's, CUDA's takes integers."""
    return _compute("histc", "", x if x.is_floating_point() else x.double(), *settings).to(x.dtype)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **more):
    """Takes the fused kernel where the CPU would, to give the CPU's bits."""
    parts = query, key, value
    if (
        dropout_p
        or any(each.dim() != 4 or each.stride(-1) != 1 or not each.numel() for each in parts)
        or any(each.shape[::3] != query.shape[::3] for each in parts)
        or (attn_mask is not None and (attn_mask.requires_grad or attn_mask.dim() not in (2, 4)))
        or not torch._C._get_flash_sdp_enabled()
    ):
        general = aten.scaled_dot_product_attention.default
        composite = torch.DispatchKey.CompositeImplicitAutograd
        return general._op_dk(composite, *parts, attn_mask, dropout_p, is_causal, **more)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), float("-inf"))
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(*parts, 0.0, is_causal, attn_mask=attn_mask, scale=more.get("scale"))[0]


def _can_swap_data(usual, *pair):
    """`.data =` asks this, and PyTorch's answer knows only the backends that it was built with."""
    if any(map(_is_ours, pair)):
        return all(each.layout == torch.strided and not each.is_meta for each in pair)
    return usual.call_boxed(_CPU_KEY, *pair)


def _autocast(operator, /, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        args = [
            each.to(dtype) if isinstance(each, Tensor) and each.is_floating_point() else each
            for each in args
        ]
        return operator(*args, **kwargs)


def _run_kernel(kernel, /, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return kernel(*args, **kwargs)


def _register_kernels(library):
    def register(name, *kernel, keys=("PrivateUse1",)):
        for key in keys:
            library.m.impl(name, key, functools.partial(_run_kernel, *kernel), False)

    eval_frame.set_code_exec_strategy(_run_kernel.__code__, _NEVER_COMPILE)
    own = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "set_": _clear,
        "copy_": _copy,
        "convolution": _convolution,
        "histc": _histogram,
        "record_stream": lambda tensor, stream: None,
    }
    for name, kernel in own.items():
        register(name, kernel)
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {each.removeprefix("aten::") for each in on_cpu if each.startswith("aten::")}
    for each in (names | {"convolution_backward"}) - own.keys():
        name, _, overload = each.partition(".")
        if name in _VIEWING:
            register(each, _view, getattr(getattr(aten, name), overload or "default"))
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{each}", "CompositeImplicitAutograd"
        ):
            register(each, _compute, name, overload)

    both = "PrivateUse1", "AutogradPrivateUse1"
    register("scaled_dot_product_attention", _attention, keys=both)
    usual = torch.library.get_kernel(aten._has_compatible_shallow_copy_type.default, "CPU")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        keys = ["CompositeImplicitAutograd"]
        register("_has_compatible_shallow_copy_type", _can_swap_data, usual, keys=keys)
    for name in ("linear", "matmul", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"):
        register(name, _autocast, getattr(aten, name).default, keys=["AutocastPrivateUse1"])


class _Generator(torch._C.Generator):
    device = DEVICE

    def __init__(self):
        _generators[self._cdata] = self


class _AnyGenerator(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(metaclass=_AnyGenerator):
    """Stands for torch.Generator, which a Python backend cannot extend."""

    def __new__(cls, device="cpu"):
        return _Generator() if torch.device(device).type == NAME else torch._C.Generator(device)


def _device_module():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: Card.current.is_available,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        synchronize=lambda device=None: Card.current.wait("synchronize"),
        empty_cache=lambda: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random numbers come from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        device=lambda device: contextlib.nullcontext(),
    )
    return module


def _allocate_storages():
    """A Python backend has no allocator, which deepcopy and torch.load would call."""
    usual = torch.UntypedStorage.__new__

    def new(cls, *args, **kwargs):
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == NAME:
            return Card.current.new_storage(*args or [0])
        return usual(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = new


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self):
        return False

    def is_built(self):
        return True

    def has_primary_context(self, index):
        return True


class _Guard(torch._C._acc.DeviceGuard):
    # Called where an exception aborts the process: with no Python frame, Ctrl-C cannot raise one.
    type_ = itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1).__next__


@functools.cache
def install():
    """Autograd gets no thread for the device, so `backward` needs multithreading off."""
    # The first backward pass starts a thread for each device then known, and those forbid a fork.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), requires_grad=True, device=_CPU).backward()
    accelerator = torch._C._accelerator_getAccelerator()
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        NAME, _device_module(), _Hooks(), _Guard()
    )
    # So that no library chooses the device by itself, in this test or a later one.
    torch._C._accelerator_getAccelerator = lambda: accelerator
    _allocate_storages()
    libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _register_kernels(libraries[0])
    libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return libraries  # the cache keeps them, and so their kernels


def is_installed():
    return install.cache_info().currsize > 0
