"""Lets an optimizer take one step in several calls, each on some of its parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.hooks import swapped


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Each optimizer, and any that it wraps."""
    found = list(optimizers)
    for optimizer in found:
        inner = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
        found += [each for each in inner if each not in found]
    return found


class Counts:
    """The numbers that optimizers keep for themselves and their groups, such as a step count."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        tables = (t for each in with_inner(optimizers) for t in (vars(each), *each.param_groups))
        self._tables: list[dict[str, Any]] = list({id(each): each for each in tables}.values())
        self._before = [_numbers(table) for table in self._tables]
        self._changes: list[dict[str, Any]] = [{} for _ in self._tables]

    @contextmanager
    def one_call(self, parameters: list[Any]) -> Iterator[None]:
        """It sees them as before the step, and only these parameters. All calls' changes remain."""
        for table, before in zip(self._tables, self._before, strict=True):
            for key in _numbers(table).keys() - before.keys():
                del table[key]
            _assign(table, before)
        wanted, groups = set(map(id, parameters)), (t for t in self._tables if "params" in t)
        try:
            with swapped(
                [(g, "params", [p for p in g["params"] if id(p) in wanted]) for g in groups]
            ):
                yield
        finally:
            for table, before, changes in zip(
                self._tables, self._before, self._changes, strict=True
            ):
                changes |= {k: v for k, v in _numbers(table).items() if before.get(k) != v}
                _assign(table, changes)


def _numbers(table: dict[str, Any]) -> dict[str, Any]:
    scalars = {k: v.clone() for k, v in table.items() if torch.is_tensor(v) and v.numel() == 1}
    return scalars | {key: value for key, value in table.items() if isinstance(value, int | float)}


def _assign(table: dict[str, Any], numbers: dict[str, Any]) -> None:
    for key, value in numbers.items():
        if isinstance(value, Tensor) and isinstance(table.get(key), Tensor):
            table[key].copy_(value)
        else:
            table[key] = value.clone() if isinstance(value, Tensor) else value
