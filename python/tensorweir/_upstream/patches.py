"""What we replace, by the role that it plays. The replacements come from the layers above."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from tensorweir._messages import warn_once
from tensorweir._upstream.lookup import MissingError, owner_and_name, package_of, version_of

Wrap = Callable[[Any], Any]  # from the original to its replacement

# For good, from the first plan on.
LASTING = {
    "compile": ["torch:compile"],
    "convert_module": ["torch.nn:Module._apply"],
    "make_subclass": ["torch:Tensor._make_subclass"],
    "replicate_module": ["torch.nn:Module._replicate_for_data_parallel"],
    "compile_for_generate": ["transformers:GenerationMixin._valid_auto_compile_criteria"],
    "triton_launch": ["triton.runtime.jit:KernelInterface.__getitem__"],
    "write_export": ["torch.export:save"],
    "write_package": ["torch.package:PackageExporter.__init__"],
    "shard": [
        "torch.distributed.tensor.placement_types:Shard._shard_tensor",
        "torch.distributed.tensor.placement_types:_StridedShard._shard_tensor",
    ],
    "gather_shards": ["transformers:PreTrainedModel.gather_sharded_state_dict_for_save"],
    "flatten_for_save": ["safetensors.torch:_flatten_as_ptr"],
    "list_for_save": [
        "diffusers.quantizers.torchao.torchao_quantizer:flatten_tensor_state_dict",
        "transformers.quantizers.quantizer_torchao:flatten_tensor_state_dict",
    ],
    "write_file": ["safetensors.torch:serialize_file"],
    "write_bytes": ["safetensors.torch:serialize"],
    "open_archive": ["torch.serialization:_open_zipfile_writer"],
    "write_archive": ["torch.serialization:_save"],
    "open_pickles": ["torch.serialization:_open_file_like"],
    "script_to_file": [
        "torch._C:ScriptFunction.save",
        "torch._C:ScriptModule.save",
        "torch._C:ScriptModule._save_for_mobile",
        "torch._C:_save_jit_module",
    ],
    "script_to_bytes": [
        "torch._C:ScriptFunction.save_to_buffer",
        "torch._C:ScriptModule.save_to_buffer",
        "torch._C:ScriptModule._save_to_buffer_for_mobile",
        "torch._C:_save_jit_module_to_bytes",
    ],
    "share_memory": ["torch:Tensor.share_memory_"],
    "to_numpy": ["torch:Tensor.numpy"],
    "to_dlpack": ["torch:to_dlpack", "torch.utils.dlpack:to_dlpack"],
    "save_folder": [
        "accelerate.accelerator:Accelerator.save_model",
        "diffusers.models.modeling_utils:ModelMixin.save_pretrained",
        "diffusers.modular_pipelines.modular_pipeline:ModularPipeline.save_pretrained",
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained",
        "huggingface_hub:save_torch_state_dict",
        "huggingface_hub.serialization._torch:save_torch_state_dict",
        "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    ],
}

# While a framework loads.
LOADING = {
    "safe_open": ["safetensors:safe_open", "transformers.modeling_utils:safe_open"],
    "read_file": [
        "transformers.modeling_utils:load_state_dict",
        "diffusers.models.modeling_utils:load_state_dict",
        "diffusers.models.model_loading_utils:load_state_dict",
        "diffusers.loaders.single_file_utils:load_state_dict",
    ],
    "list_shards": [
        "transformers.modeling_utils:get_checkpoint_shard_files",
        "diffusers.models.modeling_utils:_get_checkpoint_shard_files",
    ],
    "reads_files_whole": ["transformers.modeling_utils:_is_on_hf_mount"],
    "loads_in_threads": ["diffusers.models.modeling_utils:HF_ENABLE_PARALLEL_LOADING"],
    "choose_quantiser": ["transformers.modeling_utils:get_hf_quantizer"],
    "start_quantiser": [
        "diffusers.quantizers.base:DiffusersQuantizer.preprocess_model",
        "transformers.quantizers.base:HfQuantizer.preprocess_model",
    ],
    "end_quantiser": [
        "diffusers.quantizers.base:DiffusersQuantizer.postprocess_model",
        "transformers.quantizers.base:HfQuantizer.postprocess_model",
    ],
    "build_empty": ["accelerate:init_empty_weights"],
    "read_config": ["diffusers.configuration_utils:ConfigMixin._dict_from_json_file"],
    "fill_model": ["diffusers.loaders.single_file_model:load_model_dict_into_meta"],
    "read_gguf": ["transformers.modeling_gguf_pytorch_utils:load_gguf_checkpoint"],
    "read_gguf_header": ["transformers.integrations.gguf.reader:GgufHeader.from_file"],
    "read_gguf_tensors": ["transformers.quantizers.quantizer_gguf:load_gguf_state_dict"],
    "unpack_gguf": ["transformers.quantizers.quantizer_gguf:add_gguf_load_ops"],
}

# Under tensorweir.auto, each as the import of its module ends.
AUTO = {
    "load_model": [
        "diffusers.loaders.single_file:FromSingleFileMixin.from_single_file",
        "diffusers.loaders.single_file_model:FromOriginalModelMixin.from_single_file",
        "diffusers.models.modeling_utils:ModelMixin.from_pretrained",
        "transformers.modeling_utils:PreTrainedModel.from_pretrained",
    ],
    "load_pipeline": ["diffusers.pipelines.pipeline_utils:DiffusionPipeline.from_pretrained"],
    "torch_load": ["torch.serialization:load"],
    "unpickle": ["torch.serialization:_load"],
    "script_load": ["torch.jit._serialization:load"],
    "from_bytes": ["safetensors.torch:load"],
    "open_safetensors": ["safetensors:safe_open"],
    "register_parameter": ["torch.nn:Module.register_parameter"],
    "register_buffer": ["torch.nn:Module.register_buffer"],
    "parameter_data": ["torch.nn:Parameter.data"],
    "truncated_normal": ["torch.nn.init:_no_grad_trunc_normal_"],
    "to_empty": ["torch.nn:Module.to_empty"],
    "load_state_dict": ["torch.nn:Module.load_state_dict"],
    "fill_from_file": ["safetensors.torch:load_model"],
    "to_script": ["torch.jit._recursive:create_script_module", "torch.jit._trace:make_module"],
    "export": ["torch.export:export"],
    "load_and_dispatch": ["accelerate.big_modeling:load_checkpoint_and_dispatch"],
    "module_to": ["torch.nn:Module.to"],
    "module_cuda": ["torch.nn:Module.cuda"],
    "pipeline_to": [
        "diffusers.modular_pipelines.modular_pipeline:ModularPipeline.to",
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.to",
    ],
    "model_cpu_offload": [
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.enable_model_cpu_offload"
    ],
    "sequential_cpu_offload": [
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.enable_sequential_cpu_offload"
    ],
    "pipeline_group_offload": [
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.enable_group_offload"
    ],
    "auto_cpu_offload": [
        "diffusers.modular_pipelines.components_manager:ComponentsManager.enable_auto_cpu_offload"
    ],
    "group_offload": ["diffusers.hooks.group_offloading:apply_group_offloading"],
    "cpu_offload": ["accelerate.big_modeling:cpu_offload"],
    "dispatch_model": ["accelerate.big_modeling:dispatch_model"],
}

# Methods of modules that rewrite weights, in whichever of a package's classes has them.
EDITORS = {"peft": ("merge", "unmerge"), "diffusers": ("fuse_projections",)}

# The oldest versions that we support lack these. From the given version on, they must be there.
_SINCE = {
    "flatten_for_save": (0, 8),
    "gather_shards": (5, 27),
    "read_gguf_header": (5, 27),
    "read_gguf_tensors": (5, 27),
    "reads_files_whole": (5, 27),
    "unpack_gguf": (5, 27),
}


def _is_expected(role: str, target: str) -> bool:
    """False if the installed version is from before the target came."""
    numbers = re.findall(r"\d+", version_of(package_of(target)))
    return tuple(map(int, numbers[:2])) >= _SINCE.get(role, ())


def replace(target: str, wrap: Wrap) -> Callable[[], None]:
    """Returns what undoes it. A class method stays one, and its original takes the class."""
    owner, name = owner_and_name(target)
    found = inspect.getattr_static(owner, name, getattr(owner, name))  # a module may be lazy
    is_bound = isinstance(found, classmethod)
    replacement = wrap(found.__func__ if is_bound else getattr(owner, name))
    setattr(owner, name, classmethod(replacement) if is_bound else replacement)
    return functools.partial(setattr, owner, name, found)


_installed: set[str] = set()


def install(role: str, wrap: Wrap, *, otherwise: str | None = None, imports: bool = True) -> None:
    """Replaces a role's lasting targets, once, in the packages that have been imported; without
    `imports`, only in the modules that have.

    A target that has gone raises, unless results are right without it: `otherwise` then says what
    is lost, in a warning.
    """
    for target in LASTING[role]:
        needed = package_of(target) if imports else target.partition(":")[0]
        if target in _installed or not sys.modules.get(needed):
            continue
        try:
            replace(target, wrap)
        except MissingError as error:
            if _is_expected(role, target):
                if otherwise is None:
                    raise
                warn_once(f"{error}. Until then, {otherwise}")
        _installed.add(target)


@contextlib.contextmanager
def loading(wraps: Mapping[str, Wrap], packages: Collection[str]) -> Iterator[None]:
    """Replaces every loading target of those packages for the length of the block."""
    targets = [
        (role, target)
        for role, each in LOADING.items()
        for target in each
        if package_of(target) in packages
    ]
    present = []
    # All imports come first, or one module could copy another's replacement for good.
    for role, target in targets:
        try:
            owner_and_name(target)
            present.append((role, target))
        except MissingError:
            if _is_expected(role, target):
                raise
    with contextlib.ExitStack() as undo:
        for role, target in present:
            undo.callback(replace(target, wraps[role]))
        yield
