"""A small job whose final weights are known, for trying out failures.

It saves every 10 steps, resumes if it can, and at the end compares itself with one plain process.
"""

import argparse
import os
import time
from pathlib import Path

import torch
from torch import nn

import shoal

BATCH = 12


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def loss_fn(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return (model(rows) - rows.sum(1, keepdim=True).sin()).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--hold", action="store_true", help="the first attempt stops at step 15")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    data = torch.randn(args.steps * BATCH, 8, generator=torch.Generator().manual_seed(1))
    engine = shoal.Engine(*build(), shoal.Config(zero=3, device="cpu"))
    engine.load(args.folder / "checkpoints", missing_ok=True)
    first = engine.steps
    for rows in engine.loader(data, BATCH, epochs=1, shuffle=False, num_workers=args.workers):
        engine.train_step(rows, loss_fn)
        if engine.steps % 10 == 0:
            engine.save(args.folder / "checkpoints").result()
        if args.hold and not first and engine.steps == 15:
            (args.folder / f"pid-{engine.data_rank}").write_text(str(os.getpid()))
            while not (args.folder / "go").exists():
                time.sleep(0.05)

    plain, optimizer = build()
    for rows in data.split(BATCH):
        loss_fn(plain, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    if engine.data_rank == 0:
        print(f"Equal to one process: steps {first} to {engine.steps} on {engine.data_size} ranks")


if __name__ == "__main__":
    main()
