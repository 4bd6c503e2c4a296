"""Run a model inside the memory that the host really has."""

from tensorweir import _core, auto
from tensorweir._c_library import get_include, get_library
from tensorweir._errors import ArgumentError, BudgetError, CheckpointError, Error, UnsupportedError
from tensorweir._limits import limits
from tensorweir._loading.attach import attach
from tensorweir._loading.load import load
from tensorweir._loading.plan import plan
from tensorweir._loading.stats import stats
from tensorweir._loading.stream import stream
from tensorweir._offload.offload import offload
from tensorweir._offload.stage import stage
from tensorweir._runtime import bind as _bind

_bind.upper_features.append(auto._follow_offloading)

__version__ = _core.version()
__all__ = [
    "ArgumentError",
    "BudgetError",
    "CheckpointError",
    "Error",
    "UnsupportedError",
    "attach",
    "auto",
    "get_include",
    "get_library",
    "limits",
    "load",
    "offload",
    "plan",
    "stage",
    "stats",
    "stream",
]


def load_ipython_extension(_shell: object) -> None:
    """`%load_ext tensorweir`"""
    auto.enable()
