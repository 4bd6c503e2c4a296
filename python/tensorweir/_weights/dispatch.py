"""What each PyTorch operator does with a streamed tensor."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from tensorweir import _core
from tensorweir._errors import Error
from tensorweir._upstream import objects, patches, private
from tensorweir._weights import deferred, derive, edit, ordinary, ranks, recording, slices
from tensorweir._weights.running import thread
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES, STEP_BYTES, Weight, allocate

aten = torch.ops.aten
Handler = Callable[[Any, Any, dict[str, Any]], Any]
Loans = list[tuple[StreamedTensor, torch.Tensor]]

# The same view on another device, with nothing read. The runtime sets it.
move: Any = None

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
# These update their running statistics without declaring it, unless a switch is off.
_NORMS = {
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_batch_norm_impl_index", "instance_norm", "batch_norm_update_stats"),
    *("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
}
_NORM_SWITCHES = ("training", "use_input_stats")
# For any tensor subclass these take another way, which rounds differently or forgets `out`.
_WARY_OF_SUBCLASSES = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "linalg_matrix_rank")


def _unwrap(value: Any, loans: Loans, borrow: Callable[[StreamedTensor], torch.Tensor]) -> Any:
    if isinstance(value, StreamedTensor):
        loans.append((value, borrow(value)))
        return loans[-1][1]
    if isinstance(value, list):
        return [_unwrap(item, loans, borrow) for item in value]
    return value


def _settle(result: Any, loans: Loans) -> Any:
    """Keeps borrowed memory from escaping in a result, as it does from dropout in eval mode."""
    if type(result) in (list, tuple):
        return type(result)(_settle(item, loans) for item in result)
    if type(result) is not torch.Tensor or result.layout != torch.strided:
        return result
    for tensor, plain in loans:
        if result is plain:
            return tensor
    for tensor, plain in loans:
        if private.is_alias_of(result, plain):
            offset = result.storage_offset() - plain.storage_offset() + tensor.storage_offset()
            return StreamedTensor(
                tensor._weight, result.shape, result.stride(), offset, result.dtype, tensor.device
            )
    return derive.computed_from(result, loans[0][0]._weight) if loans else result


def _compute(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    borrow: Callable[[StreamedTensor], torch.Tensor] = StreamedTensor.borrow,
) -> Any:
    loans: Loans = []
    try:
        args = [_unwrap(value, loans, borrow) for value in args]
        kwargs = {key: _unwrap(value, loans, borrow) for key, value in kwargs.items()}
        return _settle(private.kernel(func)(*args, **kwargs), loans)
    finally:
        # A frame that a traceback keeps must hold no part of the window; a kernel has none.
        loans.clear()
        del args, kwargs


def _borrow_with_grad(tensor: StreamedTensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.borrow().detach().requires_grad_(tensor.requires_grad)


def _compute_composite(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These arrive in inference mode. Some pick kernels by `requires_grad`, as matmul does."""
    with enable_reentrant_dispatch():
        return _compute(func, args, kwargs, _borrow_with_grad)


def _compute_for_backward(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a kernel that makes what its backward pass needs only if an operand requires it."""
    return _compute(func, args, kwargs, _borrow_with_grad)


def _composite(func: Any, *args: Any, **kwargs: Any) -> Any:
    key = private.DispatchKey.CompositeImplicitAutograd
    return private.kernel_for_key(func)(key, *args, **kwargs)


def _decompose(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with enable_reentrant_dispatch():
        return _composite(func, *args, **kwargs)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Weight]:
    arguments = private.schema(func).arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    names = [each.name for each in arguments if each.is_write]
    if _name(func) in _NORMS and all(given.get(switch, True) for switch in _NORM_SWITCHES):
        names += ["running_mean", "running_var"]
    found: Loans = []
    _unwrap([given.get(name) for name in names], found, lambda tensor: tensor)
    return list(dict.fromkeys(tensor._weight for tensor, _ in found))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _fits(view: torch.Tensor, weight: Weight) -> bool:
    span = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return not view.numel() or (view.storage_offset() + span + 1) * view.itemsize <= weight.bytes


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator may also resize what it writes, as it does an `out` of another shape."""
    written = _written(func, args, kwargs)
    copies: dict[Weight, torch.Tensor] = {}
    lent: Loans = []

    def borrow(tensor: StreamedTensor) -> torch.Tensor:
        weight = tensor._weight
        plain = tensor.view_of(copies[weight]) if weight in copies else tensor.borrow()
        if weight in written:
            lent.append((tensor, plain))
        return plain

    try:
        with contextlib.ExitStack() as edits:
            for weight in written:
                edits.enter_context(weight.editing())
            result = _compute(func, args, kwargs, borrow)
    except RuntimeError as error:
        if not (written and "not resizable" in str(error)):
            raise
        copies.update((weight, weight.read().clone()) for weight in written)
        lent.clear()
        result = _compute(func, args, kwargs, borrow)
    grown = {each._weight: plain for each, plain in lent if not _fits(plain, each._weight)}
    for weight, plain in (copies | grown).items():
        weight.restart(plain.untyped_storage())
    for tensor, plain in lent:
        if _layout(plain) != _layout(tensor):
            tensor.data = tensor.viewed_like(plain)
    return result


def _write_composite(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Its parts need the keys that a dispatch turns off, such as the one that conjugates."""
    with enable_reentrant_dispatch():
        return _write(func, args, kwargs)


def _normalise(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (_write if _written(func, args, kwargs) else _compute)(func, args, kwargs)


def _assign(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if edit.assign(*args[:2]) else _write(func, args, kwargs)


def _fill(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Initialisers zero a loaded table's padding row again, which must not spill the table."""
    tensor = args[0]
    if isinstance(tensor, StreamedTensor) and tensor.nbytes <= SMALL_BYTES < tensor._weight.bytes:
        blank = allocate(tensor.numel(), tensor.dtype).view(tensor.shape)
        if edit.assign(tensor, _compute(func, (blank, *args[1:]), kwargs)):
            return tensor
    return _write(func, args, kwargs)


def _communicate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A collective writes to its first argument without declaring it, perhaps after it returns."""
    if func.overloadpacket is torch.ops.c10d.broadcast_:
        return ranks.broadcast(func, args, kwargs)
    if func.overloadpacket is not torch.ops.c10d.send:
        args = [_unwrap(args[0], [], StreamedTensor.hold), *args[1:]]
    return _compute(func, args, kwargs)


def _reshape_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if not isinstance(tensor, StreamedTensor):
        return _compute(func, args, kwargs, StreamedTensor.hold)
    if func.overloadpacket is aten.set_:
        raise Error(
            f"{func} cannot change the storage of the streamed weight "
            f"{_core.escape(tensor._weight.name)} in place. Assign a tensor to its .data instead"
        )
    view = func(*_unwrap(list(args), [], StreamedTensor.geometry), **kwargs)
    if not _fits(view, tensor._weight):
        return _write(func, args, kwargs)
    tensor.data = tensor.viewed_like(view)
    return tensor


def _set(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Parametrisations, which peft uses on experts, set a weight to itself or to their result."""
    tensor, source = args
    if not isinstance(tensor, StreamedTensor) or tensor.dtype != source.dtype:
        return _reshape_in_place(func, args, kwargs)
    if source is not tensor:
        tensor.data = source
    return tensor


def _alias(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0].viewed_like(args[0])


def _transpose(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Each linear layer does this, so it skips the meta tensor."""
    (tensor,) = args
    if tensor.dim() != 2:
        return _view(func, args, kwargs)
    geometry = tensor.shape[::-1], tensor.stride()[::-1], tensor.storage_offset()
    return StreamedTensor(tensor._weight, *geometry, tensor.dtype, tensor.device)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if not isinstance(tensor, StreamedTensor):
        return _compute(func, args, kwargs)
    result = func(tensor.geometry(), *args[1:], **kwargs)
    if not isinstance(result, torch.Tensor):
        return [tensor.viewed_like(view) for view in result]
    if result.is_conj() or result.is_neg():
        return func(tensor.hold(), *args[1:], **kwargs)
    return tensor.viewed_like(result)


def _shape_only(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not isinstance(args[0], StreamedTensor) or "out" in kwargs:
        return _write(func, args, kwargs)
    device = kwargs.get("device") or args[0].device
    return func(args[0].geometry(), *args[1:], **{**kwargs, "device": device})


def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    device = kwargs.get("device") or tensor.device
    if device.type == "meta":
        return func(tensor.geometry(), **kwargs)
    if derive.is_wanted(tensor._weight) or thread.converting is not None:
        if device != tensor.device:
            tensor = move(tensor, device)
            kwargs = {key: value for key, value in kwargs.items() if key != "device"}
            like = func(tensor.geometry(), **kwargs)
            same = like.dtype == tensor.dtype and like.stride() == tensor.stride()
            return tensor if same else _copy(func, (tensor,), kwargs)
        if device == tensor.device and not kwargs.get("pin_memory"):
            form = {key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs}
            result = recording.converted(tensor, torch.empty_like(tensor.geometry(), **form))
            if result is not None:
                return result
            if tensor._weight.engine and derive.is_wanted(tensor._weight):
                return derive.kept(_compute(func, args, kwargs), tensor._weight)
    else:
        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting() > 0:
            # Autocast would keep a cast copy of every weight. Its exit restores the setting.
            torch.set_autocast_cache_enabled(False)
    return _compute(func, args, kwargs)


def _join(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parts, dimension = args[0], args[1] if len(args) > 1 else 0
    if all(isinstance(part, StreamedTensor) and derive.is_wanted(part._weight) for part in parts):
        if func is aten.stack.default:
            parts = [part.unsqueeze(dimension) for part in parts]
        result = derive.joined(parts, dimension)
        if result is not None:
            return result
        if parts[0]._weight.engine:
            return derive.kept(_compute(func, args, kwargs), parts[0]._weight)
    return _compute(func, args, kwargs)


def _equal(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Frameworks compare whole embeddings to find ties."""
    if not all(isinstance(each, StreamedTensor) and each.is_whole() for each in args):
        return _compute(func, args, kwargs)
    a, b = (tensor._weight for tensor in args)
    step = STEP_BYTES // 8
    return args[0].shape == args[1].shape and all(
        torch.equal(*(each.read_range(first, min(step, a.count - first)).cpu() for each in (a, b)))
        for first in range(0, a.count, step)
    )


def _look_up(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    table, indices = args[:2]
    if (
        not isinstance(table, StreamedTensor)
        or not (table.dim() == 2 and table.is_whole() and table.numel())
        or not (table._weight.engine and table._weight.held is None)
        or indices.dtype not in (torch.int32, torch.int64)
    ):
        return _compute(func, args, kwargs)
    if isinstance(indices, StreamedTensor):
        indices = indices.borrow()
    rows, positions = indices.unique(return_inverse=True)
    rows = rows.to("cpu", torch.int64)
    if rows.numel() and (rows[0] < 0 or rows[-1] >= table.shape[0]):
        raise IndexError("index out of range in self")
    values = table._weight.read_rows(rows, table.shape[1])
    return func(values.view(-1, table.shape[1]).to(table.device), positions)


def _index(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = slices.gather(args[0], args[1][0], wraps=True) if len(args[1]) == 1 else None
    return _compute(func, args, kwargs) if result is None else result


def _index_select(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    table, dimension, indices = args
    is_by_row = dimension == 0 and indices.dim() == 1
    result = slices.gather(table, indices, wraps=False) if is_by_row else None
    return _compute(func, args, kwargs) if result is None else result.contiguous()


def _multiply_groups(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = slices.multiply_groups(func, *args) if len(args) == 3 and not kwargs else None
    return _compute(func, args, kwargs) if result is None else result


def _blank(tensor: StreamedTensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _multiply(compute: Handler, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some loops multiply by every expert, and give the unused ones no rows."""
    if any(type(each) is torch.Tensor and not each.numel() for each in args):
        result = _compute(func, args, kwargs, _blank)
        if not result.numel():
            return result
    return compute(func, args, kwargs)


_HANDLERS: dict[str, Handler] = {
    "aten.detach.default": _alias,
    "aten.alias.default": _alias,
    "aten.t.default": _transpose,
    "aten.copy_.default": _assign,
    "aten.set_.source_Tensor": _set,
    "aten.zero_.default": _fill,
    "aten.fill_.Scalar": _fill,
    "aten.fill_.Tensor": _fill,
    "aten.clone.default": _copy,
    "aten._to_copy.default": _copy,
    "aten.cat.default": _join,
    "aten.stack.default": _join,
    "aten.equal.default": _equal,
    "aten.embedding.default": _look_up,
    "aten.index.Tensor": _index,
    "aten.index_select.default": _index_select,
    "aten.mm.default": functools.partial(_multiply, _compute),
    "aten.addmm.default": functools.partial(_multiply, _compute),
    "aten.linear.default": functools.partial(_multiply, _compute_composite),
    "aten.matmul.default": functools.partial(_multiply, _compute_composite),
    "aten._grouped_mm.default": _multiply_groups,
    "transformers.grouped_mm_fallback.default": _multiply_groups,
    "aten._sparse_mm_reduce_impl.default": _compute_for_backward,
    "aten.type_as.default": _decompose,
    "aten._has_compatible_shallow_copy_type.default": _decompose,
}


def _name(func: Any) -> str:
    return str(func.overloadpacket).removeprefix("aten.")


@functools.cache
def _handler(func: Any) -> Handler:
    if str(func) in _HANDLERS:
        return _HANDLERS[str(func)]
    name = _name(func)
    if name in _NORMS:
        return _normalise
    if name in _SHAPE_ONLY:
        return _shape_only
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
    has_kernel = functools.partial(private.has_kernel, func.name())
    is_composite = has_kernel(private.DispatchKey.CompositeImplicitAutograd)
    if private.schema(func).is_mutable:
        return _write_composite if is_composite else _write
    if func.namespace == "c10d":
        return _communicate
    is_view = func.is_view or name in _UNDECLARED_VIEWS
    if is_composite:
        if not is_view:
            return _compute_composite
        # Autograd itself marks the results of some, such as chunk, as views.
        if not has_kernel(private.DispatchKey.ADInplaceOrView):
            return _decompose
    return _view if is_view else _compute


def _recall(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A running block may have lent these weights. Each form must see the other's edits."""
    to_write = private.schema(func).is_mutable or (
        _handler(func) is _normalise and bool(_written(func, args, kwargs))
    )
    for value in (*args, *kwargs.values()):
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, StreamedTensor):
                thread.call.recall(each._weight, to_write=to_write)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if thread.call:
        _recall(func, args, kwargs)
    if args and isinstance(args[0], StreamedTensor) and args[0]._weight.engine is None:
        result = deferred.handle(func, args, kwargs, move)
        if result is not NotImplemented:
            return result
    return _handler(func)(func, args, kwargs)


def _can_share_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    if isinstance(source, StreamedTensor) and not isinstance(tensor, StreamedTensor):
        if not (ordinary.is_own(source) and _composite(private.can_share_data, tensor, source)):
            return False
        objects.set_storage(source, ordinary.share(source))  # which is what `tensor` will get
    return _composite(private.can_share_data, tensor, source)


def _on_plain(func: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Comes before autograd, which would take the operator apart."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
    in_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if in_graph or private.is_tracing() or StreamedTensor not in map(type, tensors):
        return func.redispatch(keys.remove(private.DispatchKey.PythonTLSSnapshot), *args, **kwargs)
    if thread.call:
        _recall(func, args, kwargs)
    return (_write if private.schema(func).is_mutable else _compute)(func, args, kwargs)


def _split(keys: Any, tensor: torch.Tensor, indices: torch.Tensor, *args: Any) -> Any:
    """PyTorch reads the indices by their address."""
    plain = edit.read(indices) if isinstance(indices, StreamedTensor) else indices
    below = keys.remove(private.DispatchKey.PythonTLSSnapshot)
    return aten.tensor_split.tensor_indices_or_sections.redispatch(below, tensor, plain, *args)


@functools.cache
def install() -> torch.library.Library:
    """Kernels for what never reaches `__torch_dispatch__`. Only tensor subclasses meet them."""
    library = torch.library.Library("aten", "IMPL")
    # `plain.data = streamed` must not leave a tensor with no memory behind it.
    library.impl(private.can_share_data, _can_share_data, "PythonTLSSnapshot")
    for packet in (getattr(aten, name) for name in _WARY_OF_SUBCLASSES):
        for func in (getattr(packet, overload) for overload in packet.overloads()):
            kernel = functools.partial(_on_plain, func)
            library.impl(func, kernel, "PythonTLSSnapshot", with_keyset=True)
    split = aten.tensor_split.tensor_indices_or_sections
    library.impl(split, _split, "PythonTLSSnapshot", with_keyset=True)
    patches.install("to_dlpack", _exporting)
    return library


def _exporting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def export(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        plain = tensor.hold() if isinstance(tensor, StreamedTensor) else tensor
        return original(plain, *args, **kwargs)

    return export


StreamedTensor.dispatch = staticmethod(_dispatch)
