"""Random numbers that follow from a seed, a name and an index, and so from no layout."""

import torch
import xxhash
from torch import Tensor

# SplitMix64's (Steele, Lea and Flood, 2014), as signed numbers.
_STEP, _FIRST, _SECOND = (
    each - (1 << 64) for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
HASH_BITS = 63


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & ((1 << (64 - places)) - 1)  # with zeros coming in, not the sign


def hashes(salt: str, indices: Tensor) -> Tensor:
    bits = indices * _STEP + (xxhash.xxh3_64_intdigest(salt.encode()) >> 1)
    bits = (bits ^ _shifted(bits, 30)) * _FIRST
    bits = (bits ^ _shifted(bits, 27)) * _SECOND
    return _shifted(bits ^ _shifted(bits, 31), 64 - HASH_BITS)


def uniform(salt: str, indices: Tensor) -> Tensor:
    """Strictly between 0 and 1."""
    return ((hashes(salt, indices) >> (HASH_BITS - 23)).float() + 0.5) / (1 << 23)


def normal(salt: str, indices: Tensor) -> Tensor:
    return torch.special.ndtri(uniform(salt, indices).double()).float()
