"""Shapes that a file format changed, and that only the model can put right."""

import math

import torch

_PADDINGS = (16, 32)  # ComfyUI's, of NVFP4 and MXFP8
_GGML_RANK = 4


def _as_before_ggml(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """ggml's tools add and drop dimensions of size 1, and fold the first ones of more than four."""
    stored = list(tensor.shape)
    folded = [math.prod(shape[: 1 - _GGML_RANK]), *shape[1 - _GGML_RANK :]]
    forms = [shape, folded] if len(shape) > _GGML_RANK else [shape]
    fits = any([n for n in form if n != 1] == [n for n in stored if n != 1] for form in forms)
    return tensor.reshape(shape) if fits and tensor.shape != shape else tensor


def _without_padding(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    padded = ([-(-size // unit) * unit for size in shape] for unit in _PADDINGS)
    if tensor.shape == shape or len(shape) != 2 or list(tensor.shape) not in padded:
        return tensor
    rows, columns = shape
    if tensor[rows:].any() or tensor[:, columns:].any():
        return tensor
    return tensor[:rows, :columns]


def restored(tensors: dict[str, torch.Tensor], model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`tensors`, each in the model's shape if it differs only in those ways."""
    shapes = {name: getattr(each, "shape", None) for name, each in model.state_dict().items()}
    return {name: restore(each, shapes.get(name)) for name, each in tensors.items()}


def restore(tensor: torch.Tensor, shape: torch.Size | None) -> torch.Tensor:
    return tensor if shape is None else _without_padding(_as_before_ggml(tensor, shape), shape)
