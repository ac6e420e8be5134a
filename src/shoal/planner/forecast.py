"""What the planner says of one layout."""

from dataclasses import dataclass
from typing import Any

from shoal.config import Config
from shoal.planner.memory import memory_by_rank
from shoal.planner.placement import Placement
from shoal.planner.timing import Timing


@dataclass(frozen=True)
class Memory:
    """Bytes on the rank that needs the most. `host` is beside the device's."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    host: int


@dataclass(frozen=True)
class Forecast:
    config: Config
    fits: bool
    peak_bytes_per_rank: int
    step_seconds: float
    memory: Memory
    bytes_within_hosts: int  # that a rank sends in a step
    bytes_between_hosts: int
    bubble: float  # the share of the step in which the busiest pipeline rank waits

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"config": vars(self.config), "memory": vars(self.memory)}


def forecast(place: Placement) -> Forecast:
    hardware, timing, parts = place.hardware, Timing(place), memory_by_rank(place)
    on_device = parts[:-1].sum(0) + parts[-1] * place.on_cpu
    memory = Memory(*(int(each) for each in parts[:, on_device.argmax()]))
    needed = on_device.mean() * place.job.ranks if place.on_cpu else on_device.max()
    fits = needed <= hardware.memory and memory.host * place.on_host <= hardware.host_memory
    return Forecast(
        config=place.config,
        fits=bool(fits),
        peak_bytes_per_rank=int(on_device.max()),
        step_seconds=timing.seconds,
        memory=memory,
        bytes_within_hosts=int(timing.within_hosts),
        bytes_between_hosts=int(timing.between_hosts),
        bubble=timing.bubble,
    )
