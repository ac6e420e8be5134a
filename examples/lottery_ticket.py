"""Searches for a sparse network, and then fine-tunes it, in one job.

shoal run -n 2 examples/lottery_ticket.py --data fashion-mnist --density 0.02 --out ticket
"""

import argparse
import json
import math
from pathlib import Path

import imagenet
import mnist
import networks
import torch
from matplotlib.figure import Figure
from progress import Progress
from torch import Tensor, nn

import shoal
from shoal import sparse
from shoal.images import normalise

SCOPES = {"edge-popup": "layerwise", "edge-popup-global": "global", "edge-popup-gradual": "gradual"}
WITHOUT_SEARCH = ("random", "smart-ratio")
METHODS = ("gem-miner", *SCOPES, "magnitude", "imp", *WITHOUT_SEARCH)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="IDX files, or folders train, and val or test")
    add("--out", type=Path, required=True, help="for results; a run in it is resumed")
    add("--model", default="cnn", help="cnn, resnet20, or any of torchvision's")
    add("--method", choices=METHODS, default="gem-miner")
    add("--check", choices=["shuffle", "reinitialise", "invert"], help="each should do worse")
    add("--density", type=float, default=0.02, help="the share of the weights that is kept")
    add("--epochs", type=int, default=4, help="of the search, and again of fine-tuning")
    add("--batch-size", type=int, default=128, help="over all ranks")
    add("--size", type=int, help="of crops (default: 32 for cnn and resnet20, otherwise 224)")
    add("--search-lr", type=float, help="of the scores (default: by the method)")
    add("--lr", type=float, default=5e-3, help="of the weights, under Adam")
    add("--regularisation", type=float, help="Gem-Miner's lambda (default: 12 / weights)")
    add("--zero", type=int, default=1)
    add("--precision", default="fp32")
    add("--workers", type=int, default=0, help="for each rank")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.check == "invert" and args.method != "gem-miner":
        parser.error("--check invert repeats Gem-Miner's search")
    if args.check == "shuffle" and args.method in ("magnitude", *WITHOUT_SEARCH):
        parser.error(f"--check shuffle does not apply to {args.method}")
    if args.epochs < 1 or args.batch_size < 1 or not 0 < args.density <= 1:
        parser.error("--epochs and --batch-size must be at least 1, and --density in (0, 1]")
    return args


def read_data(args: argparse.Namespace) -> tuple[object, object, nn.Module]:
    """The training and test images, and a network for them. Rare Gems' norms do not scale."""
    if (args.data / "train").is_dir():
        size = args.size or (32 if args.model in ("cnn", "resnet20") else 224)
        train, test, classes = imagenet.read_folders(args.data, size)
        return train, test, networks.build(args.model, len(classes), size, affine=False)
    train, test = (mnist.read_split(args.data, split) for split in ("train", "t10k"))
    return train, test, networks.build(args.model, 10, 28, channels=1, affine=False)


def prepared(batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    return normalise(batch[0]) if batch[0].dtype == torch.uint8 else batch[0], batch[1]


def search_for(args: argparse.Namespace, model: nn.Module, steps: int):
    """The search and its optimizer, for the methods that train scores."""
    if args.method != "gem-miner" and args.method not in SCOPES:
        return None, []
    sparse.signed_constant_(model)
    options = {"rounds": min(30, steps), "seed": args.seed}
    if args.method in SCOPES:
        search = sparse.EdgePopup(model, args.density, steps, SCOPES[args.method], **options)
        rate = args.search_lr or 0.1
        return search, [torch.optim.SGD(search.scores, rate, momentum=0.9, weight_decay=5e-4)]
    search = sparse.GemMiner(model, args.density, steps, invert=args.check == "invert", **options)
    usual = 12 / sum(each.numel() for each in search.scores)
    decay = 2 * (usual if args.regularisation is None else args.regularisation)
    return search, [torch.optim.Adam(search.scores, args.search_lr or 0.03, weight_decay=decay)]


def plot(path: Path, results: dict) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, len(results["accuracies"]) + 1), results["accuracies"], marker=".")
    left.set(xlabel="Epoch", ylabel="Test accuracy", title=results["method"])
    right.bar(list(results["densities"]), list(results["densities"].values()))
    right.set(ylabel="Density", title=f"{results['density']:.2%} kept")
    right.tick_params("x", rotation=90, labelsize="small")
    figure.savefig(path)


def main() -> None:
    args = parse()
    torch.manual_seed(args.seed)
    train, test, model = read_data(args)
    per_epoch = math.ceil(len(train) / args.batch_size)
    phase = per_epoch * args.epochs
    search_steps = 0 if args.method in WITHOUT_SEARCH else phase
    weights = list(model.parameters())
    search, optimizers = search_for(args, model, phase)
    optimizers.append(torch.optim.Adam(weights, args.lr))

    def cosine(step: int) -> float:
        length = per_epoch if args.method == "imp" and step < search_steps else phase
        return (1 + math.cos(math.pi * (step % length) / length)) / 2

    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, cosine) for each in optimizers]
    config = shoal.Config(zero=args.zero, precision=args.precision)
    engine = shoal.Engine(model, optimizers, config, schedulers)
    masks = search.attach(engine) if search else sparse.Masks(engine, seed=args.seed)
    torch.manual_seed(args.seed + 1 + engine.data_rank)

    def accuracy() -> float:
        batches = engine.loader(test, 4 * args.batch_size, shuffle=False, num_workers=args.workers)
        return engine.evaluate(batches, lambda m, b: mnist.metrics(m, prepared(b)))["accuracy"]

    def end_search() -> None:
        if search:
            search.finish(shuffle=args.check == "shuffle")
        elif args.method == "random":
            masks.prune_at_random(args.density)
        elif args.method == "smart-ratio":
            masks.prune_by_smart_ratio(args.density, vgg=args.model.startswith("vgg"))
        elif args.method == "magnitude":
            masks.prune_by_magnitude(args.density)
        elif args.check == "shuffle":
            masks.shuffle()
            masks.rewind()
        if args.check == "reinitialise":
            masks.reinitialise()
        results["accuracy_before_finetune"] = accuracy()

    def after_step(_: shoal.StepResult) -> None:
        if args.method == "imp" and engine.steps == min(1000, math.ceil(per_epoch / 4)):
            masks.remember()
        if engine.steps % per_epoch:
            return
        results["accuracies"].append(found := accuracy())
        if engine.rank == 0:
            name = "search" if engine.steps <= search_steps else "fine-tuning"
            print(f"Epoch {engine.steps // per_epoch}, {name}: {found:.2%}", flush=True)
        if args.method == "imp" and engine.steps <= search_steps:  # a round an epoch
            masks.prune_by_magnitude(args.density ** (engine.steps / search_steps))
            masks.rewind()
        if engine.steps == search_steps:
            end_search()
        engine.save(args.out / "checkpoints", keep=1)

    recipe = {k: v for k, v in vars(args).items() if k not in ("data", "out", "zero", "workers")}
    recipe["data"] = str(args.data.resolve())
    engine.attach("progress", results := Progress(recipe, after_step, accuracies=[]))
    engine.load(args.out / "checkpoints", missing_ok=True)
    if engine.steps == search_steps == 0:
        end_search()
    reading = {"epochs": (search_steps + phase) // per_epoch, "num_workers": args.workers}
    for batch in engine.loader(train, args.batch_size, seed=args.seed, **reading):
        engine.train_step(batch, lambda m, b: shoal.losses.classification(m, prepared(b)))

    engine.export(args.out / "model.safetensors")
    found = {"density": masks.density(), "densities": masks.densities()}
    results |= found | {"accuracy": results["accuracies"][-1]}
    if engine.rank == 0:
        (args.out / "results.json").write_text(json.dumps(results, indent=2))
        plot(args.out / "results.png", results)
        before = results["accuracy_before_finetune"]
        print(f"Density {results['density']:.2%}, and {before:.2%} right before fine-tuning")
    engine.close()


if __name__ == "__main__":
    main()
