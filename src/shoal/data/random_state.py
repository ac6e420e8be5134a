"""The global random generators of one rank: torch's, the device's, Python's and NumPy's."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from shoal.comm.mesh import Mesh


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


def share_generators(mesh: Mesh) -> None:
    """Ranks with one data rank take the first one's state. All ranks must have agreed to this."""
    if mesh.data_size == mesh.size:
        return
    state = random_state(mesh.device)
    listed = [each.tolist() if hasattr(each, "tolist") else each for each in tree_leaves(state)]
    values = iter(json.loads(mesh.from_first_twin(json.dumps(listed).encode())))

    def like(own: Any) -> Any:
        if isinstance(own, torch.Tensor):
            return own.new_tensor(next(values))
        return np.array(next(values), own.dtype) if isinstance(own, np.ndarray) else next(values)

    set_random_state(tree_map(like, state), mesh.device)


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


class OwnDraws:
    """Between `begin` and `end`, ranks whose generators are alike draw different numbers.

    The generator's own seed says whether one is under way, so whoever saves and restores its state,
    as a checkpoint does, saves and restores that too.
    """

    def __init__(self, device: torch.device, rank: int) -> None:
        module = torch.get_device_module(device.type)
        on_cpu = device.type == "cpu"
        self._generator = (
            torch.default_generator if on_cpu else module.default_generators[device.index]
        )
        self._rank, self._seed = rank, -1

    def begin(self) -> None:
        if self._generator.initial_seed() != self._seed:
            self._seed = hash((int(torch.randint(1 << 62, (), device="cpu")), self._rank)) % (
                1 << 63
            )
            self._common = self._generator.get_state()
            self._generator.manual_seed(self._seed)

    def end(self) -> None:
        if self._generator.initial_seed() == self._seed:
            self._generator.set_state(self._common)
