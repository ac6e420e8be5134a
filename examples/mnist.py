"""The classic MNIST network, fully sharded.

shoal run -n 2 examples/mnist.py
"""

import argparse
import gzip
import math
import struct
import tempfile
import urllib.request
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import shoal

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
DOWNLOADS = Path("data/mnist")


class Net(nn.Module):
    def __init__(self, classes: int = 10, channels: int = 1, size: int = 28) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.dropout1 = nn.Dropout(0.25)
        self.fc1 = nn.Linear(64 * ((size - 4) // 2) ** 2, 128)
        self.dropout2 = nn.Dropout(0.5)
        self.fc2 = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(self.conv2(F.relu(self.conv1(images))))
        features = self.dropout1(F.max_pool2d(features, 2)).flatten(1)
        return self.fc2(self.dropout2(F.relu(self.fc1(features))))


def download(name: str) -> None:
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    try:
        with urllib.request.urlopen(f"{MIRROR}/{name}.gz", timeout=60) as response:
            content = response.read()
    except OSError as error:
        raise SystemExit(f"Cannot download MNIST ({error}). Pass --data DIR.") from None
    # Every rank may be downloading, so the file appears whole or not at all.
    with tempfile.NamedTemporaryFile(dir=DOWNLOADS, delete=False) as draft:
        draft.write(content)
    Path(draft.name).replace(DOWNLOADS / f"{name}.gz")


def read_idx(folder: Path | None, stem: str, dimensions: int) -> Tensor:
    name = f"{stem}-idx{dimensions}-ubyte"
    if folder is None and not (DOWNLOADS / f"{name}.gz").exists():
        download(name)
    # Some tools unpack to "images.idx3-ubyte", and torchvision keeps the files two folders down.
    pattern = f"{stem}[-.]idx{dimensions}-ubyte*"
    found = [path for path in (folder or DOWNLOADS).rglob(pattern) if path.is_file()]
    if len({path.parent for path in found}) != 1:
        problem = "has no" if not found else "has more than one folder with"
        raise SystemExit(f"{folder} {problem} {name} or {name}.gz.")
    path = min(found)
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None
    values = bytearray(content[4 + 4 * dimensions :])
    if magic != 0x800 + dimensions or not values or len(values) != math.prod(shape):
        raise SystemExit(f"{path} is not a whole IDX file of bytes in {dimensions} dimensions.")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def read_split(folder: Path | None, split: str) -> TensorDataset:
    images, labels = read_idx(folder, f"{split}-images", 3), read_idx(folder, f"{split}-labels", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise SystemExit(f"The {split} files must hold 28 x 28 images, each with a label of 0-9.")
    return TensorDataset((images[:, None] / 255 - 0.1307) / 0.3081, labels.long())


def metrics(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    logits = model(batch[0])
    correct = logits.argmax(1) == batch[1]
    return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": correct.double().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the classic MNIST network, fully sharded.")
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    parser.add_argument("--test-batch-size", type=int, default=1000, help="over all ranks")
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--lr", type=float, default=1.0)
    parser.add_argument("--gamma", type=float, default=0.7, help="the rate's decay an epoch")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--save-model", action="store_true", help="write mnist_cnn.pt")
    parser.add_argument("--data", type=Path, help="a folder of IDX files (default: download MNIST)")
    parser.add_argument("--checkpoints", help="saves and resumes here (default: by the arguments)")
    modes = ["none", "optimizer", "all"]
    parser.add_argument("--offload", nargs="?", choices=modes, const="optimizer", default="none")
    parser.add_argument("--offload-dir", help="keeps the offloaded state here, not in host memory")
    args = parser.parse_args()
    if args.checkpoints is None:
        # The same command resumes, or goes on for more epochs. Another experiment starts afresh.
        recipe = vars(args) | {"epochs": 0, "save_model": False}
        recipe = repr({name: value for name, value in recipe.items() if "offload" not in name})
        args.checkpoints = f"checkpoints/mnist-{zlib.crc32(recipe.encode()):08x}"
    train, test = read_split(args.data, "train"), read_split(args.data, "t10k")

    torch.manual_seed(args.seed)
    model = Net().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, args.gamma)
    config = shoal.Config(zero=3, units=20_000, offload=args.offload, offload_dir=args.offload_dir)
    engine = shoal.Engine(model, optimizer, config)
    torch.manual_seed(args.seed + 1 + engine.data_rank)  # each rank draws its own dropout

    def report(prefix: str) -> None:
        result = engine.evaluate(engine.loader(test, args.test_batch_size, shuffle=False), metrics)
        correct = f"{round(result['accuracy'] * len(test))}/{len(test)} ({result['accuracy']:.2%})"
        if engine.data_rank == 0:
            print(f"{prefix}: test loss {result['loss']:.4f}, accuracy {correct}")

    engine.load(args.checkpoints, missing_ok=True)
    if engine.steps:
        report(f"Resumed from {args.checkpoints} at step {engine.steps}")
    batches = engine.loader(train, args.batch_size, seed=args.seed)
    for epoch in range(batches.epoch + 1, args.epochs + 1):
        for batch in batches:
            engine.train_step(batch, shoal.losses.classification)
        scheduler.step()  # StepLR works from the group's own rate, which is saved
        engine.save(args.checkpoints, keep=2)
        report(f"Epoch {epoch}")

    engine.close()
    if args.save_model and engine.data_rank == 0:
        torch.save(model.state_dict(), "mnist_cnn.pt")


if __name__ == "__main__":
    main()
