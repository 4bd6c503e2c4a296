"""llama.cpp's GGUF files in transformers, whose own renames and reshapes run on unread tensors.

Most public functions replace transformers', as `intercept` lists them. `packed_tensors` is for
diffusers.
"""

import json
import re
from typing import Any

import torch

from tensorweir import _core
from tensorweir._errors import UnsupportedError
from tensorweir._loading import shapes
from tensorweir._loading.checkpoint import open_checked
from tensorweir._messages import warn
from tensorweir._options import Options
from tensorweir._upstream import objects
from tensorweir._weights import subclasses
from tensorweir._weights.tensor import StreamedTensor
from tensorweir._weights.weight import SMALL_BYTES

_BLOCK = re.compile(r"(\w+\.)?blk\.\d+\.")
_NEVER_USED = "cross_attn_rel_b.weight"  # the first T5s have it
_GGML_TYPES = {"F32": 0, "F16": 1, "BF16": 30}
_SOME_BLOCK_TYPE = 8
# llama.cpp's converter reorders or shifts some weights, and the file does not say which. It treats
# these architectures, which transformers does not list, as it does one that transformers knows.
_STORED_LIKE = {
    "gemma2": ("gemma",),
    "llama": ("arcee", "granite", "smollm3"),
    "qwen2": ("eurobert", "exaone", "jais2", "minicpm3", "olmo2", "qwen2vl", "qwen3vl", "seed_oss"),
}


def processor_for(path: Any, own: str) -> Any:
    """The class of transformers that undoes the converter's changes to the `own` architecture."""
    from transformers import modeling_gguf_pytorch_utils as theirs

    name = next((like for like, others in _STORED_LIKE.items() if own in others), own)
    known = (*theirs.GGUF_SUPPORTED_ARCHITECTURES, *theirs.TENSOR_PROCESSORS)
    if re.sub("[-_]", "", name) not in (re.sub("[-_]", "", each) for each in known):
        raise UnsupportedError(
            _core.escape(
                f'{path}: transformers cannot undo how llama.cpp stores a "{own}" model, so its '
                "weights could be wrong. Upgrade transformers, or load the model's safetensors"
            )
        )
    return theirs.TENSOR_PROCESSORS.get(name, theirs.TensorProcessor)


def _say_if_dequantised(loader: Any, path: str) -> None:
    """For a program that is promised the kernels that it would have had."""
    recipes = open_checked(path).recipes().values() if loader.choice.prefers_libraries else ()
    if size := sum(each.stored_bytes for each in recipes if each.stored_bytes != each.bytes):
        warn(
            f"{path} is dequantised, {_core.format_size(size)} as stored, as transformers does "
            "where it has no GGUF kernel. Where it has one, its results may differ from these"
        )


def checkpoint(
    loader: Any,
    original: Any,
    path: str,
    return_tensors: bool = False,
    model_to_load: Any = None,
    **_: Any,
) -> Any:
    """For most architectures. transformers would dequantise every tensor in RAM."""
    architecture = json.loads(open_checked(path).metadata()).get("general.architecture", "")
    if not return_tensors:
        return original(path)
    _say_if_dequantised(loader, path)
    from gguf import MODEL_ARCH_NAMES
    from transformers import modeling_gguf_pytorch_utils as theirs

    config = model_to_load.config.get_text_config()
    processor = processor_for(path, architecture)(config=config.to_dict())
    layers = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", None) or 0)
    # The file's architecture names its tensors, whichever class takes them.
    naming = architecture if architecture in MODEL_ARCH_NAMES.values() else None
    names = theirs.get_gguf_hf_weights_map(model_to_load, processor, naming, layers)
    experts: dict[str, dict[str, torch.Tensor]] = {}
    objects.collect_gguf_experts(
        processor, lambda tensor, _, name, role: experts.setdefault(name, {}).update({role: tensor})
    )
    result: dict[str, Any] = {"tensors": {}}
    unused = {}
    for name, stored in loader.tensors(path).items():
        tensor = stored
        if name != "output.weight":  # GPT-2's processor would only copy it
            tensor, name, _ = processor.process(
                weights=stored, name=name, tensor_key_mapping=names, parsed_parameters=result
            )
        if name in names:
            result["tensors"][names[name]] = _as_tensor(tensor, stored)
        elif name and not name.endswith(_NEVER_USED):
            unused[name] = stored
    # transformers would drop these in silence. This way it reports them as unexpected.
    blocks = {_block_of(name) for name in names} - {None}
    result["tensors"] |= {name: each for name, each in unused.items() if _block_of(name) in blocks}
    for name, parts in experts.items():
        ordered = [parts[role] for role in ("gate", "up", "down") if role in parts]
        result["tensors"][name] = torch.cat(ordered, 1)
    return {"tensors": shapes.restored(result["tensors"], model_to_load)}


def packed_tensors(path: Any, options: Options) -> dict[str, torch.Tensor]:
    """What diffusers reads from a file for its own kernels, unread: blocks are rows of bytes."""
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter
    from gguf import GGUFReader

    open_checked(path)
    entries, packed = [], {}
    for each in GGUFReader(path).tensors:
        kind = each.tensor_type
        if kind in SUPPORTED_GGUF_QUANT_TYPES:
            packed[each.name] = kind
        elif kind.name not in ("F32", "F16"):
            cause = f"{path}: diffusers has no kernel for {each.name}, which is in {kind.name}"
            raise UnsupportedError(_core.escape(f"{cause}. tensorweir.load dequantises it"))
        dtype = "U8" if each.name in packed else kind.name
        entries.append((path, each.name, dtype, each.data.shape, each.data_offset))
    subclasses.install()
    tensors: dict[str, torch.Tensor] = {}
    for name, recipe in _core.Checkpoint.describe(path, entries).recipes(layout="none").items():
        tensors[name] = tensor = StreamedTensor.of(recipe, options, name)
        tensor._weight.align()
        if name in packed:
            tensors[name] = GGUFParameter(tensor, quant_type=packed[name])
    return tensors


def _block_of(name: str) -> str | None:
    match = _BLOCK.match(name)
    return match[0] if match else None


def left_over(unexpected: Any) -> list[str]:
    """Of a loading report's unexpected keys, the parts of a block that the model has no use for."""
    return sorted(filter(_block_of, unexpected))


def _as_tensor(values: Any, stored: Any) -> torch.Tensor:
    """Some processors go through NumPy. A large result moves to a spill file."""
    if isinstance(values, torch.Tensor):
        return values
    tensor = torch.tensor(values)
    if tensor.nbytes > SMALL_BYTES:
        stored._weight.successor(None).adopt(tensor)
    return tensor


def header(_loader: Any, _original: Any, cls: Any, path: str) -> Any:
    """transformers' own knows neither split files nor all types. Only names and dtypes are used."""
    from transformers.integrations.gguf.reader import TensorInfo

    opened = open_checked(path)
    tensors = []
    for name, recipe in opened.recipes().items():
        kind = _GGML_TYPES.get(recipe.dtype, _SOME_BLOCK_TYPE)
        kind = kind if recipe.stored_bytes == recipe.bytes else _SOME_BLOCK_TYPE
        tensors.append(TensorInfo(name, recipe.shape, kind, 0, recipe.stored_bytes))
    return cls(path, json.loads(opened.metadata())["general.architecture"], tuple(tensors), 0)


def state_dict(loader: Any, _original: Any, header: Any) -> Any:
    """For the architectures that transformers converts as it loads."""
    _say_if_dequantised(loader, header.path)
    return loader.tensors(header.path)


def without_unpacking(_loader: Any, original: Any, mapping: Any, _packed: Any, *args: Any) -> Any:
    return original(mapping, {}, *args)
