"""Writes weights for use elsewhere, one tensor at a time."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.checkpoint import files
from shoal.checkpoint.folder import SHARD, exported_names
from shoal.checkpoint.reader import Checkpoint
from shoal.errors import CheckpointError, listing

LARGEST_SHARD = 5 * 10**9
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_WEIGHT_FILE = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors")
_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".safetensor")
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    """`model` is the manifest's entry of that name: the tensors, and what a folder needs."""

    model: dict[str, Any]
    form: Callable[[str], files.Form]
    read: Callable[[str], Tensor]


def export_checkpoint(checkpoint: Checkpoint, path: Path, dtype: torch.dtype | None) -> None:
    model = checkpoint.manifest["model"]
    source = Source(
        model,
        lambda name: checkpoint.form(f"model/{name}"),
        lambda name: checkpoint.read(f"model/{name}"),
    )
    export(source, path, dtype)


def export(source: Source, path: Path, dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise CheckpointError(f"dtype must be a floating-point torch dtype, not {dtype!r}.")
    names, plan = exported_names(source.model), source.model["folder"]
    single_file = path.suffix == ".safetensors"
    if path.suffix in _OTHER_FORMATS or SHARD.fullmatch(path.name):
        raise CheckpointError(f"Cannot export to {path}; name a .safetensors file or a folder.")
    if not single_file and "refusal" in plan:
        raise CheckpointError(plan["refusal"])
    names = names if single_file else plan.get("names", names)
    lacking = set(source.model.get("left_out") or ())
    if lacking := lacking & set(names.values()) if plan and not single_file else lacking:
        raise CheckpointError(
            f"The checkpoint was saved without {listing(sorted(lacking))}. Load it into the "
            "model, and call engine.export()."
        )
    forms = {}
    for alias, name in names.items():
        stored, shape = source.form(name)
        if name in source.model["parameters"] and stored.is_floating_point:
            stored = dtype or torch.promote_types(stored, torch.float32)
        forms[alias] = stored, shape

    def weights(forms: dict[str, files.Form]) -> Iterator[bytes | memoryview]:
        forms = files.in_file_order(forms)
        values = (_cast(alias, source.read(names[alias]), forms[alias][0]) for alias in forms)
        return chain([files.header(forms)], map(files.raw, values))

    if single_file:
        return files.replace_files(path.parent, {path.name: weights(forms)})
    configs = {name: plan["configs"][name] for name in _CONFIGS if name in plan.get("configs", ())}
    if "config.json" in configs:
        configs["config.json"] = _with_dtype(configs["config.json"], dtype or torch.float32)
    shards = _shards(forms, configs)
    if len(shards) > 1:
        total = sum(map(files.size_of, forms.values()))
        places = {alias: file for file, members in shards.items() for alias in members}
        configs[_INDEX] = {"metadata": {"total_size": total}, "weight_map": places}
    stale = _stale_weights(path, shards) if "adapter_config.json" not in configs else []
    texts = {name: iter([json.dumps(value, indent=2).encode()]) for name, value in configs.items()}
    files.replace_files(path, {name: weights(members) for name, members in shards.items()} | texts)
    for file in stale:
        file.unlink()


def _cast(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    cast = values.to(dtype)
    if dtype == torch.float16 and cast.isinf().sum() > values.isinf().sum():
        raise CheckpointError(f"{name} has values too large for float16; use bfloat16.")
    return cast


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """In the configs of sub-models too."""
    inner = {
        k: _with_dtype(v, dtype) for k, v in config.items() if isinstance(v, dict) and "dtype" in v
    }
    return config | inner | {"dtype": files.dtype_name(dtype)}


def _shards(
    forms: dict[str, files.Form], configs: dict[str, Any]
) -> dict[str, dict[str, files.Form]]:
    if "config.json" not in configs:
        return {"adapter_model.safetensors" if configs else "model.safetensors": forms}
    groups: list[dict[str, files.Form]] = [{}]
    filled = 0
    for name, form in forms.items():
        if filled and filled + files.size_of(form) > LARGEST_SHARD:
            groups.append({})
            filled = 0
        groups[-1][name] = form
        filled += files.size_of(form)
    if len(groups) == 1:
        return {"model.safetensors": forms}
    return {f"model-{n:05d}-of-{len(groups):05d}.safetensors": g for n, g in enumerate(groups, 1)}


def _stale_weights(path: Path, new: dict[str, Any]) -> list[Path]:
    """An earlier export's weights under other names, which a loader might prefer."""
    if (path / "adapter_config.json").exists():
        raise CheckpointError(
            f"{path} holds an adapter, which would be loaded too; use another folder."
        )
    entries = path.iterdir() if path.is_dir() else ()
    stale = [file for file in entries if _WEIGHT_FILE.fullmatch(file.name) and file.name not in new]
    for file in stale:
        with suppress(OSError, SafetensorError):
            if safe_open(file, "pt").metadata() == files.WRITER:
                continue
        raise CheckpointError(f"{file} holds other weights; export to another folder.")
    return stale + [path / _INDEX] * bool(stale and len(new) == 1 and (path / _INDEX).exists())
