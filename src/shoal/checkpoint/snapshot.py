"""One rank's part of a checkpoint: copied while training waits, and written while it goes on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint import files, folder
from shoal.checkpoint.codec import dtype_name, encode
from shoal.errors import CheckpointError
from shoal.geometry import round_up

_LARGEST_PIECE = 32 << 20  # bytes; a reader must verify a whole piece to use any of it


class Staging:
    """Memory for snapshots. It is kept, since fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, size: int) -> Tensor:
        if size > len(self._bytes):
            self._bytes = self._bytes.new_empty(size)
        return self._bytes


@dataclass
class _Piece:
    values: Tensor
    entry: dict[str, Any]  # in the manifest


class Snapshot:
    def __init__(self, directory: Path, rank: int) -> None:
        self.directory = directory
        self.fragment: folder.Manifest = {"tensors": {}}  # merged with the other ranks' at the end
        self._own_file = folder.shard_name(rank)
        self._frozen_file = f"{folder.frozen_name(directory)}/{self._own_file}"
        self._pieces: dict[str, dict[str, _Piece]] = {self._own_file: {}}

    def add(
        self,
        name: str,
        form: files.Form,
        boxes: Sequence[tuple[Sequence[int], Tensor]],
        frozen: bool = False,
    ) -> None:
        """This rank's boxes of a tensor: each one's corner, and its values."""
        listed: list[dict[str, Any]] = []
        entry = {"dtype": dtype_name(form[0]), "shape": list(form[1]), "pieces": listed}
        self.fragment["tensors"][name] = entry
        file = self._frozen_file if frozen else self._own_file
        for start, values in (piece for box in boxes for piece in _cut(*box)):
            key = name if values.shape == tuple(form[1]) else f"{name}@{','.join(map(str, start))}"
            listed.append({"file": file, "key": key, "start": start, "shape": list(values.shape)})
            self._pieces.setdefault(file, {})[key] = _Piece(values, listed[-1])

    def add_whole(self, name: str, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_meta:
            raise CheckpointError(f"Cannot save {name}, which is not a dense tensor with values.")
        self.add(name, (tensor.dtype, tensor.shape), [([0] * tensor.dim(), tensor.detach())])

    def encode(
        self, value: Any, path: str, store: Callable[[str, Tensor], None] | None = None
    ) -> Any:
        return encode(value, path, store or self.add_whole)

    @torch.no_grad()
    def take(self, staging: Staging, leave: Callable[[Tensor], bool]) -> None:
        """Copy the tensors, so that training can go on."""
        pieces = [p for file in self._pieces.values() for p in file.values() if not leave(p.values)]
        sizes = [round_up(piece.values.nbytes, 64) for piece in pieces]
        memory = staging.take(sum(sizes))[: sum(sizes)]
        for piece, room in zip(pieces, memory.split(sizes), strict=False):
            values = piece.values
            piece.values = room[: values.nbytes].view(values.dtype).view(values.shape).copy_(values)

    def write(self) -> None:
        for name, pieces in self._pieces.items():
            path = folder.locate(self.directory, name)
            if name == self._frozen_file:
                path.parent.mkdir(exist_ok=True)
            files.write_durably(path, _contents(pieces))
            files.sync_folder(path.parent)
        self._pieces = {}


def _cut(start: Sequence[int], values: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    if 0 < values.nbytes <= _LARGEST_PIECE:
        yield list(start), values
    elif values.nbytes:
        axis = next(axis for axis, length in enumerate(values.shape) if length > 1)
        step = max(_LARGEST_PIECE * values.shape[axis] // values.nbytes, 1)
        for index, part in enumerate(values.split(step, axis)):
            yield from _cut([*start[:axis], start[axis] + index * step, *start[axis + 1 :]], part)


def _contents(pieces: dict[str, _Piece]) -> Iterator[bytes | memoryview]:
    forms = files.in_file_order({k: (p.values.dtype, p.values.shape) for k, p in pieces.items()})
    yield files.header(forms)
    for key in forms:
        content = files.raw(pieces[key].values)
        pieces[key].entry["xxh3"] = files.checksum(content)
        yield content


def merge(fragments: list[folder.Manifest]) -> folder.Manifest:
    """Rank 0's fragment, with the tensors and the state that only the others have."""
    manifest, *others = fragments
    for fragment in others:
        for name, entry in fragment["tensors"].items():
            merged = manifest["tensors"].setdefault(name, entry | {"pieces": []})
            merged["pieces"] += entry["pieces"]
        for ours, theirs in zip(manifest["optimizers"], fragment["optimizers"], strict=True):
            ours["state"] = theirs["state"] | ours["state"]
        manifest["model"]["extra_state"] |= fragment["model"]["extra_state"]
        manifest["random"] += fragment["random"]
    for name, entry in manifest["tensors"].items():
        if sum(math.prod(piece["shape"]) for piece in entry["pieces"]) != math.prod(entry["shape"]):
            raise CheckpointError(f"The ranks' pieces of {name} do not add up to it.")
    return manifest
