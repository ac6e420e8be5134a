"""`deepspeed.comm`: torch.distributed, and a way to start it."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.comm.world import choose_device, join_world, placement
from shoal.config import Config
from shoal.deepspeed.names import Unsupported


def init_distributed(
    dist_backend: str | None = None, *_: Any, timeout: timedelta | None = None, **__: Any
) -> None:
    """Shoal chooses the back end by the device, and finds the others whatever the launcher."""
    join_world(choose_device("auto"), timeout.total_seconds() if timeout else Config.timeout)
    os.environ.setdefault("LOCAL_RANK", str(get_local_rank()))


def get_local_rank() -> int:
    return placement()[2] or 0


class Accelerator:
    """What `get_accelerator()` gives: torch's module for the device, and its names."""

    def __init__(self) -> None:
        self._device = choose_device("auto")

    def device_name(self, device_index: int | None = None) -> str:
        plain = device_index is None or self._device.type == "cpu"
        return self._device.type if plain else f"{self._device.type}:{device_index}"

    def current_device_name(self) -> str:
        return str(self._device)

    def communication_backend_name(self) -> str:
        return dist.get_default_backend_for_device(self._device)

    def __getattr__(self, name: str) -> Any:
        module = torch.get_device_module(self._device.type)
        return getattr(module if hasattr(module, name) else torch.accelerator, name)


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(dist, name):
        raise Unsupported(f"comm.{name}", "the names of torch.distributed")
    return getattr(dist, name)
