"""ImageNet's standard crops of a folder's images, which stay bytes until they reach the device."""

import math
from os import PathLike
from pathlib import Path
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from shoal.errors import ConfigError, ShoalError
from shoal.images.cache import Cache
from shoal.images.decoding import Box, pixels_in
from shoal.images.folder import Folder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CENTRE = 0.875  # of the shorter side: 224 of 256
_RATIOS = 3 / 4, 4 / 3


class Images(Dataset[tuple[Tensor, int]]):
    """Each sample is bytes of shape (size, size, 3), and a label.

    For training, a random crop of at least `smallest` of the area, flipped half of the time.
    Otherwise the centre. With `shift`, as for CIFAR, the largest central square, moved by up to
    that many pixels for training. `cache` is a folder for a packed copy, sized for the centre.
    """

    def __init__(
        self,
        folder: Folder,
        size: int = 224,
        training: bool = False,
        smallest: float = 0.08,
        shift: int | None = None,
        cache: str | PathLike[str] | None = None,
    ) -> None:
        if not (isinstance(size, int) and size >= 1 and 0 < smallest <= 1):
            raise ConfigError(
                f"size={size!r}, smallest={smallest!r}: expected 1 or more, and a share."
            )
        if shift is not None and not (isinstance(shift, int) and 0 <= shift < size):
            raise ConfigError(f"shift={shift!r}: expected a number of pixels below size={size}.")
        if not isinstance(cache, str | PathLike | None):
            raise ConfigError(f"cache={cache!r}: expected the path of a folder.")
        if not isinstance(folder, Folder):
            raise ConfigError(f"Images takes a Folder, as in Images(Folder({str(folder)!r})).")
        self._folder, self._size, self._training, self._smallest = folder, size, training, smallest
        self._shift, self._centre = shift, _CENTRE if shift is None else 1
        side = round(size / self._centre)
        self._cache = None if cache is None else Cache(folder, Path(cache).expanduser(), side)

    def __len__(self) -> int:
        return len(self._folder)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        # From torch's generator, which is the one that scripts seed.
        dice = Random(int(torch.randint(1 << 62, ())) if self._training else 0)
        pixels = (
            self._cached(self._cache, index, dice) if self._cache else self._decoded(index, dice)
        )
        # In this order the strides say channels-last, which resizing and stacking then keep.
        planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        resized = F.interpolate(planes, (self._size,) * 2, mode="bilinear", antialias=True)
        if self._training and self._shift:
            across, down = (dice.randint(-self._shift, self._shift) for _ in range(2))
            resized = F.pad(resized, (across, -across, down, -down))
        if self._training and dice.random() < 0.5:
            resized = resized.flip(3)
        return resized[0].permute(1, 2, 0), int(self._folder.labels[index])

    def _decoded(self, index: int, dice: Random) -> np.ndarray:
        with self._folder.open(index) as image:
            return pixels_in(image, self._box(*image.size, dice), self._size)

    def _cached(self, cache: Cache, index: int, dice: Random) -> np.ndarray:
        left, top, right, bottom = self._box(*cache.size(index), dice)
        return np.ascontiguousarray(cache.rows(index, top, bottom)[:, left:right])

    def _box(self, width: int, height: int, dice: Random) -> Box:
        for _ in range(10 if self._training and self._shift is None else 0):
            area = width * height * dice.uniform(self._smallest, 1)
            ratio = math.exp(dice.uniform(*map(math.log, _RATIOS)))
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                left, top = dice.randint(0, width - across), dice.randint(0, height - down)
                return left, top, left + across, top + down
        side = max(round(min(width, height) * (1 if self._training else self._centre)), 1)
        left, top = (width - side) // 2, (height - side) // 2
        return left, top, left + side, top + side


def normalise(batch: Tensor) -> Tensor:
    """From a batch of `Images` to what a network takes: fp32, channels first but last in memory."""
    if batch.dim() != 4 or batch.shape[3] != 3 or batch.dtype != torch.uint8:
        raise ShoalError(
            f"normalise takes bytes of shape (images, height, width, 3), not {batch.dtype} of "
            f"shape {tuple(batch.shape)}."
        )
    # Whole rows of factors, since a CPU is slow to repeat three of them.
    mean, std = (
        torch.tensor(each * batch.shape[2]).to(batch.device, non_blocking=True)
        for each in (MEAN, STD)
    )
    rows = batch.flatten(2).float().mul_(1 / (255 * std)).sub_(mean / std)
    return rows.view(batch.shape).permute(0, 3, 1, 2)
