"""Runs at the start of each Python process under tensorweir.auto, and waits for a framework.

It imports nothing heavy, since most helper processes never load a model. It also runs in other
Pythons than ours, so it keeps to old syntax.
"""

import os
import sys
from importlib import machinery, util
from types import ModuleType
from typing import Any

# The modules in _upstream.patches.AUTO, SGLang, and tensorweir, which imports PyTorch.
WATCHED = (
    "accelerate.big_modeling",
    "diffusers.hooks.group_offloading",
    "diffusers.loaders.single_file",
    "diffusers.loaders.single_file_model",
    "diffusers.models.modeling_utils",
    "diffusers.modular_pipelines.components_manager",
    "diffusers.modular_pipelines.modular_pipeline",
    "diffusers.pipelines.pipeline_utils",
    "safetensors",
    "safetensors.torch",
    "sglang.multimodal_gen",
    "tensorweir",
    "torch",
    "transformers.modeling_utils",
)


class Watcher:
    """Patches a module as its import ends, before `from module import name` can copy from it."""

    is_tensorweirs = True  # this file may have run under two names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in WATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = PatchingLoader(spec.loader)
        return spec


class PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # Without PyTorch there is nothing to patch, and its import or ours may still be running.
        for name, last in (("torch", "compiler"), ("tensorweir", "__version__")):
            if sys.modules.get(name) and not hasattr(sys.modules[name], last):
                return
        if module.__name__ == "safetensors" and "torch" not in sys.modules:
            return
        if util.find_spec("tensorweir"):
            from tensorweir.auto._patches import apply

            apply(module)
        elif not PatchingLoader.has_warned:
            PatchingLoader.has_warned = True
            line = "tensorweir: %a cannot import tensorweir, so it loads models the usual way\n"
            sys.stderr.write(line % sys.executable)

    has_warned = False


def run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    spec = machinery.PathFinder.find_spec(__name__, folders[folders.index(here) + 1 :])
    if spec and spec.loader:
        sys.modules[__name__] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Watcher())
    run_the_hidden_sitecustomize()
