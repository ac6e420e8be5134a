"""Safetensors files, written as a stream and made durable. The library only writes them whole."""

import ctypes
import json
import math
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from shoal.checkpoint.codec import dtype_name
from shoal.errors import CheckpointError

WRITER = {"format": "pt", "writer": "shoal"}
_FLUSH_EVERY = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}

Form = tuple[torch.dtype, Sequence[int]]
Content = Iterable[bytes | memoryview] | Callable[[BinaryIO], None]  # chunks, or their writer


def size_of(form: Form) -> int:
    return math.prod(form[1]) * form[0].itemsize


def in_file_order(forms: dict[str, Form]) -> dict[str, Form]:
    """The widest types first, so that each tensor is aligned with no padding."""
    return dict(sorted(forms.items(), key=lambda item: -item[1][0].itemsize))


def header(forms: dict[str, Form]) -> bytes:
    entries: dict[str, object] = {"__metadata__": WRITER}
    end = 0
    for key, (dtype, shape) in forms.items():
        if dtype_name(dtype) not in _CODES:
            raise CheckpointError(f"Cannot save {key}: safetensors has no {dtype}.")
        span = [end, end := end + size_of((dtype, shape))]
        entries[key] = {"dtype": _CODES[dtype_name(dtype)], "shape": [*shape], "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def write_durably(path: Path, content: Content) -> None:
    with open(path, "wb") as file:
        if callable(content):
            content(file)
        else:
            _write_chunks(file, content)
        file.flush()
        os.fsync(file.fileno())


def _write_chunks(file: BinaryIO, chunks: Iterable[bytes | memoryview]) -> None:
    flushed = 0
    for chunk in chunks:
        file.write(chunk)
        if sys.platform == "linux" and file.tell() - flushed >= _FLUSH_EVERY:
            # The disk starts on these bytes now, instead of on all of them at fsync.
            span = ctypes.c_int64(flushed), ctypes.c_int64(file.tell() - flushed)
            ctypes.CDLL(None).sync_file_range(file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
            flushed = file.tell()


def sync_folder(path: Path) -> None:
    """A new or renamed file is durable only once its folder is."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_files(directory: Path, contents: Mapping[str, Content]) -> None:
    """No file is replaced until all are written."""
    drafts = {name: directory / f".shoal-{secrets.token_hex(8)}" for name in contents}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            write_durably(drafts[name], content)
        for name, draft in drafts.items():
            draft.replace(directory / name)
        sync_folder(directory)
    except OSError as error:
        raise CheckpointError(f"Cannot write to {directory}: {error}") from error
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
