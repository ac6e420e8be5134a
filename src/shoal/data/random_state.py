"""The global random generators of one rank: torch's, the device's, Python's and NumPy's."""

import random
from typing import Any

import numpy as np
import torch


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
