"""Writes models as checkpoints, a tensor at a time: with random weights, or as sparse files."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from scenarios.models import REDUCTION, Component

_SHARD_BYTES = 10**10
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int8: "I8", torch.uint8: "U8"}


@dataclass(frozen=True)
class _Stored:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Callable[[str, tuple[int, ...]], torch.Tensor]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _uniform(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).uniform_(-1, 1, generator=generator)


def _weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Keeps activations finite through many layers, in fp16 too."""
    if name.endswith("gamma") or (len(shape) == 1 and name.endswith("weight")):
        return 1 + _uniform(name, shape) / 10
    return _uniform(name, shape).div_(math.sqrt(math.prod(shape[1:]) if shape[1:] else 100))


def _tensors(model: Any, dtype: torch.dtype, int8: bool) -> Iterator[_Stored]:
    tied = getattr(model, "all_tied_weights_keys", ())
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, tensor in model.state_dict().items():
        shape = tuple(tensor.shape)
        if int8 and name.startswith("transformer_blocks.") and len(shape) == 2:
            step = 1 / (127 * math.sqrt(shape[1]))
            yield _Stored(name, shape, torch.int8, lambda *each: _uniform(*each).mul_(127))
            yield _Stored(
                f"{name}_scale",
                (shape[0], 1),
                torch.float32,
                lambda *each, step=step: (1 + _uniform(*each) / 10) * step,
            )
        elif len(shape) == 3 and getattr(model.config, "quantization_config", None):  # MXFP4
            groups = shape[0], shape[2], shape[1] // 32
            yield _Stored(f"{name}_blocks", (*groups, 16), torch.uint8, _uniform)
            yield _Stored(f"{name}_scales", groups, torch.uint8, _uniform)
        elif name not in tied:
            yield _Stored(
                name, shape, torch.float32 if wide & {*name.split(".")} else dtype, _weight
            )


def _write_shard(path: Path, tensors: list[_Stored], sparse: bool) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    tensors = sorted(tensors, key=lambda each: -each.dtype.itemsize)
    for each in tensors:
        span = [end, end := end + each.bytes]
        header[each.name] = {
            "dtype": _DTYPES[each.dtype],
            "shape": each.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if sparse:
            file.truncate(file.tell() + end)
            return
        for each in tensors:
            values = each.values(each.name, each.shape).to(each.dtype)
            file.write(values.flatten().view(torch.uint8).numpy().data)


def write(component: Component, folder: Path, *, sparse: bool = False, int8: bool = False) -> int:
    """Returns the bytes of the weights. `int8` gives the blocks' matrices a scale for each row."""
    model = component.empty()
    folder.mkdir(parents=True)
    if isinstance(model, diffusers.ModelMixin):
        stem = "diffusion_pytorch_model"
        model.save_config(folder)
    else:
        stem = "model"
        model.config.save_pretrained(folder)
    shards: dict[int, list[_Stored]] = {}
    total = 0
    for tensor in _tensors(model, component.stored_as, int8):
        shards.setdefault(total // (_SHARD_BYTES // (1 if sparse else REDUCTION)), []).append(
            tensor
        )
        total += tensor.bytes
    files = {}
    for number, tensors in enumerate(shards.values(), 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / name, tensors, sparse)
        files |= dict.fromkeys((tensor.name for tensor in tensors), name)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    return total


def write_adapter(transformer: Component, path: Path, prefix: str = "transformer.") -> None:
    """A LoRA of rank 8 for each attention's queries and values."""
    tensors = {}
    for name, layer in transformer.empty().named_modules():
        if name.endswith((".to_q", ".to_v")):
            for half, shape in {"A": (8, layer.in_features), "B": (layer.out_features, 8)}.items():
                key = f"{prefix}{name}.lora_{half}.weight"
                tensors[key] = _weight(key, shape)
    save_file(tensors, path)


def write_helios(components: dict[str, Component], folder: Path) -> None:
    """A pipeline's folder, with the adapter and the extra weights that the stand-in loads."""
    index: dict[str, Any] = {"_class_name": "HeliosPyramidPipeline", "is_distilled": True}
    for name, component in components.items():
        write(component, folder / name)
        library = "diffusers" if hasattr(diffusers, component.class_name) else "transformers"
        index[name] = [library, component.class_name]
    words = ["<pad>", "</s>", "<unk>", "a", "paper", "boat"]
    vocabulary = Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    vocabulary.pre_tokenizer = Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>")
    tokenizer.save_pretrained(folder / "tokenizer")
    # The default of 1/3 gives the pipeline a singular matrix, whose Cholesky fails on some CPUs.
    diffusers.HeliosDMDScheduler(gamma=0.3).save_pretrained(folder / "scheduler")
    index["tokenizer"] = ["transformers", "PreTrainedTokenizerFast"]
    index["scheduler"] = ["diffusers", "HeliosDMDScheduler"]
    (folder / "model_index.json").write_text(json.dumps(index))

    write_adapter(components["transformer"], folder / "adapter.safetensors")
    empty = components["transformer"].empty().state_dict()
    patches = [
        name for name in empty if name.startswith(("patch_short", "patch_mid", "patch_long"))
    ]
    extra = {name: _weight(f"extra.{name}", tuple(empty[name].shape)) for name in patches}
    torch.save(extra, folder / "extra.pth")
