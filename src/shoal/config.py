"""The engine's options, and the checks that need neither a model nor other ranks."""

import math
from dataclasses import dataclass, fields
from os import PathLike
from typing import Literal, get_args, get_origin

from shoal.errors import ConfigError

# Options of features that this release lacks. Each raises unless it is left at its default.
_RESERVED = (
    "tensor",
    "recompute",
    "partition_activations",
    "offload",
    "offload_dir",
    "compile",
)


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
    every_stage: tuple[str | type, ...] = ()
    tensor: int = 1
    recompute: bool = False
    partition_activations: bool = False
    offload: str = "none"
    offload_dir: str | PathLike[str] | None = None
    compile: bool = False
    transport: Literal["auto", "collective"] = "auto"
    timeout: float = 600
    units: int | tuple[str | type, ...] | None = None
    keep_fp32: tuple[str | type, ...] = ()
    loss_scale: float | None = None
    max_skipped_steps: int = 20
    kernels: Literal["auto", "stock"] = "auto"
    device: Literal["auto", "cpu", "cuda", "xpu"] = "auto"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal:
                choices = get_args(field.type)
                valid = value in choices and type(value) is type(choices[0])
                self._require(field.name, valid, f"one of {', '.join(map(repr, choices))}")
            if field.name in _RESERVED and value != field.default:
                raise ConfigError(
                    f"Config({field.name}={value!r}) is not available in this release; "
                    f"leave it at {field.default!r}."
                )
        for name in ("micro_batches", "replicas", "pipeline", "max_skipped_steps"):
            self._require(name, _is_positive(getattr(self, name), int), "a whole number from 1")
        for name in ("clip_norm", "loss_scale"):
            value = getattr(self, name)
            self._require(name, value is None or _is_positive(value), "None or a number above 0")
        self._require("timeout", _is_positive(self.timeout), "a number of seconds above 0")
        for name in ("keep_fp32", "every_stage"):
            self._normalise_selectors(name, "name patterns or module classes")
        if self.cuts is not None:
            cuts = tuple(self.cuts) if isinstance(self.cuts, list | tuple) else (self.cuts,)
            self._require("cuts", {type(each) for each in cuts} == {str}, "names of modules")
            object.__setattr__(self, "cuts", cuts)
        for name in ("schedule", "cuts", "every_stage"):
            if self.pipeline == 1 and getattr(self, name) != getattr(Config, name):
                raise ConfigError(f"Config({name}=...) applies only with a pipeline of 2 or more.")
        if self.units is not None and not _is_positive(self.units, int):
            self._normalise_selectors("units", "a size from 1, name patterns or module classes")
        if self.zero == 0 and self.replicas != 1:
            raise ConfigError("Config(zero=0) replicates on every rank; remove `replicas`.")
        if self.loss_scale is not None and self.precision != "fp16":
            raise ConfigError("Config(loss_scale=...) applies only with precision='fp16'.")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ConfigError(f"Config({name}={getattr(self, name)!r}): expected {expected}.")

    def _normalise_selectors(self, name: str, expected: str) -> None:
        value = getattr(self, name)
        selectors = tuple(value) if isinstance(value, list | tuple | set) else (value,)
        self._require(name, all(isinstance(each, str | type) for each in selectors), expected)
        object.__setattr__(self, name, tuple(sorted(selectors, key=str)))


def _is_positive(value: object, kind: type = float) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return isinstance(value, (int, kind)) and 0 < value < math.inf
