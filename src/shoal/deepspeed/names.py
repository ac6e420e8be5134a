"""DeepSpeed's many module paths, as views of the few files here, and the names that Shoal lacks."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from shoal.errors import ShoalError


class Unsupported(ShoalError, AttributeError):
    def __init__(self, name: str, remedy: str = "the names in docs/switching.md") -> None:
        super().__init__(f"Shoal does not have DeepSpeed's {name}. Use {remedy}.")


def lacking(name: str, remedy: str) -> Callable[..., NoReturn]:
    """It can be imported, since scripts import more than they use."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Unsupported(name, remedy)

    return refuse


def missing_from(path: str) -> Callable[[str], NoReturn]:
    def find(name: str) -> NoReturn:
        raise Unsupported(f"{path}.{name}".removeprefix("shoal.deepspeed."))

    return find


def publish(package: str, paths: Mapping[str, Mapping[str, Any]]) -> None:
    """Make each path importable under `package`, with these names in it."""
    for path, names in paths.items():
        parent = sys.modules[package]
        for part in path.split("."):
            name = f"{parent.__name__}.{part}"
            module = sys.modules.setdefault(name, ModuleType(name))
            vars(module).setdefault("__getattr__", missing_from(name))
            vars(module).setdefault("__path__", [])
            vars(parent)[part], parent = module, module
        vars(parent).update(names)
