"""Many kinds of work, each beside the peers of its stage, with the worst ratio first."""

import argparse
import ctypes
import os
import statistics
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch.distributed as dist

import shoal
from benchmarks.contenders import ACCUMULATING, CONTENDERS, Contender, Setting
from benchmarks.measure import Measurement, measure, medians
from benchmarks.workloads import WORKLOADS
from scripts import two_hosts
from shoal.errors import JobError

TARGET = 2.2  # over the sharded rows whose peer spends half of its step outside the passes


@dataclass(frozen=True)
class Row:
    model: str
    stage: int
    precision: str = "bf16"
    optimizer: str = "adamw"
    clip_norm: float | None = 1.0
    micro_batches: int = 1
    ranks: int = 2
    hosts: int = 1

    def contenders(self) -> dict[str, Contender]:
        league = {name: each for name, each in CONTENDERS.items() if each.league == str(self.stage)}
        peers = {name: each for name, each in league.items() if each.is_peer}
        if self.micro_batches > 1 and self.stage == 2:
            peers["fsdp2-no-sync"] = ACCUMULATING
        return {"floor": CONTENDERS["floor"], **peers, "shoal": league[f"shoal-{self.stage}"]}


ROWS = {
    "SmolLM2-135M": Row("smollm2", 3),
    "SmolLM2-135M, fp32": Row("smollm2", 2, "fp32"),
    "SmolLM2-135M, LoRA": Row("lora", 3),
    "T5-small": Row("t5", 3),
    "T5-small, stage 0": Row("t5", 0),
    "BERT": Row("bert", 2),
    "BERT, fp32": Row("bert", 3, "fp32"),
    "ViT-S": Row("vit", 3),
    "24 layers of 128": Row("narrow", 3),
    "24 layers of 128, fp32": Row("narrow", 3, "fp32"),
    "Embedding tables": Row("tables", 2),
    "GPT, 4,096 tokens": Row("gpt-32x128", 3),
    "GPT, 8 micro-batches, stage 2": Row("gpt-8x64", 2, micro_batches=8),
    "GPT, 8 micro-batches, stage 3": Row("gpt-8x64", 3, micro_batches=8),
    "GPT, SGD": Row("gpt", 3, optimizer="sgd"),
    "GPT, Adadelta": Row("gpt", 2, optimizer="adadelta"),
    "GPT, Muon": Row("gpt", 2, optimizer="muon"),
    "GPT, 1 rank": Row("gpt", 2, ranks=1),
    "GPT, 4 ranks": Row("gpt", 3, ranks=4),
    "GPT, 2 hosts": Row("gpt", 3, hosts=2),
}


@dataclass(frozen=True)
class Result:
    name: str
    peer: str  # the fastest
    milliseconds: dict[str, float]
    mebibytes: dict[str, float]

    @property
    def speed(self) -> float:
        return self.milliseconds[self.peer] / self.milliseconds["shoal"]

    @property
    def has_room(self) -> bool:
        sharded = ROWS[self.name].stage >= 2
        return sharded and self.milliseconds[self.peer] >= 2 * self.milliseconds["floor"]

    def __str__(self) -> str:
        times, peaks = self.milliseconds, self.mebibytes
        return (
            f"| {self.name}{' *' * self.has_room} | {ROWS[self.name].stage} | {times['floor']:.0f} "
            f"| {self.peer} | {times[self.peer]:.0f} | {times['shoal']:.0f} | {self.speed:.2f}x "
            f"| {peaks['shoal'] / peaks[self.peer]:.2f} |"
        )


def _join_from(hosts: list[str], backend: str) -> None:
    """Moves this rank to its network namespace, and meets the others from there."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with open(f"/run/netns/{hosts[rank * len(hosts) // ranks]}") as space:
        if ctypes.CDLL(None, use_errno=True).setns(space.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns failed")
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    store = dist.TCPStore(two_hosts.ADDRESSES[0], 29400, ranks, is_master=rank == 0)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def run(name: str, steps: int, rounds: int, only: list[str]) -> Result:
    row, runs = ROWS[name], dict[str, list[Measurement]]()
    options = row.precision, row.clip_norm, row.optimizer, row.micro_batches
    apart = {"join": partial(_join_from, two_hosts.HOSTS)} if row.hosts > 1 else {}
    for key, contender in [*row.contenders().items()] * rounds:
        if not any(fnmatch(key, pattern) for pattern in only):
            continue
        job = contender.prepare, Setting(WORKLOADS[row.model], *options), steps
        try:
            with two_hosts.two_hosts() if apart else nullcontext():
                found = shoal.launch(measure, row.ranks, *job, **apart)[0]
        except JobError as error:
            if not contender.is_peer:
                raise
            print(f"{name}: {key} fails: {str(error).splitlines()[-1]}", file=sys.stderr)
            continue
        runs.setdefault(key, []).append(found)
        times, peaks = medians({key: [found]})
        figures = f"{times[key]:.0f} ms, {peaks[key]:.0f} MiB, loss {found.loss:.3f}"
        print(f"{name}: {key} {figures}", file=sys.stderr)
    times, peaks = medians(runs)
    peer = min(times.keys() - {"floor", "shoal"}, key=times.__getitem__, default="")
    return Result(name, peer, times, peaks)


def draw(results: list[Result], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "shoal", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7, 0.26 * len(results) + 0.8), layout="constrained")
    bars = axes.barh([each.name for each in results], [each.speed for each in results])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed over the fastest peer, on CPUs", ylim=(-0.6, len(results) - 0.4))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=["*"], help="patterns of rows' names")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of contenders' names")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=1, help="times that each contender runs")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    options = parser.parse_args()
    names = [name for name in ROWS if any(fnmatch(name, each) for each in options.rows)]
    if os.geteuid():
        print("Network namespaces need root, so the row for 2 hosts is missing.")
        names = [name for name in names if ROWS[name].hosts == 1]
    results = [run(name, options.steps, options.rounds, options.only) for name in names]
    whole = (each for each in results if each.peer and {"floor", "shoal"} <= {*each.milliseconds})
    results = sorted(whole, key=lambda each: each.speed)
    print("| Work | Stage | Passes alone, ms | Fastest peer | Its ms | Shoal | Speed | Memory |")
    print("|---|--:|--:|---|--:|--:|--:|--:|", *results, sep="\n")
    if roomy := [each.speed for each in results if each.has_room]:
        print(
            f"\n* Geometric mean {statistics.geometric_mean(roomy):.2f}x; the target is {TARGET}."
        )
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
