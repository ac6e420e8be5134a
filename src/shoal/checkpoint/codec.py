"""Python values as JSON, with no pickle. What JSON lacks becomes {"$": kind, "value": ...}."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.errors import CheckpointError


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise CheckpointError(f"{name!r} is not a torch dtype, such as float32 or bfloat16.")
    return dtype


def encode(value: Any, path: str, store: Callable[[str, Tensor], None]) -> Any:
    """`store` takes each tensor, under a name made from `path`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if not value.ndim:
            return encode(value.item(), path, store)
        return {"$": "array", "value": encode(torch.from_numpy(value.copy()), path, store)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and (value.dim() or value.is_complex()):
        store(path, value)
        return {"$": "tensor", "value": path}
    if isinstance(value, Tensor):
        return {
            "$": "scalar",
            "value": [encode(value.item(), path, store), dtype_name(value.dtype)],
        }
    if isinstance(value, torch.dtype):
        return {"$": "dtype", "value": dtype_name(value)}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": value.hex()}
    if isinstance(value, list | tuple | set):
        items = [encode(each, f"{path}/{index}", store) for index, each in enumerate(value)]
        kind = "tuple" if isinstance(value, tuple) else "set"
        return items if isinstance(value, list) else {"$": kind, "value": items}
    if isinstance(value, Mapping):
        plain = all(isinstance(key, str) and key != "$" and "/" not in key for key in value)
        if plain and not isinstance(value, Counter):
            return {key: encode(each, f"{path}/{key}", store) for key, each in value.items()}
        pairs = encode([list(pair) for pair in value.items()], path, store)
        return {"$": "counter" if isinstance(value, Counter) else "dict", "value": pairs}
    raise CheckpointError(
        f"Cannot save {path}, a {type(value).__name__}: a checkpoint holds no pickle. Use numbers, "
        "text, tensors, numeric arrays, and lists or dicts of them, such as a state_dict()."
    )


def decode(value: Any, fetch: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(each, fetch) for each in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(each, fetch) for key, each in value.items()}
    builders: dict[str, Callable[[Any], Any]] = {
        "tensor": fetch,
        "array": Tensor.numpy,
        "scalar": lambda pair: torch.tensor(pair[0], dtype=dtype_named(pair[1]), device="cpu"),
        "float": float,
        "dtype": dtype_named,
        "bytes": bytes.fromhex,
        "tuple": tuple,
        "set": set,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
    }
    return builders[value["$"]](decode(value["value"], fetch))
