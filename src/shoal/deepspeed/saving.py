"""DeepSpeed's folder of tags, in which each tag is a folder of Shoal's checkpoints."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shoal.checkpoint.files import Content, header, in_file_order, raw, replace_files
from shoal.checkpoint.folder import tagged
from shoal.engine import Engine

Folder = str | PathLike[str]


def save_tag(
    engine: Engine, root: Folder, tag: str, extra: Mapping[str, Any], latest: bool, frozen: bool
) -> None:
    """A tag stands for one moment, so SIGTERM must not save over it."""
    directory = tagged(Path(root).expanduser(), tag)
    engine.save(directory, extra, keep=1, frozen=frozen, on_sigterm=False).result()
    if latest and engine.rank == 0:
        replace_files(Path(root).expanduser(), {"latest": [tag.encode()]})
    engine.barrier()


def save_state(state: dict[str, torch.Tensor], path: Path) -> None:
    """With `torch.save`, as DeepSpeed does, unless the name promises safetensors."""
    content: Content = partial(torch.save, state)
    if path.suffix == ".safetensors":
        forms = in_file_order({name: (each.dtype, each.shape) for name, each in state.items()})
        content = chain([header(forms)], (raw(state[name]) for name in forms))
    replace_files(path.parent, {path.name: content})


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.detach().to(device, copy=True), item)
