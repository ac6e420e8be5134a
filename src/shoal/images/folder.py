"""The index of a `CLASS/*` folder, and the opening of its files."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from shoal.errors import ShoalError, listing

_UNMISTAKABLE = ("JPEG", "PNG", "GIF", "WEBP", "TIFF")  # a text may begin as the others do
_FORMATS = (*_UNMISTAKABLE, "BMP", "PPM")
_SUFFIXES = {"jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm"}


class Folder:
    """`classes` are those of the training folder, of which this one may lack some.

    The names lie in one array. A list of them would be copied into each worker, page by page, as
    their reference counts changed.
    """

    def __init__(self, root: str | PathLike[str], classes: Sequence[str] | None = None) -> None:
        self.root = Path(root).expanduser()
        try:
            folders = sorted(
                e.name for e in os.scandir(self.root) if e.is_dir() and _is_visible(e.name)
            )
            found = {unicodedata.normalize("NFC", e): list(self._images_in(e)) for e in folders}
        except OSError as error:
            raise ShoalError(f"Cannot read the image folder {self.root}: {error}") from None
        if not (found := {name: files for name, files in sorted(found.items()) if files}):
            raise ShoalError(f"{self.root} has no images in folders of their classes.")
        if "train" in found and found.keys() <= {"train", "val", "valid", "validation", "test"}:
            raise ShoalError(f"{self.root} holds a data set's parts; name one, such as its train.")
        self.classes = list(found if classes is None else classes)
        if unknown := found.keys() - set(self.classes):
            raise ShoalError(
                f"{self.root} has classes that training lacks: {listing(sorted(unknown))}."
            )
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.repeat([numbers[name] for name in found], [*map(len, found.values())])
        names = [name for files in found.values() for name in files]
        self._ends = np.cumsum([0, *map(len, names)])
        self._names = np.frombuffer(b"".join(names), np.uint8)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> str:
        name = self._names[self._ends[:-1][index] : self._ends[1:][index]].tobytes()
        return os.path.join(self.root, os.fsdecode(name))

    @contextmanager
    def open(self, index: int) -> Iterator[Image.Image]:
        """Upright, and not yet decoded if it was upright already. Any failure inside names it."""
        try:
            with Image.open(self.path(index), formats=_FORMATS) as image:
                if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                    raise ValueError("its pixels have 32 bits, and no known range")
                is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
                yield ImageOps.exif_transpose(image) if is_turned else image
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ShoalError(f"Cannot read the image {self.path(index)}: {error}") from None

    def _images_in(self, name: str) -> Iterator[bytes]:
        for folder, inner, files in os.walk(self.root / name, onerror=_raise, followlinks=True):
            inner[:] = sorted(filter(_is_visible, inner))
            prefix = os.path.relpath(folder, self.root)
            for file in sorted(filter(_is_visible, files)):
                if file.rpartition(".")[2].lower() in _SUFFIXES or _is_image(Path(folder, file)):
                    yield os.fsencode(os.path.join(prefix, file))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _is_image(path: Path) -> bool:
    try:
        with Image.open(path, formats=_UNMISTAKABLE):
            return True
    except Image.UnidentifiedImageError:
        return False


def _raise(error: OSError) -> None:
    raise error
