"""DeepSpeed's learning-rate schedules. Their count starts at -1, so update k sees k - 2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.errors import ConfigError

PerGroup = float | Sequence[float]


@dataclass(eq=False)
class Schedule(LRScheduler):
    optimizer: Optimizer
    last_batch_iteration: int = field(default=-1, kw_only=True)

    def __post_init__(self) -> None:
        self._first_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.step(self.last_batch_iteration)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        given = last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if given is None else given
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = float(rate)

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(state_dict["last_batch_iteration"])

    def _each(self, name: str) -> list[float]:
        value, groups = getattr(self, name), len(self.optimizer.param_groups)
        if isinstance(value, Sequence) and len(value) != groups:
            raise ConfigError(f"{name} has {len(value)} values, for {groups} parameter groups.")
        return list(value) if isinstance(value, Sequence) else [value] * groups

    def _between(self, low: str, high: str, share: float) -> list[Any]:
        return [a + (b - a) * share for a, b in zip(self._each(low), self._each(high), strict=True)]


def _warmth(count: int, steps: int, kind: str) -> float:
    if kind not in ("log", "linear"):
        raise ConfigError(f"warmup_type is {kind!r}; expected log or linear.")
    count, steps = max(count, 0), max(steps, 2)
    return min(math.log(count + 1, steps) if kind == "log" else count / steps, 1.0)


@dataclass(eq=False)
class WarmupLR(Schedule):
    warmup_min_lr: PerGroup = 0.0
    warmup_max_lr: PerGroup | None = None
    warmup_num_steps: int = 1000
    warmup_type: str = "log"

    def get_lr(self) -> list[Any]:
        top = "_first_rates" if self.warmup_max_lr is None else "warmup_max_lr"
        warmth = _warmth(self.last_batch_iteration, self.warmup_num_steps, self.warmup_type)
        return self._between("warmup_min_lr", top, warmth)


@dataclass(eq=False)
class WarmupDecayLR(Schedule):
    total_num_steps: int
    warmup_min_lr: PerGroup = 0.0
    warmup_max_lr: PerGroup | None = 1e-3
    warmup_num_steps: int = 1000
    warmup_type: str = "log"

    def get_lr(self) -> list[Any]:
        count, total = self.last_batch_iteration, self.total_num_steps
        share = _warmth(count, self.warmup_num_steps, self.warmup_type)
        if count >= (warm := max(self.warmup_num_steps, 2)):
            share = max(total - count, 0) / max(total - warm, 1)
        top = "_first_rates" if self.warmup_max_lr is None else "warmup_max_lr"
        return self._between("warmup_min_lr", top, share)


@dataclass(eq=False)
class WarmupCosineLR(Schedule):
    total_num_steps: int
    warmup_min_ratio: float = 0.0
    warmup_num_steps: int = 1000
    cos_min_ratio: float = 1e-4
    warmup_type: str = "log"

    def get_lr(self) -> list[Any]:
        count, floor = self.last_batch_iteration, self.warmup_min_ratio
        share = _warmth(count, self.warmup_num_steps, self.warmup_type)
        if count >= (warm := max(self.warmup_num_steps, 2)):
            progress = min((count - warm + 1) / max(self.total_num_steps - warm, 1), 1)
            share, floor = (1 + math.cos(math.pi * progress)) / 2, self.cos_min_ratio
        return [rate * (floor + (1 - floor) * share) * (count >= 0) for rate in self._first_rates]


@dataclass(eq=False)
class LRRangeTest(Schedule):
    lr_range_test_min_lr: PerGroup = 1e-3
    lr_range_test_step_size: int = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def get_lr(self) -> list[Any]:
        intervals = (self.last_batch_iteration + 1) / self.lr_range_test_step_size
        intervals = math.floor(intervals) if self.lr_range_test_staircase else intervals
        growth = 1 + self.lr_range_test_step_rate * intervals
        return [rate * growth for rate in self._each("lr_range_test_min_lr")]


@dataclass(eq=False)
class OneCycle(Schedule):
    cycle_min_lr: PerGroup
    cycle_max_lr: PerGroup
    decay_lr_rate: float = 0.0
    cycle_first_step_size: int = 2000
    cycle_second_step_size: int | None = None
    cycle_first_stair_count: int = 0
    cycle_second_stair_count: int | None = None
    decay_step_size: int = 0
    cycle_momentum: bool = True
    cycle_min_mom: PerGroup = 0.8
    cycle_max_mom: PerGroup = 0.9
    decay_mom_rate: float = 0.0

    def get_lr(self) -> list[Any]:
        height, decay = self._place()
        rates = self._between("cycle_min_lr", "cycle_max_lr", height)
        return [rate / (1 + self.decay_lr_rate * decay) for rate in rates]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        height, decay = self._place() if self.last_batch_iteration >= 0 else (1, 0)
        momenta = self._between("cycle_max_mom", "cycle_min_mom", height)
        for group, momentum in zip(self.optimizer.param_groups, momenta, strict=True):
            if self.cycle_momentum and "betas" in group:
                group["betas"] = (momentum * (1 + self.decay_mom_rate * decay), 0.99)

    def _place(self) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and the intervals of decay since it ended."""
        at, up = self.last_batch_iteration + 1, self.cycle_first_step_size
        down = up if self.cycle_second_step_size is None else self.cycle_second_step_size
        if at >= up + down:
            return 0.0, self.decay_step_size and (at - up - down) / self.decay_step_size
        stairs = self.cycle_first_stair_count
        if at > up and self.cycle_second_stair_count is not None:
            stairs = self.cycle_second_stair_count
        rise, run = (at, up) if at <= up else (up + down - at, down)
        return (rise * stairs // run / stairs if stairs else rise / run), 0.0
