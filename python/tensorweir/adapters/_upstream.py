"""What an adapter says about the engine that it runs in."""

from collections.abc import Sequence

import tensorweir
from tensorweir._messages import warn


def check_version(engine: str, version: str, known: Sequence[str]) -> None:
    if version.partition("+")[0] not in known:
        warn(
            f"{engine} {version} is a version that this plug-in does not know (it knows "
            f"{', '.join(known)}). It goes on, and stops if a function that it needs has gone"
        )


def require(engine: str, owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise tensorweir.Error(
                f"this version of {engine} has no {getattr(owner, '__name__', owner)}.{name}, "
                "which tensorweir needs. Upgrade tensorweir, or run without its plug-in"
            )
