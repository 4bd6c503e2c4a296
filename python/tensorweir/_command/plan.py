import tempfile
from pathlib import Path
from typing import Any

import tensorweir
from tensorweir._command import folders, hub
from tensorweir._command.request import Request
from tensorweir._loading.classes import class_of
from tensorweir._loading.hub import is_name as is_hub_name


def plan(request: Request) -> dict[str, Any]:
    given = request.given
    with tempfile.TemporaryDirectory(prefix="tensorweir-") as scratch:
        path = Path(request.source)
        if is_hub_name(request.source):
            path = hub.headers(request.source, Path(scratch), request.variant)
        models = folders.models_in(path)
        keywords = request.keywords() | {
            "host_budget": given.get("host-budget"),
            "device_budget": given.get("device-budget"),
            "ranks": int(given.get("ranks", 1)),
            "trust_remote_code": False,
        }
        if given.get("components"):
            names = given["components"].replace(",", " ").split()
            keywords |= dict.fromkeys(models.keys() - names)
            models = {name: model for name, model in models.items() if name in names}
            keywords["components"] = list(models)
        dtype = folders.dtypes_for(models, request)
        return vars(tensorweir.plan(path, class_of(path, {}), dtype=dtype, **keywords))
