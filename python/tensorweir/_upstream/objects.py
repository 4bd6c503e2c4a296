"""What we do to PyTorch's and the frameworks' objects that takes several private names."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorweir._upstream import private
from tensorweir._upstream.lookup import MissingError, find

# Marks a tensor subclass as a parameter, in its `__dict__`.
PARAMETER_MARK = "_is_param"


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's part on this rank, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def set_tables(module: torch.nn.Module, make: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replaces the dicts in which a module keeps its parameters and its buffers."""
    tables = private.parameters(module), private.buffers(module)
    vars(module).update(zip(("_parameters", "_buffers"), map(make, tables), strict=True))


def set_own_call(module: torch.nn.Module, call: Any) -> None:
    """Has `call` run in the place of the module's hooks and `forward`, as `Module.compile` does.

    A hook would turn PyTorch's attention off its fused kernels, and miss Ctrl-C.
    """
    private.own_call(module)
    ignored = {*getattr(module, "__jit_ignored_attributes__", ()), "_compiled_call_impl"}
    vars(module).update(_compiled_call_impl=call, __jit_ignored_attributes__=sorted(ignored))


def is_compiled_module(value: Any) -> bool:
    """Does not import the compiler."""
    module = "torch._dynamo.eval_frame"
    return module in sys.modules and isinstance(value, find(f"{module}:OptimizedModule"))


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return module.get_submodule("_orig_mod")


def keep_from_compiler(function: Any) -> None:
    """For a function that runs, with its callees, while compiled code falls back to Python."""
    skip = private.FrameAction.SKIP
    private.set_frame_strategy(function.__code__, private.FrameStrategy(skip, skip))


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Makes `tensor`, the same object, what `other` is, if it can. Its gradient and hooks stay.

    Unlike `torch.utils.swap_tensors`, this minds neither views nor Python's weak references. Views
    and graphs keep what `tensor` was.
    """
    state = {}
    if tensor.is_leaf and other.is_leaf and tensor.requires_grad:
        names = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")
        state = {name: getattr(tensor, name) for name in names}
    swap, kinds = private.swap_impl, (type(other), type(tensor))
    try:
        try:
            swap(tensor, other)
        except RuntimeError:  # C++ has a weak reference, as autocast's cache does
            kinds = kinds[::-1]
    finally:  # even after Ctrl-C, a class must go with its contents
        if kinds[0] is not type(tensor):
            tensor.__class__, other.__class__ = kinds
            tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    for name, value in state.items():
        if value is not None:
            setattr(tensor, name, value)


def set_storage(wrapper: torch.Tensor, plain: torch.Tensor) -> None:
    """Gives a wrapper subclass the memory of `plain`, unseen by its dispatch and by autograd."""
    geometry = plain.storage_offset(), plain.shape, plain.stride()
    storage = plain.untyped_storage()
    with private.no_dispatch(), private.below_autograd():
        wrapper.set_(storage, *geometry)


def values_in_script(script: Any) -> Iterator[Any]:
    """The attributes and the constant tensors of a TorchScript module or function of `torch._C`."""
    graphs: list[Any]
    if isinstance(script, torch.ScriptFunction):
        graphs = [script.graph]
    else:
        parts = find("torch._C:_jit_debug_module_iterators")(script)
        yield from (value for _, value in parts["named_attributes_r"])
        names, method = (find(f"torch:ScriptModule.{n}") for n in ("_method_names", "_get_method"))
        graphs = [method(each, name).graph for each in parts["modules"] for name in names(each)]
    for graph in graphs:
        constants = (node.output() for node in graph.findAllNodes("prim::Constant"))
        yield from (each.toIValue() for each in constants if "Tensor" in str(each.type()))


def modules_kept_in_fp32(module: torch.nn.Module, dtype: torch.dtype) -> set[str]:
    kept = set(getattr(module, "_keep_in_fp32_modules", None) or ())
    if hasattr(module, "_keep_in_fp32_modules_strict"):  # transformers has two lists
        kept = kept if dtype == torch.float16 else set()
        kept |= set(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    return kept


def is_being_imported(module: Any) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def is_initialised(module: torch.nn.Module) -> bool:
    return vars(module).keys() >= {"_parameters", "_buffers", "_modules"}


def tables_in(state: Any) -> list[Any]:
    """The dicts of parameters and of buffers, if these are a module's attributes."""
    names = "_parameters", "_buffers"
    is_module = isinstance(state, dict) and state.keys() >= {*names, "_modules"}
    return [state[name] for name in names] if is_module else []


def has_module_versions(state: Any) -> bool:
    """True for a dict that a module's `state_dict` made."""
    return isinstance(getattr(state, "_metadata", None), dict)


def module_versions(state: Any) -> dict[str, dict[str, Any]]:
    return state._metadata if has_module_versions(state) else {}


def copy_module_versions(source: dict[str, Any], state: Any) -> None:
    """A state dict carries them as an attribute, for `load_state_dict` to convert old weights."""
    versions = getattr(source, "_metadata", None)
    if isinstance(versions, dict):
        state._metadata = versions


def collect_gguf_experts(processor: Any, collect: Callable[..., None]) -> None:
    """Has transformers' GGUF processor hand over experts, which it would stack in RAM."""
    name = "_set_moe_expert_tensor"
    if "Moe" in type(processor).__name__ and not hasattr(processor, name):
        raise MissingError(f"{type(processor).__module__}:{type(processor).__name__}.{name}")
    setattr(processor, name, collect)


def mark_offloading(manager: Any, device: torch.device) -> None:
    """Has diffusers' components manager offload the components that it is given later."""
    manager._auto_offload_enabled, manager._auto_offload_device = True, device
