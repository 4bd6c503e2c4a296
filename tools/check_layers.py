"""Checks that the package's folders import only downward, and that only `_upstream` has private
names of other packages."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path("python/tensorweir")
# Each may import from those after it. Modules outside the folders are the base.
LAYERS = (
    "_command",
    "auto",
    "adapters",
    "_loading",
    "_offload",
    "_runtime",
    "_saving",
    "_weights",
    "_upstream",
)
# An adapter is one serving engine's patches, and checks its own names.
MAY_BE_PRIVATE = ("_upstream", "adapters")
DOCUMENTED = {"_getframe", "_exit", "_asdict", "_replace", "_at_fork_reinit"}


def module_name(path: Path) -> str:
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def depth(module: str) -> int:
    folder = module.split(".")[1]
    if folder in LAYERS:
        return LAYERS.index(folder)
    return -1 if folder in ("__init__", "__main__") else len(LAYERS)


def imports(tree: ast.AST, modules: set[str]) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield node.lineno, inner if inner in modules else node.module
        elif isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr


def faults() -> Iterator[str]:
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}
    modules = set(map(module_name, trees))
    ours = DOCUMENTED.union(*map(defined_in, trees.values()))
    graph: dict[str, set[str]] = {}
    for path, tree in trees.items():
        name = module_name(path)
        may_be_private = name.split(".")[1] in MAY_BE_PRIVATE
        for line, target in imports(tree, modules):
            if target in modules:
                if "adapters" not in name:  # a plugin imports its hooks late
                    graph.setdefault(name, set()).add(target)
                if depth(target) < depth(name):
                    yield f"{path}:{line}: imports {target}, which is in a higher layer"
            elif not (may_be_private or target.startswith("tensorweir")) and any(
                map(is_private, target.split("."))
            ):
                yield f"{path}:{line}: imports the private module {target}"
        for node in () if may_be_private else ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
                yield f"{path}:{node.lineno}: the private name {node.attr} belongs in _upstream"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"an import cycle: {' <- '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
