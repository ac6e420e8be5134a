"""Shoal: a distributed training engine for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.config import Config, LossScaling
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal import losses, sparse
    from shoal.engine import Engine, StepResult
    from shoal.launcher import launch

__all__ = [
    "Config",
    "Engine",
    "LossScaling",
    "ShoalError",
    "StepResult",
    "launch",
    "losses",
    "sparse",
]

# These import torch, which takes seconds that `shoal --help` should not.
_HOMES = {"Engine": "engine", "StepResult": "engine", "launch": "launcher"}


def __getattr__(name: str) -> Any:
    if name in ("images", "losses", "sparse"):
        return import_module(f"shoal.{name}")
    if name in _HOMES:
        return getattr(import_module(f"shoal.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
