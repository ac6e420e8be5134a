"""The engine's options, and the checks that need neither a model nor other ranks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from importlib import import_module
from os import PathLike
from typing import Any, Literal, get_args, get_origin

from shoal.errors import ConfigError, UnknownOptionError, nearest

# Options that act only beside another.
_NEEDS = {
    "schedule": "pipeline",
    "cuts": "pipeline",
    "layer_order": "pipeline",
    "every_stage": "pipeline",
    "tensor_plan": "tensor",
    "sequence_parallel": "tensor",
    "partition_activations": "recompute",
    "offload_dir": "offload",
}
_CALLED_ELSEWHERE = {
    "stage": "zero",
    "dtype": "precision",
    "max_grad_norm": "clip_norm",
    "gradient_accumulation_steps": "micro_batches",
    "gradient_checkpointing": "recompute",
}


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """How the scale of an fp16 loss halves on overflow, and doubles after a run of good steps."""

    initial: float = 2.0**16
    window: int = 2000  # good steps before it doubles
    hysteresis: int = 1  # it halves from this overflow on, counted since it last doubled
    consecutive: bool = False  # counted since the last good step instead
    minimum: float = 0.0

    def __post_init__(self) -> None:
        counts = all(_is_positive(each, int) for each in (self.window, self.hysteresis))
        if not (counts and _is_positive(self.initial) and 0 <= self.minimum <= self.initial):
            raise ConfigError(f"{self}: expected counts from 1, and 0 <= minimum <= initial.")


@dataclass(frozen=True, kw_only=True)
class Config:
    """How an `Engine` lays out and trains a model. `docs/configuration.md` has each field."""

    zero: Literal[0, 1, 2, 3] = 1
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    micro_batches: int = 1
    clip_norm: float | None = None
    replicas: int = 1
    pipeline: int = 1
    schedule: Literal["auto", "gpipe", "1f1b", "interleaved", "breadth-first", "zb-v"] = "auto"
    cuts: tuple[str, ...] | None = None
    layer_order: tuple[str, ...] | None = None
    every_stage: tuple[str | type, ...] = ()
    tensor: int = 1
    tensor_plan: Mapping[str, str] | tuple[tuple[str, str], ...] | None = None
    sequence_parallel: bool = False
    recompute: bool | int | Literal["selective"] = False
    partition_activations: bool = False
    offload_activations: bool = False
    offload: Literal["none", "optimizer", "all"] = "none"
    offload_dir: str | PathLike[str] | None = None
    compile: bool = False
    transport: Literal["auto", "collective"] = "auto"
    timeout: float = 600
    units: int | tuple[str | type, ...] | None = None
    keep_fp32: tuple[str | type, ...] = ()
    sync_batch_norm: bool = False
    average: float | None = None
    loss_scale: float | LossScaling | None = None
    max_skipped_steps: int = 20
    kernels: Literal["auto", "stock"] = "auto"
    device: Literal["auto", "cpu", "cuda", "xpu"] = "auto"

    def __new__(cls, **options: object) -> "Config":
        cls.check_names(options)
        return super().__new__(cls)

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        known = {each.name: each.name for each in fields(cls)} | _CALLED_ELSEWHERE
        for name in sorted({*names} - {*known.values()}):
            meant = known[nearest(name, known)]
            raise UnknownOptionError(f"Config has no field {name}. The nearest is {meant}.")

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal:
                choices = get_args(field.type)
                valid = value in choices and type(value) is type(choices[0])
                self._require(field.name, valid, f"one of {', '.join(map(repr, choices))}")
            if field.type is bool:
                self._require(field.name, isinstance(value, bool), "True or False")
        for name in ("micro_batches", "replicas", "pipeline", "tensor", "max_skipped_steps"):
            self._require(name, _is_positive(getattr(self, name), int), "a whole number from 1")
        for name in ("clip_norm", "loss_scale"):
            value = getattr(self, name)
            valid = value is None or (name == "loss_scale" and isinstance(value, LossScaling))
            self._require(name, valid or _is_positive(value), "None or a number above 0")
        decays = self.average is None or (_is_positive(self.average) and self.average < 1)
        self._require("average", decays, "None, or a decay above 0 and below 1")
        self._require("timeout", _is_positive(self.timeout), "a number of seconds above 0")
        for name in ("keep_fp32", "every_stage"):
            self._normalise_selectors(name, "name patterns or module classes")
        for name in ("cuts", "layer_order"):
            if (value := getattr(self, name)) is not None:
                names = tuple(value) if isinstance(value, list | tuple) else (value,)
                self._require(name, {type(each) for each in names} == {str}, "names of modules")
                object.__setattr__(self, name, names)
        for name, needed in _NEEDS.items():
            if self._is_default(needed) and not self._is_default(name):
                raise ConfigError(f"Config({name}=...) applies only with Config({needed}=...).")
        valid = self.recompute is False or self.recompute is True or self.recompute == "selective"
        expected = "True, False, 'selective', or n for every n-th block"
        self._require("recompute", valid or _is_positive(self.recompute, int), expected)
        if (plan := self.tensor_plan) is not None:
            pairs = tuple(plan.items()) if isinstance(plan, Mapping) else plan
            valid = isinstance(pairs, tuple) and all(map(_is_pair_of_texts, pairs))
            self._require("tensor_plan", valid, "a mapping of name patterns to styles")
            object.__setattr__(self, "tensor_plan", pairs)
        if self.units is not None and not _is_positive(self.units, int):
            self._normalise_selectors("units", "a size from 1, name patterns or module classes")
        is_path = isinstance(self.offload_dir, str | PathLike) and self.offload_dir != ""
        self._require("offload_dir", self.offload_dir is None or is_path, "None or a folder")
        if self.offload == "all" and self.zero != 3:
            raise ConfigError("Config(offload='all') offloads shards of weights, so needs zero=3.")
        if self.compile and (self.sequence_parallel or self.recompute == "selective"):
            raise ConfigError(
                "Config(compile=True) cannot see into sequence_parallel or recompute='selective'. "
                "The compiler already recomputes cheap operations; recompute=True works with it."
            )
        if self.zero == 0 and self.replicas != 1:
            raise ConfigError("Config(zero=0) replicates on every rank; remove `replicas`.")
        if self.loss_scale is not None and self.precision != "fp16":
            raise ConfigError("Config(loss_scale=...) applies only with precision='fp16'.")

    @staticmethod
    def auto(model: Any, sample_batch: Any, loss_fn: Any, **fixed: Any) -> "Config":
        """The layout that the planner expects to be fastest for this job. Every rank calls it.

        `sample_batch` is one step's, over all ranks. `fixed` are fields that are not to be chosen.
        """
        return import_module("shoal.planner").choose_config(model, sample_batch, loss_fn, **fixed)

    def data_place(self, rank: int, ranks: int) -> tuple[int, int]:
        """The data rank of one of a job's ranks, and the number of data ranks."""
        size = max(ranks // self.pipeline // self.tensor, 1)
        return rank // self.tensor % size, size

    def _is_default(self, name: str) -> bool:
        return getattr(self, name) == getattr(Config, name)

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ConfigError(f"Config({name}={getattr(self, name)!r}): expected {expected}.")

    def _normalise_selectors(self, name: str, expected: str) -> None:
        value = getattr(self, name)
        selectors = tuple(value) if isinstance(value, list | tuple | set) else (value,)
        self._require(name, all(isinstance(each, str | type) for each in selectors), expected)
        object.__setattr__(self, name, tuple(sorted(selectors, key=str)))


def _is_pair_of_texts(value: object) -> bool:
    return isinstance(value, tuple) and [*map(type, value)] == [str, str]


def _is_positive(value: object, kind: type = float) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return isinstance(value, (int, kind)) and 0 < value < math.inf
