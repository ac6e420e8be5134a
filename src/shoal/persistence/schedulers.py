"""A scheduler's state without the objects that a script makes again."""

import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def schedule_state(scheduler: LRScheduler) -> dict[str, Any]:
    """A hand-written scheduler's `state_dict` may hold functions, and the scheduler it wraps."""
    return {
        name: schedule_state(value) if isinstance(value, LRScheduler) else value
        for name, value in scheduler.state_dict().items()
        if not (inspect.isroutine(value) or isinstance(value, Optimizer))
    }


def set_schedule_state(scheduler: LRScheduler, state: dict[str, Any]) -> None:
    for name, value in scheduler.state_dict().items():
        if isinstance(value, LRScheduler):
            set_schedule_state(value, state[name])
        if isinstance(value, LRScheduler) or name not in state:
            state[name] = value
    scheduler.load_state_dict(state)
