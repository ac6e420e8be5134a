"""The demo's training run, and what it shows."""

from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.console import Console

from shoal.comm.world import count_devices
from shoal.config import Config
from shoal.demo.model import GPT
from shoal.engine import Engine
from shoal.launcher import launch
from shoal.losses import causal_lm
from shoal.monitor import Monitor

_CONTEXT = 48
_ROWS = 16  # of a global batch
_PROMPT = b'The "for" statement '


def run_demo(ranks: int | None, steps: int, checkpoints: Path) -> None:
    launch(_train, ranks or count_devices() or 2, steps, checkpoints)


def _train(steps: int, checkpoints: Path) -> None:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode()
    windows = torch.tensor(list(text)).unfold(0, _CONTEXT + 1, 1)
    torch.manual_seed(0)
    model = GPT(vocabulary=256, context=_CONTEXT, width=128, depth=4, heads=4)
    hidden = [each for each in model.blocks.parameters() if each.ndim == 2]
    others = [each for each in model.parameters() if not any(each is one for one in hidden)]
    optimizers = [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(others, lr=6e-3)]
    schedulers = [torch.optim.lr_scheduler.LinearLR(each, 1, 0.05, steps) for each in optimizers]
    engine = Engine(model, optimizers, Config(zero=3, clip_norm=1.0), schedulers)

    console = Console(quiet=engine.data_rank != 0, markup=False, highlight=False)
    console.print(
        f"A GPT of {sum(each.numel() for each in model.parameters()):,} parameters, sharded over "
        f"{engine.data_size} {engine.device.type.upper()} ranks, on {len(text):,} bytes of text"
    )
    engine.load(checkpoints, missing_ok=True)
    if first := engine.steps:
        console.print(f"Resumed at step {first}. Delete {checkpoints} to start over.")
    monitor = Monitor(engine, every=25, total=steps)
    for batch in islice(engine.loader(windows, _ROWS, epochs=steps), max(steps - first, 0)):
        engine.train_step(batch, causal_lm)
        if engine.steps % 100 == 0 or engine.steps == steps:
            engine.save(checkpoints, keep=2)
    monitor.close()

    memory = engine.memory()
    console.print(
        f"Weights, gradients and optimizer state: {memory.this_rank / 2**20:.1f} MiB per rank, "
        f"against {memory.unsharded / 2**20:.1f} MiB unsharded"
    )
    with engine.gathered():
        if engine.data_rank == 0:
            prompt = torch.tensor([list(_PROMPT)], device=engine.device)
            sample = bytes(model.generate(prompt, 240, temperature=0.6)[0].tolist())
            shown = "".join(each for each in sample.decode(errors="replace") if each.isprintable())
            console.print(f"Sample:\n{shown}")
    engine.close()
