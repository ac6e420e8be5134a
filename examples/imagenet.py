"""Trains an image classifier on folders `train/CLASS/*` and `val/CLASS/*`.

shoal run -n 8 examples/imagenet.py --data /data/imagenet --out runs/resnet50
"""

import argparse
import csv
import json
import math
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import networks
import torch
from progress import Progress
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import shoal
from shoal.images import Folder, Images, normalise

RECIPE = ("model", "size", "batch_size", "lr", "decay", "weight_decay", "label_smoothing", "seed")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds train, and val or test")
    add("--out", type=Path, required=True, help="for results; a run in it is resumed")
    add("--model", default="resnet50", help="any of torchvision's, or resnet20")
    add("--epochs", type=int, default=90, help="in all")
    add("--batch-size", type=int, default=256, help="over all ranks")
    add("--lr", type=float, default=0.1, help="for a batch of 256; it is scaled with the batch")
    add("--warmup-epochs", type=float, default=5, help="at most a tenth of all")
    add("--decay", choices=["cosine", "step"], default="cosine", help="step: a tenth, each third")
    add("--weight-decay", type=float, default=1e-4, help="not on norms and biases")
    add("--label-smoothing", type=float, default=0.1, help="of the training loss")
    add("--size", type=int, default=224, help="of the crops; up to 64, they are shifts")
    add("--precision", default="bf16", help="or fp16, fp32")
    add("--zero", type=int, default=1, help="the ZeRO stage")
    add("--sync-batch-norm", action="store_true", help="over all ranks' images")
    add("--average", type=float, metavar="DECAY", help="validate and export a moving average")
    add("--workers", type=int, default=min(torch.get_num_threads() - 1, 8), help="for each rank")
    add("--cache", type=Path, help="a folder for a packed copy of the images")
    add("--save-every", type=int, default=1000, metavar="STEPS", help="and after each epoch")
    add("--max-steps", type=int, help="save and stop after this step")
    add("--seed", type=int, default=0, help="of the weights, the order and the crops")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.save_every) < 1:
        parser.error("--epochs, --batch-size and --save-every must be at least 1")
    return args


def read_folders(
    root: Path, size: int, cache: Path | None = None
) -> tuple[Images, Images, list[str]]:
    """The training and validation images, and the classes' names."""
    train = Folder(root / "train")
    held_out = next((each for each in ("val", "test") if (root / each).is_dir()), "val")
    options = {"size": size, "cache": cache, "shift": size // 8 if size <= 64 else None}
    validation = Images(Folder(root / held_out, train.classes), **options)
    return Images(train, training=True, **options), validation, train.classes


def metrics(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    logits, labels = model(normalise(batch[0])), batch[1]
    hits = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).double()
    loss = shoal.losses.cross_entropy(logits, labels)[0]
    return {"loss": loss, "top1": hits[:, 0].mean(), "top5": hits.sum(1).mean()}


def rate_of(args: argparse.Namespace, steps: int, step: int) -> float:
    warmup = steps * min(args.warmup_epochs / args.epochs, 0.1)
    if step + 1 < warmup:
        return (step + 1) / warmup
    if args.decay == "step":
        return 0.1 ** (3 * step // steps)
    return (1 + math.cos(math.pi * max(step - warmup, 0) / (steps - warmup))) / 2


def write_results(path: Path, rows: list[dict[str, float]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    args = parse()
    train, validation, classes = read_folders(args.data, args.size, args.cache)
    if len(train) < args.batch_size:
        raise SystemExit(f"--batch-size {args.batch_size} is more than the {len(train)} images.")
    torch.manual_seed(args.seed)
    model = networks.build(args.model, len(classes), args.size)
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, args.weight_decay), (False, 0.0))
    ]
    optimizer = torch.optim.SGD(groups, args.lr * args.batch_size / 256, momentum=0.9)
    per_epoch = len(train) // args.batch_size
    steps = per_epoch * args.epochs
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: rate_of(args, steps, at))
    options = {
        name: vars(args)[name] for name in ("zero", "precision", "sync_batch_norm", "average")
    }
    engine = shoal.Engine(model, optimizer, shoal.Config(**options), scheduler)
    torch.manual_seed(args.seed + 1 + engine.data_rank)  # each rank draws its own crops

    def loss_fn(model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        inputs = normalise(batch[0]), batch[1]
        return shoal.losses.classification(model, inputs, args.label_smoothing)

    reading = {"num_workers": args.workers, "pin_memory": engine.device.type == "cuda"}
    reading["persistent_workers"] = args.workers > 0
    held_out = engine.loader(validation, args.batch_size, shuffle=False, **reading)
    best_weights = engine.averaged if args.average else nullcontext

    def end_epoch(rate: float) -> None:
        with best_weights():
            found = engine.evaluate(held_out, metrics)
        row = {
            "epoch": engine.steps // per_epoch,
            "lr": rate,
            "train_loss": state["loss"] / per_epoch,
        }
        row |= {f"val_{name}": value for name, value in found.items()}
        row["images_per_second"] = per_epoch * args.batch_size / state["seconds"]
        state.update(rows=[*state["rows"], row], loss=0.0, seconds=0.0)
        if board:
            print(", ".join(f"{name} {value:.4g}" for name, value in row.items()), flush=True)
            write_results(args.out / "results.csv", state["rows"])
            for name, value in row.items():
                board.add_scalar(name, value, engine.steps)

    def after_step(result: shoal.StepResult) -> None:
        state["loss"] += float(result.loss)
        state["seconds"] += time.perf_counter() - clock.pop()
        if ends_epoch := engine.steps % per_epoch == 0:
            end_epoch(result.lr)
        if ends_epoch or engine.steps == last or engine.steps % args.save_every == 0:
            engine.save(args.out / "checkpoints", keep=2)
        clock.append(time.perf_counter())

    recipe = {name: vars(args)[name] for name in RECIPE}
    recipe |= {"classes": classes, "images": len(train)}
    state = Progress(recipe, after_step, rows=[], loss=0.0, seconds=0.0)  # sums over this epoch
    engine.attach("progress", state)
    engine.load(args.out / "checkpoints", missing_ok=True)
    board = (
        SummaryWriter(args.out / "tensorboard", purge_step=engine.steps + 1)
        if engine.rank == 0
        else None
    )
    reading |= {"epochs": args.epochs, "seed": args.seed, "drop_last": True}
    last, clock = min(args.max_steps or steps, steps), [time.perf_counter()]
    for batch in islice(
        engine.loader(train, args.batch_size, **reading), max(last - engine.steps, 0)
    ):
        engine.train_step(batch, loss_fn)
    with best_weights():
        engine.export(args.out / "model.safetensors")
    if board:
        board.close()
        (args.out / "classes.json").write_text(json.dumps(classes))
    engine.close()


if __name__ == "__main__":
    main()
