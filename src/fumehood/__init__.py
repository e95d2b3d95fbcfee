"""Run agent skills that you do not trust.

`__init__.pyi` lists the whole public API, and docs/api.md describes it. Each name is imported when
it is first used, so that the command line starts quickly.
"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path


@cache
def _modules_by_name() -> dict[str, str]:
    stub = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def __getattr__(name: str) -> object:
    if name == "__all__":
        return list(_modules_by_name())
    if module := _modules_by_name().get(name):
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'fumehood' has no attribute {name!r}")
