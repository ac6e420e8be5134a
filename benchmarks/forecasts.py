"""Sets the planner's forecasts beside real runs of the same layouts."""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from torch import nn

import shoal
from benchmarks.contenders import Setting, Step
from benchmarks.measure import measure
from benchmarks.workloads import WORKLOADS, loss_of
from shoal.planner.rates import measure_hardware
from shoal.planner.report import to_paste

_USUAL: list[dict[str, Any]] = [{"zero": 0}, {"zero": 3}, {"zero": 2, "recompute": True}]
_PIPELINE = {"pipeline": 2, "micro_batches": 4}
# For each model: the precision, the rows of a step over all ranks, and the layouts to run.
JOBS = {
    "gpt": ("fp32", 8, [*_USUAL, _PIPELINE, {"zero": 1, "micro_batches": 4}]),
    "llama": ("bf16", 8, [*_USUAL, _PIPELINE, {"tensor": 2}]),
    "gpt2": ("bf16", 4, [{"zero": 1}, {"zero": 3, "transport": "collective"}, {"tensor": 2}]),
    "resnet18": ("fp32", 16, [{"zero": 0}, {"zero": 3}]),
}
# The constants of the forecast were not fitted to these.
UNSEEN = {
    "bert": ("bf16", 8, [{"zero": 2}, {"tensor": 2}, _PIPELINE]),
    "smollm2": ("fp32", 4, [{"zero": 1}, {"zero": 3, "recompute": True}]),
    "vit": ("bf16", 8, [{"zero": 3}, _PIPELINE]),
}


def _prepare(config: shoal.Config, rows: int, model: nn.Module, setting: Setting) -> Step:
    engine = shoal.Engine(model, torch.optim.AdamW(model.parameters(), lr=1e-4), config)
    mine = rows // engine.data_size
    return lambda batch: engine.train_step(batch[:1].repeat_interleave(mine, 0), loss_of).loss


def compare(
    name: str, precision: str, rows: int, layouts: list[dict[str, Any]], steps: int
) -> None:
    workload, hardware = WORKLOADS[name], measure_hardware(torch.device("cpu"))
    job = {"ranks": 2, "batch": rows, "device": hardware, "precision": precision}
    plan = partial(shoal.plan, workload.build, sample=workload.batch(0, 0), loss_fn=loss_of, **job)
    usual = {"zero": 1, "pipeline": 1, "tensor": 1, "micro_batches": 1, "recompute": False}
    forecasts = [plan().best, *(plan(**usual | each).best for each in layouts)]
    times = []
    for forecast in {each.config: each for each in forecasts}.values():
        prepare = partial(_prepare, forecast.config, rows)
        run = shoal.launch(measure, 2, prepare, Setting(workload, precision), steps, lambda *_: 0)[
            0
        ]
        times.append(seconds := statistics.median(run.seconds))
        peak = run.peak_bytes / 2
        print(
            f"| {name} | `{to_paste(forecast.config)}` | {peak / 2**20:.0f} | "
            f"{forecast.peak_bytes_per_rank / peak - 1:+.0%} | {seconds * 1000:.0f} | "
            f"{forecast.step_seconds / seconds - 1:+.0%} |",
            flush=True,
        )
    print(
        f"| {name} | The first choice, over the fastest run: {times[0] / min(times):.2f} | | | | |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS | UNSEEN, default=JOBS | UNSEEN)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    print("| Model | Layout | MiB | Forecast | Step, ms | Forecast |\n|---|---|--:|--:|--:|--:|")
    for name in options.models:
        compare(name, *(JOBS | UNSEEN)[name], options.steps)


if __name__ == "__main__":
    main()
