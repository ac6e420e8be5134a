"""Reads any box of any tensor of a checkpoint, whatever boxes it was saved in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.checkpoint import folder
from shoal.checkpoint.codec import decode, dtype_named
from shoal.checkpoint.files import Form, checksum, raw
from shoal.errors import CheckpointError
from shoal.geometry import overlap

Copy = tuple[Tensor, Tensor]  # a destination, and the verified values for it


class Checkpoint:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._files: dict[str, Any] = {}
        self._verified: set[tuple[str, str]] = set()
        try:
            self.manifest = folder.read_manifest(self.directory)
        except (OSError, ValueError) as error:
            raise self._damaged(f"{folder.MANIFEST}: {error}") from None
        self.paths = {
            name: folder.locate(self.directory, name)
            for name in folder.files_of(self.manifest["tensors"].values())
        }

    @classmethod
    def newest_in(cls, path: Path) -> "Checkpoint":
        if (directory := folder.newest(path)) is None:
            raise CheckpointError(f"There is no checkpoint in {path}.")
        return cls(directory)

    def left_out(self, frozen: Iterable[str]) -> set[str]:
        """The weights that it lacks on purpose, given those that are frozen in the model."""
        listed = self.manifest["model"].get("left_out", ())
        return set(frozen if listed is None else listed)

    def form(self, name: str) -> Form:
        entry = self.manifest["tensors"][name]
        return dtype_named(entry["dtype"]), tuple(entry["shape"])

    def copies(self, name: str, start: Sequence[int], box: Tensor) -> Iterator[Copy]:
        """What fills `box`, whose corner is at `start`. Nothing is written yet."""
        missing = box.numel()
        for piece in self.manifest["tensors"][name]["pieces"]:
            if common := overlap(start, box.shape, piece["start"], piece["shape"]):
                missing -= box[common[0]].numel()
                yield box[common[0]], self._values(name, piece)[common[1]]
        if missing:
            raise self._damaged(f"parts of {name} are missing")

    def read(self, name: str) -> Tensor:
        dtype, shape = self.form(name)
        whole = torch.empty(shape, dtype=dtype, device="cpu")
        for destination, values in self.copies(name, [0] * len(shape), whole):
            destination.copy_(values)
        return whole

    def decode(self, value: Any, fetch: Callable[[str], Tensor] | None = None) -> Any:
        return decode(value, fetch or self.read)

    def verify(self) -> None:
        for name, entry in self.manifest["tensors"].items():
            for piece in entry["pieces"]:
                self._values(name, piece)

    def _values(self, name: str, piece: dict[str, Any]) -> Tensor:
        file, key = piece["file"], piece["key"]
        try:
            if file not in self._files:
                self._files[file] = safe_open(self.paths[file], "pt")
            values: Tensor = self._files[file].get_tensor(key)  # mapped, not copied
        except (OSError, SafetensorError) as error:
            raise self._damaged(f"{file}: {error}", file) from None
        if (file, key) not in self._verified:
            as_listed = values.dtype == self.form(name)[0] and list(values.shape) == piece["shape"]
            if not as_listed or checksum(raw(values)) != piece["xxh3"]:
                raise self._damaged(f"{name} in {file} does not match its checksum", file)
            self._verified.add((file, key))
        return values

    def _damaged(self, cause: str, file: str = "") -> CheckpointError:
        others = folder.checkpoints(self.directory.parent)
        earlier = others[: others.index(self.directory)] if self.directory in others else []
        if "/" in file:  # frozen weights, which earlier checkpoints may share
            earlier = [
                path for path in earlier if file not in (folder.files_needed_by(path) or [file])
            ]
        remedy = f"Load the one before it: engine.load({str(earlier[-1])!r})." if earlier else ""
        return CheckpointError(
            f"The checkpoint {self.directory} is damaged ({cause}). "
            + (remedy or "The folder has no earlier one that is whole.")
        )
