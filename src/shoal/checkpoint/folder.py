"""A folder of checkpoints: their names, their manifests, and the order in which they come and go.

A checkpoint's directory holds UNFINISHED from its first moment. That file becomes the manifest
by one rename, and the manifest becomes it again before anything is deleted. So whenever a job is
killed, each directory is either whole or plainly marked.
"""

import json
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.checkpoint.files import checksum, sync_folder, write_durably
from shoal.errors import CheckpointError

FORMAT, VERSION = "shoal-checkpoint", 1
MANIFEST, UNFINISHED = "manifest.json", "shoal-unfinished"
CHECKPOINT = re.compile(r"([0-9]{6,})-step-[0-9]+")
_FROZEN = re.compile(r"([0-9]{6,})-frozen")
_SEAL = b'{"checksum":"%s",'  # the same in every version
_SEAL_LENGTH = len(_SEAL % bytes(16))
SHARD = re.compile(r"shoal-[0-9]{5,}\.safetensors")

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
    return [path for path in directory.iterdir() if SHARD.fullmatch(path.name)]


def is_checkpoint(directory: Path) -> bool:
    """Whole or damaged, but not one that was never finished."""
    if (
        not directory.is_dir()
        or (directory / UNFINISHED).exists()
        or _FROZEN.fullmatch(directory.name)
    ):
        return False
    named = CHECKPOINT.fullmatch(directory.name) and (directory / MANIFEST).exists()
    return bool(named or _shards(directory))


def checkpoints(root: Path) -> list[Path]:
    """From the oldest to the newest, in the order in which they were saved."""
    return [path for path in _numbered(root, CHECKPOINT) if is_checkpoint(path)]


def newest(path: Path) -> Path | None:
    """`path` is one checkpoint, a folder of them, or DeepSpeed's folder of such folders."""
    if is_checkpoint(path):
        return path
    return next(reversed(checkpoints(path) or checkpoints(latest_in(path) or path)), None)


def latest_in(root: Path) -> Path | None:
    if not (root / "latest").is_file():
        return None
    return tagged(root, (root / "latest").read_text("utf-8-sig", "replace").strip())


def tagged(root: Path, tag: str) -> Path:
    if not tag or not (root / tag).resolve().is_relative_to(root.resolve()):
        raise CheckpointError(f"The tag {tag!r} names no folder inside {root}.")
    return root / tag


def begin(root: Path, steps: int) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    if is_checkpoint(root):
        raise CheckpointError(f"{root} is one checkpoint; save to the folder that holds it.")
    serials = [*_numbered(root, CHECKPOINT).values(), *_numbered(root, _FROZEN).values()]
    for path in _numbered(root, CHECKPOINT):
        abandon(path)  # what a killed save left may be what fills the disk
    directory = root / f"{max(serials, default=0) + 1:06d}-step-{steps}"
    directory.mkdir()
    (directory / UNFINISHED).touch()
    return directory


def seal(manifest: Manifest) -> bytes:
    """The checksum comes first, at a fixed place, and covers the bytes after it."""
    rest = json.dumps(manifest, separators=(",", ":")).encode()[1:]
    return _SEAL % checksum(rest).encode() + rest


def publish(directory: Path, manifest: Manifest) -> None:
    files = [locate(directory, name) for name in files_of(manifest["tensors"].values())]
    if missing := [file for file in files if not file.is_file()]:
        raise CheckpointError(f"Rank 0 cannot see {missing[0]}; all ranks must share the folder.")
    write_durably(
        directory / UNFINISHED, [seal({"format": FORMAT, "version": VERSION, **manifest})]
    )
    for parent in {file.parent for file in files} | {directory, *directory.parents[:2]}:
        with suppress(PermissionError):  # a parent that this user may enter but not list
            sync_folder(parent)
    (directory / UNFINISHED).rename(directory / MANIFEST)
    sync_folder(directory)


def read_manifest(directory: Path) -> Manifest:
    """Raises OSError or ValueError if it is damaged."""
    content = (directory / MANIFEST).read_bytes()
    manifest = json.loads(content)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("it is not Shoal's")
    expected = _SEAL % checksum(content[_SEAL_LENGTH:]).encode()
    if not content.startswith(expected):
        raise ValueError("it does not match its checksum")
    if manifest["version"] > VERSION:
        raise CheckpointError(
            f"{directory} has format version {manifest['version']}; upgrade Shoal."
        )
    del manifest["checksum"]
    return manifest


def files_of(entries: Iterable[dict[str, Any]]) -> set[str]:
    """The files that hold these entries of a manifest's "tensors"."""
    return {piece["file"] for entry in entries for piece in entry["pieces"]}


def stored_names(model: dict[str, Any]) -> dict[str, str]:
    """For each name in a manifest's "model", ties included, the one its tensor is saved under."""
    tensors = model["parameters"] | model["buffers"]
    return {alias: name for name, aliases in tensors.items() for alias in (name, *aliases)}


def exported_names(model: dict[str, Any]) -> dict[str, str]:
    """Like `stored_names`, less the parameters that serve training alone."""
    left_out = set(model.get("not_exported", ()))
    return {alias: name for alias, name in stored_names(model).items() if name not in left_out}


def _manifest_if_readable(directory: Path) -> Manifest:
    with suppress(OSError, ValueError, CheckpointError):
        return read_manifest(directory)
    return {}


def files_needed_by(directory: Path) -> set[str] | None:
    """None if its manifest cannot be read."""
    manifest = _manifest_if_readable(directory)
    return files_of(manifest["tensors"].values()) if manifest else None


def locate(directory: Path, name: str) -> Path:
    """A file of this checkpoint, or one of frozen weights beside it. Never any other."""
    parent, _, shard = name.rpartition("/")
    path = directory.parent / name if parent else directory / name
    valid = SHARD.fullmatch(shard) and (name == shard or _FROZEN.fullmatch(parent))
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


def tidy(current: Path, keep: int | None, passed_over: Container[Path]) -> None:
    """Once `current` is durable: drop older ones beyond `keep`, and frozen files that none needs.

    Only this run's go, so a script that forgot to resume destroys nothing. Those that the run
    passed over when it resumed may be damaged, so they do not count as kept.
    """
    root = current.parent
    if keep:
        runs = {path: _manifest_if_readable(path).get("run") for path in checkpoints(root)}
        ours = [path for path in runs if runs[path] == runs[current]]
        counted = [path for path in ours[: ours.index(current) + 1] if path not in passed_over]
        for path in ours[: ours.index(counted[-keep:][0])]:
            discard(path)
    _drop_unneeded_frozen(root)


def _drop_unneeded_frozen(root: Path) -> None:
    directories = [path for path in _numbered(root, _FROZEN) if not path.is_symlink()]
    # Renamed and copied checkpoints count too. If one is unreadable, it might need any file.
    others = (path for path in root.iterdir() if directories)
    needs = [files_needed_by(path) for path in others if is_checkpoint(path)]
    for directory in directories if None not in needs else ():
        for file in _shards(directory):
            if not any(f"{directory.name}/{file.name}" in each for each in needs if each):
                file.unlink()
        with suppress(OSError):
            directory.rmdir()


def abandon(directory: Path) -> None:
    """Remove a checkpoint if it is unfinished, and the frozen weights that only it would use."""
    if (directory / UNFINISHED).exists():
        discard(directory)
        _drop_unneeded_frozen(directory.parent)


def stamp(path: Path) -> tuple[int, int] | None:
    """Changes when the file does."""
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None
