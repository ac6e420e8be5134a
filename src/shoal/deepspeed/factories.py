"""Builds the optimizer and the scheduler that a config names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import optim

from shoal.deepspeed.config import AUTO, Settings
from shoal.deepspeed.optimizers import FusedAdam, Lamb, Lion
from shoal.deepspeed.schedules import Schedule
from shoal.errors import ConfigError, nearest

T = TypeVar("T")

_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    **{name: each for name, each in vars(optim).items() if hasattr(each, "add_param_group")},
    "Adam": FusedAdam,
    "AdamW": FusedAdam,
    "Lamb": Lamb,
    "Lion": Lion,
}
_SCHEDULES = {each.__name__: each for each in Schedule.__subclasses__()}
# With no framework to ask, "auto" means the default for these.
_HAVE_DEFAULTS = {"betas", "eps", "weight_decay", "warmup_min_lr"}


def make_optimizer(settings: Settings, parameters: Iterable[Any]) -> optim.Optimizer | None:
    if (name := _named(settings, "optimizer", _OPTIMIZERS)) is None:
        return None
    if name == "Muon":
        raise ConfigError("Shoal lacks DeepSpeed's Muon; give shoal.Engine torch's, beside AdamW.")
    make, params = _OPTIMIZERS[name], settings.params("optimizer")
    if make is FusedAdam:
        decoupled = params.pop("adam_w_mode", True) or name == "AdamW"
        if params.pop("torch_adam", False):
            make = optim.AdamW if decoupled else optim.Adam
        else:
            params["adam_w_mode"] = decoupled
    if isinstance(params.get("betas"), list):
        params["betas"] = tuple(map(float, params["betas"]))
    return _build("optimizer", make, parameters, params)


def make_scheduler(settings: Settings, optimizer: optim.Optimizer) -> Schedule | None:
    if (name := _named(settings, "scheduler", _SCHEDULES)) is None:
        return None
    params = settings.params("scheduler")
    if params.get("warmup_max_lr") == AUTO:
        params["warmup_max_lr"] = None  # each group's own rate
    return _build("scheduler", _SCHEDULES[name], optimizer, params)


def _named(settings: Settings, block: str, known: Mapping[str, Any]) -> str | None:
    if (given := settings.get(f"{block}.type")) is None:
        if settings.params(block):
            raise ConfigError(f"The config has {block}.params, but no {block}.type.")
        return None
    if name := {each.lower(): each for each in known}.get(given.lower()):
        return name
    meant = nearest(given, known)
    raise ConfigError(f"Shoal lacks the {block}.type {given!r}. The nearest is {meant}.")


def _build(block: str, make: Callable[..., T], subject: Any, params: dict[str, Any]) -> T:
    accepted = list(inspect.signature(make).parameters)[1:]
    for key, value in params.items():
        path = f"{block}.params.{key}"
        if key not in accepted:
            meant = nearest(key, accepted)
            raise ConfigError(f"The config's key {path} is not known. The nearest is {meant}.")
        if value == AUTO and key not in _HAVE_DEFAULTS:
            raise ConfigError(f'The config needs a number for {path}: only Trainer fills "auto".')
    try:
        return make(subject, **{key: value for key, value in params.items() if value != AUTO})
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(f"The config's {block}.params do not fit: {error}") from error
