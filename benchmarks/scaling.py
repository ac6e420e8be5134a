"""How set-up, a step and a save grow with ten times the parameters, the tensors, or both."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shoal
from benchmarks.measure import seconds_of

# Layers, and their width.
SIZES = {
    "parameters": ((24, 632), (24, 2000)),
    "tensors": ((1000, 202), (10000, 64)),
    "parameters and tensors": ((1000, 64), (10000, 64)),
}


class Block(nn.Linear):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + 0.01 * super().forward(hidden)


def measure(layers: int, width: int, transport: str, folder: Path) -> list[float]:
    """The best of a few, since memory that is touched for the first time is slow."""
    dist.init_process_group("gloo")
    config = shoal.Config(zero=3, precision="bf16", transport=transport)
    model = nn.Sequential(*(Block(width, width) for _ in range(layers)))
    batch, engines = torch.randn(16, width), []

    def set_up() -> float:
        if engines:
            engines.pop().close()
        optimizer = torch.optim.AdamW(model.parameters())
        return seconds_of(lambda: engines.append(shoal.Engine(model, optimizer, config)))

    later = (
        lambda: engines[0].train_step(batch, lambda model, rows: model(rows).square().mean()),
        lambda: engines[0].save(folder, keep=1).result(),
        lambda: engines[0].load(folder),
    )
    first = min(set_up() for _ in range(3))
    return [first, *(min(seconds_of(work) for _ in range(5)) for work in later)]


def main() -> None:
    print("| Ten times the | Transport | Set-up, ms | Step | Save | Load |")
    print("|---|---|--:|--:|--:|--:|")
    for what, pair in SIZES.items():
        for transport in ("auto", "collective"):
            with tempfile.TemporaryDirectory() as folder:
                runs = [
                    shoal.launch(measure, 2, *size, transport, Path(folder, str(index)))[0]
                    for index, size in enumerate(pair)
                ]
            pairs = zip(*runs, strict=True)
            cells = (f"{a * 1000:.0f} to {b * 1000:.0f} ({b / a:.1f}x)" for a, b in pairs)
            print(f"| {what} | {transport} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
