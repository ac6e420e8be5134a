"""Weights from safetensors files that are not a checkpoint: an export, or a Hugging Face model."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shoal.checkpoint import huggingface
from shoal.checkpoint.reader import Copy
from shoal.errors import CheckpointError


def weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if not (index := path / "model.safetensors.index.json").is_file():
        return []
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"Cannot read {index}: {error!r}") from None
    if any(Path(name).name != name for name in names):
        raise CheckpointError(f"{index} points outside its folder.")
    return [path / name for name in names]


class WeightsFile:
    """`shapes` has the stored tensors under the model's names, wherever they have one."""

    def __init__(self, paths: list[Path], model: nn.Module, names: list[str]) -> None:
        self._stored: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                pickled = path.suffix in (".pt", ".pth", ".bin")
                hint = (
                    " For torch's own files, use model.load_state_dict(torch.load(...))." * pickled
                )
                raise CheckpointError(
                    f"Cannot read {path} as safetensors: {error}.{hint}"
                ) from None
            self._stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        self._makers: dict[str, Any] = {}
        self.not_needed: set[str] = set()
        base = huggingface.base_of(model)
        if base is not None and not self._stored.keys() <= set(names):
            huggingface.check_adapter_is_independent(model)
            theirs = {name: huggingface.base_name(model, name) for name in names}
            self.not_needed = {name for name in names if theirs[name] is None}
            wanted = {name: True for name in theirs.values() if name}
            stored, makers = huggingface.translate(base, self._stored, wanted)
            self._stored = {key: value for key, value in stored.items() if key not in wanted}
            self._stored |= {name: stored[key] for name, key in theirs.items() if key in stored}
            self._makers = {name: makers[key] for name, key in theirs.items() if key in makers}
        self.shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(self._makers)
        self.shapes |= {name: tuple(value.get_shape()) for name, value in self._stored.items()}

    def copies(
        self, name: str, shape: Sequence[int], boxes: list[tuple[Any, Tensor]]
    ) -> Iterator[Copy]:
        """Only the boxes are read, unless Transformers has to convert the tensor."""
        if not boxes:
            return
        whole = self._stored[name] if name in self._stored else self._makers[name]()
        if isinstance(whole, Tensor) and whole.shape != tuple(shape):
            raise CheckpointError(f"{name} is {tuple(whole.shape)} there, and {tuple(shape)} here.")
        for start, box in boxes:
            window = tuple(
                slice(at, at + length) for at, length in zip(start, box.shape, strict=True)
            )
            yield box, whole[window or ...]
