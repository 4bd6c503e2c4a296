"""vLLM's default loader, which finds the files and fills the model, reading through `stream`."""

import copy
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import vllm
import vllm.config
from vllm.model_executor.model_loader import default_loader, weight_utils

import tensorweir
from tensorweir._limits import describe_limit
from tensorweir._messages import say
from tensorweir.adapters._stored import stored_tensors
from tensorweir.adapters._upstream import check_version, require

KNOWN = ("0.32.0", "0.35.0")
_READERS = ("safetensors_weights_iterator", "pt_weights_iterator")


class TensorweirLoader(default_loader.DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        check_version("vLLM", vllm.__version__, KNOWN)
        require("vLLM", default_loader, *_READERS)
        require("vLLM", default_loader.DefaultModelLoader, "_get_weights_iterator")
        require("vLLM", weight_utils, "should_skip_weight")
        require("vLLM", vllm.config, "get_current_vllm_config_or_none")
        config = copy.copy(load_config)
        config.load_format = "auto"
        super().__init__(config)
        if config.safetensors_load_strategy not in (None, "lazy", "torchao"):
            raise ValueError(
                "--load-format tensorweir reads the files itself: leave out "
                f"--safetensors-load-strategy {config.safetensors_load_strategy}"
            )
        if config.model_loader_extra_config.get("enable_multithread_load"):
            raise ValueError(
                "--load-format tensorweir reads the files itself: leave out enable_multithread_load"
            )

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        # A lower bound: the CPU backend repacks its weights, and offloaded ones are pinned.
        on_host = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
        if on_host > tensorweir.limits().limit:
            raise tensorweir.BudgetError(
                f"vLLM holds {on_host / 2**30:.2f} GiB of this model's weights in host memory, "
                f"and the limit is {describe_limit()}. "
                "Raise the limit, or serve a quantised checkpoint"
            )
        say(f"streaming weights into vLLM. Limit: {describe_limit()}")
        super().load_weights(model, model_config)

    def _needs_own_reader(self) -> str | None:
        """Why a plain tensor in memory will not do. vLLM decides this as late as `load_weights`."""
        if self.load_config.safetensors_load_strategy == "torchao":
            return "it must assemble torchao's tensors from their stored parts"
        engram = getattr(vllm.config.get_current_vllm_config_or_none(), "engram_config", None)
        if getattr(engram, "disk_offload", False):
            return "Engram's disk_offload finds its tables in the mapped files"
        return None

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if reason := self._needs_own_reader():
            say(f"vLLM reads this checkpoint itself, since {reason}")
            return super()._get_weights_iterator(source)
        read = mock.Mock(side_effect=self._read)
        with mock.patch.multiple(default_loader, **dict.fromkeys(_READERS, read)):
            weights = super()._get_weights_iterator(source)
        if not read.called:
            raise tensorweir.Error(
                "this version of vLLM reads weights in a way that tensorweir does not know. "
                "Upgrade tensorweir, or leave out --load-format tensorweir"
            )
        return weights

    def _read(
        self, files: list[str], *_: Any, local_expert_ids: set[int] | None = None, **__: Any
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """vLLM gives the experts of this rank only to its reader of safetensors."""
        if local_expert_ids is None:
            return stored_tensors(files)
        skip = functools.partial(weight_utils.should_skip_weight, local_expert_ids=local_expert_ids)
        return stored_tensors(files, skip)
