"""The exact k-th smallest of values that are spread over the ranks' shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.engine import Shard
from shoal.sparse.hashing import HASH_BITS, hashes

_DIGIT = 11  # bits that each exchange settles


@dataclass(frozen=True)
class Cutoff:
    """Keeps what is above `value`, and of what equals it, those whose hash is above `tie`."""

    value: float
    tie: int | None  # None keeps none of them
    seed: int

    def keeps(self, values: Tensor, name: str, indices: Callable[[], Tensor]) -> Tensor:
        kept = values > self.value
        if self.tie is not None:
            equal = values == self.value
            kept[equal] = _tie_breaks(self.seed, name, indices()[equal]) > self.tie
        return kept


def find_cutoff(shards: Sequence[Shard], values: Sequence[Tensor], drop: int, seed: int) -> Cutoff:
    """The one that leaves out exactly the `drop` smallest fp32 values. All ranks call it."""
    if drop == 0:
        return Cutoff(-torch.inf, -1, seed)
    counted = [(shard, each) for shard, each in zip(shards, values, strict=True) if shard.counts]
    total, nothing = shards[0].total, values[0].new_empty(0, dtype=torch.int64)
    keys = torch.cat([_ordered(each) for _, each in counted] or [nothing])
    key, drop, equal = _kth_smallest(keys, drop, 32, total)
    value = _from_ordered(key)
    if drop == equal:
        return Cutoff(value, None, seed)
    ties = [_tie_breaks(seed, s.name, s.indices()[each == value]) for s, each in counted]
    return Cutoff(
        value, _kth_smallest(torch.cat(ties or [nothing]), drop, HASH_BITS, total)[0], seed
    )


def _tie_breaks(seed: int, name: str, indices: Tensor) -> Tensor:
    return hashes(f"{seed} ties {name}", indices)


def _ordered(values: Tensor) -> Tensor:
    """Whole numbers of 32 bits, in the order of the values. Adding 0 turns -0 into 0."""
    bits = (values + 0.0).view(torch.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() + (1 << 31)


def _from_ordered(key: int) -> float:
    bits = key - (1 << 31)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    return torch.tensor(bits, dtype=torch.int32, device="cpu").view(torch.float32).item()


def _kth_smallest(
    keys: Tensor, k: int, bits: int, total: Callable[[Tensor], Tensor]
) -> tuple[int, int, int]:
    """The key, the place of the k-th among those that equal it, and their number.

    The ranks add up histograms of one digit after another, from the highest.
    """
    found = equal = 0
    for shift in reversed(range(0, bits, _DIGIT)):
        digits = (keys >> shift) & ((1 << _DIGIT) - 1)
        counts = total(torch.bincount(digits, minlength=1 << _DIGIT)).cpu()
        digit = int(torch.searchsorted(counts.cumsum(0), k))
        k, equal = k - int(counts[:digit].sum()), int(counts[digit])
        found, keys = found | digit << shift, keys[digits == digit]
    return found, k, equal
