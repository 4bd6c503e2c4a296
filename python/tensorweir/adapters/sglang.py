"""The plug-in for SGLang's `multimodal_gen`: how it is switched on.

Importing SGLang's runtime this early would upset its choice of platform, so one hook is set here,
and it sets the rest when the first component loads.
"""

import functools
import importlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tensorweir
from tensorweir._messages import warn
from tensorweir.adapters._upstream import check_version

KNOWN = ("0.5.17", "1.0.1")
RUNTIME = "sglang.multimodal_gen.runtime"
_LOAD = f"{RUNTIME}.loader.component_loaders.component_loader.ComponentLoader.load"


def _switched_on() -> bool:
    """SGLang runs every installed plug-in by default, and installing tensorweir is no request."""
    return "tensorweir" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(","))


def plugin() -> None:
    """The entry point in `sglang.multimodal_gen.plugins`."""
    if _switched_on():
        install()


def server_plugin() -> None:
    """The entry point in `sglang.srt.plugins`, which releases without the other group have too."""
    is_under_auto = any(getattr(finder, "is_tensorweirs", False) for finder in sys.meta_path)
    if _switched_on() and not _has_plugins() and not is_under_auto:
        warn(
            "this SGLang has no plug-ins for diffusion, so SGLANG_PLUGINS has no effect there. "
            "Start it with: python -m tensorweir.auto $(which sglang) serve ..."
        )


def _has_plugins() -> bool:
    import sglang

    module = ("multimodal_gen", "runtime", "platforms", "plugins.py")
    return os.path.exists(os.path.join(sglang.__path__[0], *module))


@functools.cache
def install() -> None:
    """Hooks SGLang's component loader, once `sglang.multimodal_gen` has been imported."""
    import sglang

    check_version("SGLang", sglang.__version__, KNOWN)
    if _has_plugins():
        plugins = importlib.import_module(f"{RUNTIME}.platforms.plugins")
        plugins.HookRegistry.register(_LOAD, _load_component, plugins.HookType.AROUND)
    else:
        apply_hooks({_LOAD: _load_component})


def _load_component(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from tensorweir.adapters._sglang_hooks import load_component

    return load_component(original, *args, **kwargs)


def apply_hooks(hooks: dict[str, Callable[..., Any]]) -> None:
    """Wraps each dotted target. SGLang's registry only logs a failure; this raises."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    registry: Any = type("Hooks", (HookRegistry,), {"_hooks": defaultdict(list), "_patched": set()})
    for target, hook in hooks.items():
        registry.register(target, hook, HookType.AROUND)
    registry.apply_hooks()
    if missing := sorted(hooks.keys() - registry._patched):
        raise tensorweir.Error(
            f"this version of SGLang has no {', '.join(missing)}, which tensorweir needs. Use "
            f"SGLang {' or '.join(KNOWN)}, upgrade tensorweir, or run without its plug-in"
        )
