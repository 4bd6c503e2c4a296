"""One adapter, which the library whose format it has loads and merges."""

import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tensorweir._command.request import Request
from tensorweir._errors import CheckpointError
from tensorweir._loading.checkpoint import tensors_in
from tensorweir._messages import say
from tensorweir._upstream import merging
from tensorweir._weights.members import modules_of

_PEFT_CONFIG = "adapter_config.json"
# Tasks whose model has another head than the base's checkpoint.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.jinja")


def _layers(model: torch.nn.Module) -> Iterator[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return (module for module in model.modules() if isinstance(module, BaseTunerLayer))


def _factors(tensors: Iterable[tuple[str, torch.Tensor]]) -> int:
    """The elements of an adapter's own matrices."""
    return sum(
        tensor.numel()
        for name, tensor in tensors
        if tensor.dim() > 1
        and ("lora" in name or "lokr" in name)
        and not ("dora_scale" in name or "magnitude" in name)
    )


class Adapter:
    def __init__(self, path: Path, strength: float, request: Request) -> None:
        self.strength = strength
        self.new_tokenizer: list[Path] = []  # its files, once the adapter has added tokens
        self._request = request
        self._tensors = tensors_in(path, request.options())
        files = sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]
        if len(files) != 1:
            raise CheckpointError(f"{path}: it holds {len(files)} safetensors files. Name one")
        self.file = files[0].absolute()
        config = self.file.with_name(_PEFT_CONFIG)
        has_peft_names = any(name.startswith("base_model.") for name in self._tensors)
        is_peft = config.exists() and (has_peft_names or self.file.stem == "adapter_model")
        self._config = json.loads(config.read_bytes()) if is_peft else None

    def class_keywords(self) -> dict[str, Any]:
        """For `load`, where the adapter was trained on another class than the checkpoint's."""
        config = self._config or {}
        origin = config.get("auto_mapping") or {}
        name = _HEADS.get(config.get("task_type", ""))
        if not name and str(origin.get("parent_library")).startswith("transformers."):
            name = origin.get("base_model_class")
        if not name or not hasattr(import_module("transformers"), name):
            return {}
        keywords = {"cls": getattr(import_module("transformers"), name)}
        for key, tensor in self._tensors.items():
            if key.endswith((".score.weight", ".classifier.weight", ".classifier.out_proj.weight")):
                keywords["num_labels"] = tensor.shape[0]
        return keywords

    def merge_into(self, loaded: Any) -> dict[str, torch.nn.Module]:
        """Returns the models that it changed, by their names in a pipeline."""
        models = modules_of(loaded)
        if self._config is None:
            return self._merge_by_diffusers(loaded, models)
        name = next(name for name in ("", "transformer", "unet") if name in models)
        self._merge_by_peft(models[name])
        return {name: models[name]}

    def _scale(self, model: torch.nn.Module) -> None:
        """peft's own `scale_layer` passes over embeddings."""
        if self.strength == 1:
            return
        scalings = [layer.scaling for layer in _layers(model) if hasattr(layer, "scaling")]
        if not scalings:
            raise ValueError("its kind has no strength, so leave that out")
        for scaling in scalings:
            for name in scaling:
                scaling[name] = scaling[name] * self.strength

    def _add_tokens(self, model: Any) -> None:
        if not hasattr(model, "resize_token_embeddings"):
            return
        try:
            table = model.get_input_embeddings()
        except NotImplementedError:
            return
        if not isinstance(table, torch.nn.Embedding):
            return
        own = next(name for name, each in model.named_modules() if each is table).split(".")[-1]
        rows = max(
            (
                tensor.shape[0]
                for name, tensor in self._tensors.items()
                if own in name.split(".") and name.endswith(".weight") and "lora_" not in name
            ),
            default=table.num_embeddings,
        )
        if rows != table.num_embeddings:
            saved = [name for name, each in self._tensors.items() if each.shape[:1] == (rows,)]
            head = model.get_output_embeddings()
            if len(saved) == 1 and head is not None and head.weight is not table.weight:
                raise ValueError("it adds tokens, but does not hold the head's rows for them")
            model.resize_token_embeddings(rows, mean_resizing=False)
            folder = self.file.parent
            self.new_tokenizer = [file for name in _TOKENIZER_FILES for file in folder.glob(name)]

    def _merge_by_peft(self, model: Any) -> None:
        import peft

        folder = self._request.new_folder()
        (folder / "adapter_model.safetensors").symlink_to(self.file)
        (folder / _PEFT_CONFIG).symlink_to(self.file.with_name(_PEFT_CONFIG))
        if peft.PeftConfig.from_pretrained(folder).is_prompt_learning:
            raise ValueError("it learns a prompt, which is no change to the weights")
        self._add_tokens(model)
        adapted = peft.PeftModel.from_pretrained(
            model, folder, torch_device="cpu", strict_adapter_check="error"
        )
        self._scale(adapted)
        adapted.merge_and_unload()

    def _merge_by_diffusers(self, loaded: Any, models: dict[str, Any]) -> dict[str, Any]:
        from diffusers.utils import recurse_remove_peft_layers

        loader = loaded if hasattr(loaded, "load_lora_weights") else merging.lora_loader(loaded)
        file = self._request.new_folder() / "adapter.safetensors"
        file.symlink_to(self.file)
        where = {"weight_name": file.name, "local_files_only": True}
        unet = {"unet_config": loader.unet.config} if getattr(loader, "unet", None) else {}
        # Only Stable Diffusion XL's loader looks up the config that original names need.
        is_xl = hasattr(loader, "text_encoder_2")
        loader.load_lora_weights(str(file.parent), **where, **({} if is_xl else unet))
        changed = {name: model for name, model in models.items() if any(_layers(model))}
        converted = loader.lora_state_dict(str(file.parent), **where, **unet)
        self._check_use(converted[0] if isinstance(converted, tuple) else converted, changed)
        for model in changed.values():
            self._scale(model)
            for layer in _layers(model):
                layer.merge()
            recurse_remove_peft_layers(model)
            merging.forget_adapters(model)
            merging.split_fused_projections(model)
        return changed

    def _check_use(self, converted: dict[str, Any], changed: dict[str, Any]) -> None:
        """diffusers at most logs the tensors that it leaves out."""
        used = [each for model in changed.values() for each in model.named_parameters()]
        if not changed or _factors(used) < _factors(converted.items()):
            raise ValueError("some of its tensors match no weight, and would be unused")
        dropped = [name for name in self._tensors if "dora_scale" in name]
        if dropped and not any("magnitude" in name for name, _ in used):
            raise ValueError("it is a DoRA, whose magnitudes diffusers drops for this model")
        offered = sum(each.numel() for each in self._tensors.values() if each.numel() > 1)
        if lost := max(offered - sum(each.numel() for each in converted.values()), 0):
            say(f"warning: {self.file}: diffusers leaves out {lost:,} of its {offered:,} numbers")
