"""Reads a DeepSpeed config, and says what it means as a `shoal.Config`."""

import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import hjson

from shoal.config import Config, LossScaling
from shoal.deepspeed.keys import HINT, KEYS, Lacking
from shoal.errors import ConfigError, nearest

AUTO = "auto"
Source = Mapping[str, Any] | str | os.PathLike[str]

_LARGEST_FILE = 1 << 20
_ZERO = "zero_optimization."
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_PARAMS = ("optimizer.params", "scheduler.params")  # their classes say which keys they take
_BLOCKS = {key[: dot.start()] for key in KEYS for dot in re.finditer(r"\.", key)} | {*_PARAMS}
_SPELLINGS = {"bfloat16": "bf16", f"{_ZERO}cpu_offload_params": f"{_ZERO}cpu_offload_param"}


class Batch(NamedTuple):
    total: int
    micro: int
    accumulation: int


class Settings:
    """`values` has each key that acts, by its dotted path. To `get`, "auto" is unset."""

    def __init__(self, source: Source) -> None:
        self.given = dict(source if isinstance(source, Mapping) else _read(source))
        self.values: dict[str, Any] = {}
        self.hints: list[str] = []
        for path, value in _entries(self.given, ""):
            self._take(path, value)

    def get(self, path: str, default: Any = None) -> Any:
        return default if (value := self.values.get(path, AUTO)) == AUTO else value

    def params(self, block: str) -> dict[str, Any]:
        prefix = f"{block}.params."
        return {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}

    def fill(self, known: Mapping[str, tuple[Any, str]]) -> None:
        """For each path, a framework's value and its name there. They must not conflict."""
        conflicts = []
        for path, (value, name) in known.items():
            mine = self.values.get(path)
            if mine == AUTO or (mine is None and not path.startswith(_PARAMS)):
                self.values[path] = value
            elif mine not in (None, value):
                conflicts.append(f"{path} is {mine}, but {name} is {value}")
        if conflicts:
            raise ConfigError(f'{"; ".join(conflicts)}. Make them equal, or write "auto".')

    def batch(self, data_size: int) -> Batch:
        total, micro, steps = map(self.get, _BATCH)
        if not (total or micro):
            raise ConfigError(f"The config needs a number for {_BATCH[1]} or {_BATCH[0]}.")
        steps = steps or (total // (micro * data_size) if total and micro else 1)
        micro = micro or total // (steps * data_size)
        if not micro * steps or total not in (None, micro * steps * data_size):
            raise ConfigError(
                f"{_BATCH[0]} ({total}) must be {_BATCH[1]} ({micro}) x {_BATCH[2]} ({steps}) x "
                f"the data ranks ({data_size})."
            )
        return Batch(micro * steps * data_size, micro, steps)

    def config(self, **more: Any) -> Config:
        options = {
            "zero": self.get(f"{_ZERO}stage", 0),
            "precision": self._precision(),
            "clip_norm": self.get("gradient_clipping", 1.0) or None,
            "tensor": self.get("tensor_parallel.autotp_size") or 1,
        }
        scaling = self._scaling() if options["precision"] == "fp16" else {}
        return Config(**options | scaling | self._offload(options["zero"]) | more)

    def list_hints(self) -> None:
        if self.hints:
            unused = ", ".join(self.hints)
            print(
                f"shoal: these settings are not needed, and do nothing: {unused}", file=sys.stderr
            )

    def _take(self, path: str, value: Any) -> None:
        kind = KEYS.get(path)
        if path in self.values:
            raise ConfigError(f"The config gives {path} twice, under two spellings.")
        if path.startswith(tuple(f"{each}." for each in _PARAMS)):
            self.values[path] = _plain(value)
        elif kind is None:
            meant = nearest(path, [*KEYS, *_BLOCKS])
            raise ConfigError(f"The config's key {path} is not known. The nearest is {meant}.")
        elif isinstance(kind, Lacking) and _is_on(value):
            raise ConfigError(f"The config's {path} needs what Shoal lacks: {kind.feature}.")
        elif kind == HINT:
            self.hints.append(path)
        elif callable(kind):
            try:
                self.values[path] = AUTO if str(value).lower() == AUTO else kind(value)
            except (KeyError, TypeError, ValueError):
                raise ConfigError(
                    f"The config's {path} is {value!r}; expected {kind.__doc__}."
                ) from None

    def _precision(self) -> str:
        wanted = {name for name in ("bf16", "fp16") if self.get(f"{name}.enabled")}
        if self.get("torch_autocast.enabled"):
            wanted.add("bf16" if "bf" in self.get("torch_autocast.dtype", "bf16") else "fp16")
        if len(wanted) > 1:
            raise ConfigError("The config enables both bf16 and fp16; choose one.")
        return next(iter(wanted), "fp32")

    def _scaling(self) -> dict[str, Any]:
        if fixed := self.get("fp16.loss_scale"):
            return {"loss_scale": fixed}
        rule = LossScaling(
            initial=2.0 ** min(self.get("fp16.initial_scale_power", 16), 127),
            window=self.get("fp16.loss_scale_window", 1000),
            hysteresis=max(self.get("fp16.hysteresis", 2), 1),
            consecutive=self.get("fp16.consecutive_hysteresis", False),
            minimum=self.get("fp16.min_loss_scale", 1),
        )
        on_the_way_down = int(math.log2(rule.initial)) + rule.hysteresis
        return {"loss_scale": rule, "max_skipped_steps": on_the_way_down + Config.max_skipped_steps}

    def _offload(self, stage: int) -> dict[str, Any]:
        """As in DeepSpeed, the state is offloaded from stage 1 on, and weights at stage 3."""
        options: dict[str, Any] = {}
        for block, flag, least, mode in (
            ("offload_optimizer", "cpu_offload", 1, "optimizer"),
            ("offload_param", "cpu_offload_param", 3, "all"),
        ):
            path = _ZERO + block
            device = self.get(f"{path}.device", "cpu" if self.get(_ZERO + flag) else "none")
            if device != "none" and stage < least:
                self.hints += [path] * (path not in self.hints)
            elif device != "none":
                options["offload"] = mode
                if device == "nvme":
                    if not self.get(f"{path}.nvme_path"):
                        raise ConfigError(f"The config needs a folder for {path}.nvme_path.")
                    options["offload_dir"] = self.get(f"{path}.nvme_path")
        return options


def _read(source: object) -> Mapping[str, Any]:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A config is a dict or a file's path, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError("it is longer than a million characters")
        parsed = hjson.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeError:
        raise ConfigError(f"The config {path} is not UTF-8; save it as that.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the config {path}: {error}") from None
    if not isinstance(parsed, dict) or not parsed:
        raise ConfigError(f"The config {path} holds no object with keys.")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value and not _is_comment(key):
            raise ValueError(f"it gives {key} twice")
    return table


def _is_comment(key: object) -> bool:
    return str(key).startswith(("_", "#", "//"))


def _entries(block: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        path = prefix + str(key).removeprefix("stage3_" * (prefix == _ZERO))
        path = _SPELLINGS.get(path, path)
        if value is None or _is_comment(key):
            continue
        if path not in _BLOCKS:
            yield path, value
        elif isinstance(value, Mapping):
            yield from _entries(value, f"{path}.")
        else:
            raise ConfigError(f"The config's {path} is {value!r}; expected a block in braces.")


def _plain(value: Any) -> Any:
    """Text that is really a number or a truth value, and 1e3 as a whole number."""
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return {"true": True, "false": False, AUTO: AUTO}.get(value.lower(), value)
    return int(value) if isinstance(value, float) and value.is_integer() and value > 1 else value


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_on(value.get("enabled", value.get("deepcompile", bool(value))))
    return str(value).lower() not in ("false", "0") and not (type(value) is int and value == 1)
