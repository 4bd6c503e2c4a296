"""Private names under names of ours: `private.version(tensor)` is `tensor._version`."""

from collections.abc import Callable
from typing import Any

from tensorweir._upstream.lookup import MissingError, find

NAMES = {
    # Tensors
    "base": "torch:Tensor._base.__get__",
    "can_share_data": "torch:ops.aten._has_compatible_shallow_copy_type.default",
    "cast": "torch:ops.aten._to_copy.default",
    "has_dispatch": "torch:Tensor._python_dispatch.__get__",
    "has_storage": "torch._C:_has_storage",
    "is_alias_of": "torch._C:_is_alias_of",
    "make_subclass": "torch:Tensor._make_subclass",
    "make_wrapper": "torch:Tensor._make_wrapper_subclass",
    "parse_to": "torch._C:_nn._parse_to",
    "reduce_storage": "torch.multiprocessing.reductions:reduce_storage",
    "refuse_address": "torch._C:_set_throw_on_mutable_data_ptr",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
    "storage_id": "torch:UntypedStorage._cdata.__get__",
    "storage_users": "torch._C:_storage_Use_Count",
    "swap_impl": "torch._C:_swap_tensor_impl",
    "tensor_users": "torch:Tensor._use_count",
    "version": "torch:Tensor._version.__get__",
    "weight_norm": "torch:_weight_norm",
    # The dispatcher, autograd and the compiler
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "FrameAction": "torch._C:_dynamo.eval_frame._FrameAction",
    "FrameStrategy": "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "GraphBreak": "torch._dynamo.exc:Unsupported",
    "backward_task": "torch._C:_current_graph_task_id",
    "call_with_hooks": "torch.nn:Module._call_impl",
    "disable_compiler": "torch:_disable_dynamo",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "below_autograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "function_mode": "torch.overrides:_get_current_function_mode",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "is_autocasting": "torch._C:_is_any_autocast_enabled",
    "is_fx_tracing": "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "is_tracing": "torch._C:_is_tracing",
    "is_transforming": "torch._C:_are_functorch_transforms_active",
    "no_autocast": "torch._C:_DisableAutocast",
    "no_dispatch": "torch._C:_DisableTorchDispatch",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "set_frame_strategy": "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    # Loaders
    "IncompatibleKeys": "torch.nn.modules.module:_IncompatibleKeys",
    "check_for_save": "safetensors.torch:_evaluate_tensors_for_save",
    "restore_location": "torch.serialization:_get_restore_location",
    "single_file_class": (
        "diffusers.loaders.single_file_model:_get_single_file_loadable_mapping_class"
    ),
}

# Of instances. Each becomes a function that takes one.
ATTRIBUTES = {
    "after_loading_hooks": "torch.nn:Module._load_state_dict_post_hooks",
    "buffers": "torch.nn:Module._buffers",
    "children": "torch.nn:Module._modules",
    "forward_hooks": "torch.nn:Module._forward_hooks",
    "forward_pre_hooks": "torch.nn:Module._forward_pre_hooks",
    "load_own_state": "torch.nn:Module._load_from_state_dict",
    "own_call": "torch.nn:Module._compiled_call_impl",
    "parameters": "torch.nn:Module._parameters",
    "unsaved_buffers": "torch.nn:Module._non_persistent_buffers_set",
    "kernel": "torch._ops:OpOverload._op",
    "kernel_for_key": "torch._ops:OpOverload._op_dk",
    "schema": "torch._ops:OpOverload._schema",
    "kept_in_fp32": "diffusers:ModelMixin._keep_in_fp32_modules",
    "model_mapping": "transformers:AutoModel._model_mapping",
}


def _getter(target: str) -> Callable[[Any], Any]:
    name = target.rpartition(".")[2]

    def get(instance: Any) -> Any:
        try:
            return getattr(instance, name)
        except AttributeError as error:
            raise MissingError(target) from error

    return get


def __getattr__(name: str) -> Any:
    if name not in NAMES and name not in ATTRIBUTES:
        raise AttributeError(name)
    found = globals()[name] = find(NAMES[name]) if name in NAMES else _getter(ATTRIBUTES[name])
    return found
