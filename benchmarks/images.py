"""Images a second on one core, from JPEGs of 500 x 375 to normalised training batches."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

from shoal.images import Folder, Images, normalise
from shoal.images.dataset import MEAN, STD


def photograph(dice: np.random.Generator) -> Image.Image:
    """Detail at every scale, so that a file has ImageNet's typical 110 KB."""
    pixels = np.full((375, 500, 3), 128.0)
    for step in (1, 2, 4, 8, 16, 32, 64):
        noise = Image.fromarray(dice.integers(0, 256, (375 // step, 500 // step, 3), np.uint8))
        pixels += (np.asarray(noise.resize((500, 375))) - 128.0) * 0.11 * step**0.35
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def rate(dataset: Dataset, finish: Callable[[torch.Tensor], object]) -> float:
    start, count = time.perf_counter(), 0
    for batch, _ in DataLoader(dataset, batch_size=64, shuffle=True):
        finish(batch)
        count += len(batch)
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--data", type=Path, help="a CLASS/* folder (default: 512 made-up images)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        root = options.data or Path(scratch, "train")
        for index in range(0 if options.data else 512):
            (root / "class").mkdir(parents=True, exist_ok=True)
            photograph(np.random.default_rng(index)).save(root / f"class/{index}.jpg", quality=95)
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        folder = Folder(root)
        ours, packed = (Images(folder, training=True, cache=each) for each in (None, scratch))
        rows = {
            "ImageFolder": (datasets.ImageFolder(root, transforms.Compose(steps)), len),
            "Shoal": (ours, len),
            "Shoal, normalised on this core too": (ours, normalise),
            "Shoal, packed": (packed, len),
            "Shoal, packed, normalised on this core too": (packed, normalise),
        }
        rounds = [{name: rate(*row) for name, row in rows.items()} for _ in range(7)]
        size = np.mean([Path(folder.path(index)).stat().st_size for index in range(len(folder))])
    rates = {name: np.median([each[name] for each in rounds]) for name in rows}
    print(f"Files of {size / 1000:.0f} KB\n\n| | Images a second | |\n|---|--:|--:|")
    for name, found in rates.items():
        print(f"| {name} | {found:.0f} | {found / rates['ImageFolder']:.2f}x |")


if __name__ == "__main__":
    main()
