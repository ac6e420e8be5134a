"""A folder's images decoded once, made smaller, and packed into one file of plain pixels."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from PIL import Image

from shoal.errors import ShoalError
from shoal.images.decoding import in_colour
from shoal.images.folder import Folder

_AT_A_TIME = 256  # images being decoded


class Cache:
    """Its name follows from the files' names, sizes and times, so it is never out of date."""

    def __init__(self, folder: Folder, directory: Path, side: int) -> None:
        digest = xxhash.xxh3_64(f"{side}".encode())
        try:
            for path in map(folder.path, range(len(folder))):
                status, name = os.stat(path), os.path.relpath(path, folder.root)
                digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
            self._path = directory / f"{folder.root.name}-{side}-{digest.hexdigest()}.pixels"
            if not self._path.exists():  # one that is there may be on a read-only disk
                directory.mkdir(parents=True, exist_ok=True)
                with FileLock(self._path.with_suffix(".lock")):  # one rank packs, and the rest wait
                    if not self._path.exists():
                        _pack(folder, self._path, side)
            # The file ends with each image's height and width.
            start = self._path.stat().st_size - 8 * len(folder)
            self._shapes = (
                np.fromfile(self._path, "<u4", offset=start).reshape(-1, 2).astype(np.int64)
            )
        except OSError as error:
            raise ShoalError(
                f"Cannot keep the cache of {folder.root} in {directory}: {error}"
            ) from None
        self._starts = np.cumsum([0, *3 * self._shapes.prod(1)])[:-1]

    def size(self, index: int) -> tuple[int, int]:
        height, width = self._shapes[index].tolist()
        return width, height

    def rows(self, index: int, top: int, bottom: int) -> np.ndarray:
        width = self.size(index)[0]
        start = int(self._starts[index]) + 3 * width * top
        pixels = np.fromfile(self._path, np.uint8, 3 * width * (bottom - top), offset=start)
        return pixels.reshape(-1, width, 3)


def _pack(folder: Folder, path: Path, side: int) -> None:
    def shrunk(index: int) -> np.ndarray:
        with folder.open(index) as image:
            scale = min(side / min(image.size), 1)
            size = round(image.width * scale), round(image.height * scale)
            image.draft(None, size)
            return np.asarray(in_colour(image).resize(size, Image.Resampling.BILINEAR))

    shapes, draft = [], path.with_suffix(".unfinished")
    try:
        with draft.open("wb") as file, ThreadPoolExecutor() as pool:
            for start in range(0, len(folder), _AT_A_TIME):
                for pixels in pool.map(shrunk, range(start, min(start + _AT_A_TIME, len(folder)))):
                    shapes.append(pixels.shape[:2])
                    file.write(pixels.tobytes())
            file.write(np.array(shapes, "<u4").tobytes())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
