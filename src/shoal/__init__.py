"""Shoal: a distributed training engine for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.config import Config, LossScaling
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal import losses, sparse
    from shoal.engine import Engine, StepResult
    from shoal.launcher import launch
    from shoal.monitor import Monitor
    from shoal.planner import plan
    from shoal.verification import verify

__all__ = [
    "Config",
    "Engine",
    "LossScaling",
    "Monitor",
    "ShoalError",
    "StepResult",
    "launch",
    "losses",
    "plan",
    "sparse",
    "verify",
]

# These import torch, which takes seconds that `shoal --help` should not.
_HOMES = {
    **dict.fromkeys(("Engine", "StepResult"), "engine"),
    "launch": "launcher",
    "Monitor": "monitor",
    "plan": "planner",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name in ("images", "losses", "sparse"):
        return import_module(f"shoal.{name}")
    if name in _HOMES:
        return getattr(import_module(f"shoal.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
