"""Opens `torch.save` files without running their code: each unknown name gets an inert class."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from shoal.errors import CheckpointError


class Inert:
    """Keeps what it was built with, and does nothing."""

    def __new__(cls, *arguments: Any) -> "Inert":
        (inert := super().__new__(cls)).arguments = arguments  # type: ignore[attr-defined]
        return inert

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_in(name: str) -> Any:
    """The unpickler fills only plain dicts and lists."""
    if name in ("collections.defaultdict", "collections.deque"):
        return lambda *_: {} if name.endswith("dict") else []
    return type("Inert", (Inert,), {})


def read_pickle(path: Path) -> dict[str, Any]:
    """Its tensors are mapped, not read."""
    try:
        names = get_unsafe_globals_in_checkpoint(path)
        with safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        # Torch's own message begins by suggesting an unsafe load.
        cause = str(error.__context__ or error).strip().splitlines()[0]
        raise CheckpointError(f"Cannot read {path} without running its code: {cause}") from None
    except (OSError, RuntimeError, ValueError, EOFError) as error:
        raise CheckpointError(f"{path} is missing or damaged: {error}") from None
