"""The global random generators of one rank: torch's, the device's, Python's and NumPy's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    state = {
        "cpu": torch.get_rng_state(),
        "python": [version, np.array(words, dtype=np.uint32), spare],
        "numpy": np.random.get_state(legacy=False),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device.type).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device.type).set_rng_state(state[device.type], device)


def listed_random_state(device: torch.device) -> list[Any]:
    """In a form that JSON takes."""
    leaves = tree_leaves(random_state(device))
    return [each.tolist() if hasattr(each, "tolist") else each for each in leaves]


def set_listed_random_state(listed: list[Any], device: torch.device) -> None:
    values = iter(listed)

    def like(own: Any) -> Any:
        if isinstance(own, torch.Tensor):
            return own.new_tensor(next(values))
        return np.array(next(values), own.dtype) if isinstance(own, np.ndarray) else next(values)

    set_random_state(tree_map(like, random_state(device)), device)


def seed_generators(seed: int, device: torch.device) -> None:
    seed %= 1 << 63
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is a hundred times as slow
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(seed)


@contextmanager
def borrowed_generators(device: torch.device) -> Iterator[None]:
    """Afterwards they are as they were."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
