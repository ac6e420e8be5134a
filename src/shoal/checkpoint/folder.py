"""A folder of checkpoints: their names, their manifests, and the order in which they come and go.

A checkpoint's directory holds `unfinished` from its first moment. That file becomes the manifest
by one rename, and the manifest becomes it again before anything is deleted. So whenever a job is
killed, each directory is either whole or plainly marked.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.checkpoint.files import checksum, sync_folder, write_durably
from shoal.errors import CheckpointError

FORMAT, VERSION = "shoal-checkpoint", 1
MANIFEST, UNFINISHED = "manifest.json", "shoal-unfinished"
_CHECKPOINT = re.compile(r"([0-9]{6,})-step-[0-9]+")
_FROZEN = re.compile(r"([0-9]{6,})-frozen")
_SHARD = re.compile(r"shoal-[0-9]{5,}\.safetensors")

Manifest = dict[str, Any]


def shard_name(rank: int) -> str:
    return f"shoal-{rank:05d}.safetensors"


def frozen_name(checkpoint: Path) -> str:
    return f"{checkpoint.name.partition('-')[0]}-frozen"


def _numbered(root: Path, pattern: re.Pattern[str]) -> dict[Path, int]:
    entries = root.iterdir() if root.is_dir() else ()
    found = {path: int(match[1]) for path in entries if (match := pattern.fullmatch(path.name))}
    return {path: found[path] for path in sorted(found, key=found.__getitem__) if path.is_dir()}


def _shards(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if _SHARD.fullmatch(path.name)]


def is_checkpoint(directory: Path) -> bool:
    """Whole or damaged, but not one that was never finished."""
    if not directory.is_dir() or (directory / UNFINISHED).exists():
        return False
    named = _CHECKPOINT.fullmatch(directory.name) and (directory / MANIFEST).exists()
    return bool(named or _shards(directory))


def checkpoints(root: Path) -> list[Path]:
    """From the oldest to the newest, in the order in which they were saved."""
    return [path for path in _numbered(root, _CHECKPOINT) if is_checkpoint(path)]


def newest(path: Path) -> Path | None:
    """`path` is one checkpoint, or a folder of them."""
    return path if is_checkpoint(path) else next(reversed(checkpoints(path)), None)


def begin(root: Path, steps: int) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    if is_checkpoint(root):
        raise CheckpointError(f"{root} is one checkpoint; save to the folder that holds it.")
    serials = [*_numbered(root, _CHECKPOINT).values(), *_numbered(root, _FROZEN).values()]
    directory = root / f"{max(serials, default=0) + 1:06d}-step-{steps}"
    directory.mkdir()
    (directory / UNFINISHED).touch()
    return directory


def _canonical(manifest: Manifest) -> bytes:
    return json.dumps(manifest, separators=(",", ":")).encode()


def publish(directory: Path, manifest: Manifest) -> None:
    files = [locate(directory, name) for name in files_of(manifest)]
    if missing := [file for file in files if not file.is_file()]:
        raise CheckpointError(f"Rank 0 cannot see {missing[0]}; all ranks must share the folder.")
    manifest = {"format": FORMAT, "version": VERSION, **manifest}
    sealed = _canonical(manifest | {"checksum": checksum(_canonical(manifest))})
    write_durably(directory / UNFINISHED, [sealed])
    for parent in {file.parent for file in files} | {directory, *directory.parents[:2]}:
        with suppress(PermissionError):  # a parent that this user may enter but not list
            sync_folder(parent)
    (directory / UNFINISHED).rename(directory / MANIFEST)
    sync_folder(directory)


def read_manifest(directory: Path) -> Manifest:
    """Raises OSError or ValueError if it is damaged."""
    manifest = json.loads((directory / MANIFEST).read_bytes())
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{MANIFEST} is not Shoal's")
    if manifest.pop("checksum", None) != checksum(_canonical(manifest)):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    if manifest["version"] > VERSION:
        raise CheckpointError(
            f"{directory} has format version {manifest['version']}; upgrade Shoal."
        )
    return manifest


def files_of(manifest: Manifest) -> set[str]:
    return {piece["file"] for entry in manifest["tensors"].values() for piece in entry["pieces"]}


def locate(directory: Path, name: str) -> Path:
    """A file of this checkpoint, or one of frozen weights beside it. Never any other."""
    parent, _, shard = name.rpartition("/")
    path = directory.parent / name if parent else directory / name
    valid = _SHARD.fullmatch(shard) and (name == shard or _FROZEN.fullmatch(parent))
    if not valid or not path.resolve().is_relative_to(directory.parent.resolve()):
        raise CheckpointError(f"The manifest of {directory} points outside its folder: {name!r}.")
    return path


def discard(directory: Path) -> None:
    """Only the files that Shoal wrote. Anything else keeps the directory in place."""
    if directory.is_symlink():
        return
    if not (directory / UNFINISHED).exists():
        (directory / MANIFEST).rename(directory / UNFINISHED)
        sync_folder(directory)
    for file in (*_shards(directory), directory / UNFINISHED):
        file.unlink()
    with suppress(OSError):
        directory.rmdir()


def tidy(current: Path, keep: int | None) -> None:
    """Once `current` is durable: drop older ones beyond `keep`, and what killed saves left."""
    root, serial = current.parent, int(current.name.partition("-")[0])
    older = [path for path, number in _numbered(root, _CHECKPOINT).items() if number < serial]
    whole = [path for path in older if is_checkpoint(path)]
    surplus = whole[: max(len(whole) + 1 - keep, 0)] if keep else []
    for path in older:
        if (path / UNFINISHED).exists() or (path in surplus and _is_readable(path)):
            discard(path)
    if frozen := [path for path, number in _numbered(root, _FROZEN).items() if number < serial]:
        # Renamed and copied checkpoints count too. If one is unreadable, it might need any file.
        kept = [path for path in root.iterdir() if (path / MANIFEST).exists() and _shards(path)]
        if all(map(_is_readable, kept)):
            needed = {name for path in kept for name in files_of(read_manifest(path))}
            for path in frozen:
                _drop_unneeded(path, needed)


def _drop_unneeded(frozen: Path, needed: set[str]) -> None:
    if not frozen.is_symlink():
        for file in _shards(frozen):
            if f"{frozen.name}/{file.name}" not in needed:
                file.unlink()
        with suppress(OSError):
            frozen.rmdir()


def _is_readable(directory: Path) -> bool:
    with suppress(OSError, ValueError, CheckpointError):
        return bool(read_manifest(directory))
    return False


def abandon(directory: Path) -> None:
    """Remove a checkpoint that failed, and the frozen weights that only it would have used."""
    if (directory / UNFINISHED).exists():
        discard(directory)
        _drop_unneeded(directory.parent / frozen_name(directory), needed=set())
