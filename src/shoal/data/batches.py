"""Batches: any nest of tensors, and the weight of a mean taken over one."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoal.comm.lane import read_later
from shoal.errors import ShoalError, listing
from shoal.geometry import even_bounds

IGNORED_LABEL = -100
_FINGERPRINTED = 1 << 16  # elements of each column


def map_columns(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to all that has a row for each sample: tensors, arrays, lists of text."""
    if isinstance(nest, Tensor | np.ndarray):
        return function(nest)
    if isinstance(nest, Mapping):
        mapped = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        mapped.update({key: map_columns(function, value) for key, value in nest.items()})
        return mapped
    if isinstance(nest, list | tuple):
        if nest and all(isinstance(each, str | bytes) for each in nest):
            return function(nest)
        items = [map_columns(function, each) for each in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(record, field.name, map_columns(function, getattr(nest, field.name)))
        return record
    return nest


def columns_of(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(found.append, batch)
    return [column for column in found if getattr(column, "ndim", 1)]


def count_rows(batch: Any) -> int:
    lengths = list(dict.fromkeys(len(column) for column in columns_of(batch)))
    if len(lengths) != 1:
        found = f"have first dimensions {listing(lengths)}" if lengths else "are missing"
        raise ShoalError(
            f"Cannot count the batch's rows: its tensors {found}. Pass an iterator of ready "
            "micro-batches, and return (mean, weight) from the loss or metric."
        )
    return lengths[0]


def take_rows(batch: Any, rows: slice) -> Any:
    return map_columns(lambda each: each[rows] if getattr(each, "ndim", 1) else each, batch)


def split(batch: Any, count: int) -> Iterator[Any]:
    """The micro-batches that hold any rows."""
    if isinstance(batch, Iterator):
        parts: Iterator[Any] = batch
    elif count == 1:
        parts = iter([batch])
    else:
        bounds = even_bounds(count_rows(batch), count)
        parts = (take_rows(batch, slice(*pair)) for pair in pairwise(bounds))
    return (part for part in parts if not is_empty(part))


def marking_last(micro_batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    current = next(micro_batches, None)
    while current is not None:
        following = next(micro_batches, None)
        yield current, following is None
        current = following


def is_empty(batch: Any) -> bool:
    return batch is None or {len(column) for column in columns_of(batch)} == {0}


def to_device(batch: Any, device: torch.device) -> Any:
    def move(column: Any) -> Any:
        is_tensor = isinstance(column, Tensor)
        return column.to(device, non_blocking=device.type != "cpu") if is_tensor else column

    return map_columns(move, batch)


def fingerprint(batch: Any) -> int:
    """Tells batches apart by their shapes and by a sample of their values."""
    digest = xxhash.xxh3_64()
    for column in columns_of(batch):
        if isinstance(column, Tensor) and column.layout == torch.strided and not column.is_nested:
            sample = column.detach().reshape(-1)[:: column.numel() // _FINGERPRINTED | 1]
            digest.update(repr(column.shape).encode())
            digest.update(sample.cpu().clone().view(torch.uint8).numpy().data)
        elif isinstance(column, np.ndarray) and not column.dtype.hasobject:
            digest.update(column.tobytes())
        else:
            digest.update(repr(column).encode())
    return digest.intdigest()


def weigher(batch: Any) -> Callable[[Any], tuple[Any, float]]:
    """Gives the mean and its weight, from what a loss or metric returns for `batch`.

    Made before the forward pass, it has its answers from a device by the time they are needed.
    """
    tensors = (column for column in columns_of(batch) if isinstance(column, Tensor))
    integers = [c for c in tensors if c.dtype in (torch.int64, torch.int32)]
    early = [read_later((each == IGNORED_LABEL).any()) for each in integers if not each.is_cpu]

    def weigh(returned: Any) -> tuple[Any, float]:
        if isinstance(returned, tuple) and len(returned) == 2:
            return returned[0], check_weight(returned[1])
        on_host = ((each == IGNORED_LABEL).any() for each in integers if each.is_cpu)
        if any(on_host) or any(read() for read in early):
            raise ShoalError(
                f"The batch holds ignored labels ({IGNORED_LABEL}), so a bare mean cannot be "
                "weighted by rows. Return (mean, number of labels that count), or use shoal.losses."
            )
        return returned, float(count_rows(batch))

    return weigh


def sent_ahead(weight: Tensor) -> Tensor:
    """A weight that is on its way to the host, so that reading it will not stall the device."""
    if not weight.is_cpu:
        vars(weight)["_on_host"] = read_later(weight), weight._version
    return weight


def _number(weight: Tensor) -> float:
    read, version = vars(weight).get("_on_host", (None, None))
    return float(read() if read and version == weight._version else weight.detach())


def check_weight(weight: Any) -> float:
    single = weight.numel() == 1 if isinstance(weight, Tensor) else np.isscalar(weight)
    if single and not isinstance(weight, str | bytes):
        value = _number(weight) if isinstance(weight, Tensor) else float(weight)
        if 0 <= value < math.inf:
            return value
    shown = repr(weight) if single else f"a {type(weight).__name__} of other than one element"
    raise ShoalError(f"A weight must be one finite number, 0 or more, not {shown}.")
