"""Trains a GPT whose state lies on a disk, and compares the step with what disk and compute allow.

To hold it to a memory cap, run it in a container or control group with that limit.
"""

import argparse
import mmap
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

import shoal
from benchmarks.workloads import loss_of
from shoal.demo.model import GPT

VOCABULARY, LENGTH, PIECE = 4096, 128, 32 << 20


def seconds_of(work: Callable[[], object], times: int) -> float:
    found = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        found.append(time.perf_counter() - start)
    return statistics.median(found)


def disk_seconds(folder: Path, reads: int, writes: int) -> float:
    """For these bytes alone, read and written at once, straight from and to a file of 2 GiB."""
    with tempfile.TemporaryDirectory(dir=folder) as private:
        file = os.open(Path(private) / "probe", os.O_RDWR | os.O_CREAT | os.O_DIRECT)

        def move(function: Callable[..., int], size: int, start: int = 0) -> None:
            buffer = mmap.mmap(-1, PIECE)
            buffer.write(os.urandom(PIECE))
            for index in range(size // PIECE):
                function(file, [buffer], (start + index) % 64 * PIECE)

        def both() -> None:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(move, (os.preadv, os.pwritev), (reads, writes), (0, 32)))

        move(os.pwritev, 64 * PIECE)
        seconds = seconds_of(both, 3)
        os.close(file)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.disk", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depth", type=int, default=40, help="blocks of 7 million parameters")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16], help="of 128 tokens")
    options = parser.parse_args()

    def engine_of(depth: int, **offload: object) -> shoal.Engine:
        with torch.device("meta"):
            model = GPT(VOCABULARY, LENGTH, width=768, depth=depth, heads=12)
        config = shoal.Config(zero=3, precision="bf16", recompute=True, device="cpu", **offload)
        return shoal.Engine(model, torch.optim.AdamW(model.parameters(), lr=1e-4), config)

    def step_seconds(engine: shoal.Engine, rows: int, times: int) -> float:
        batch = torch.randint(VOCABULARY, (rows, LENGTH + 1))
        return seconds_of(lambda: engine.train_step(batch, loss_of), times)

    process, steps = psutil.Process(), {}
    with engine_of(options.depth, offload="all", offload_dir=options.folder) as engine:
        step_seconds(engine, 1, 2)
        before = process.io_counters()
        steps = {rows: step_seconds(engine, rows, 3) for rows in options.rows}
        after, state = process.io_counters(), 16 * sum(p.numel() for p in engine.model.parameters())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    reads, writes = ((after[at] - before[at]) // (3 * len(steps)) for at in (2, 3))
    disk = disk_seconds(options.folder, reads, writes)
    print(f"State {state >> 20} MiB, peak resident {peak >> 20} MiB ({state / peak:.1f}x).")
    print(f"A step reads {reads >> 20} MiB and writes {writes >> 20}: {disk:.1f} s on this disk.\n")
    print("| Tokens | Step, s | Compute alone, s | Share of the rate that the slower allows |")
    print("|--:|--:|--:|--:|")
    with engine_of(4) as small:  # as much as fits in memory; the blocks are all alike
        for rows, seconds in steps.items():
            compute = step_seconds(small, rows, 5) * options.depth / 4
            share = max(disk, compute) / seconds
            print(f"| {rows * LENGTH} | {seconds:.1f} | {compute:.1f} | {share:.0%} |")


if __name__ == "__main__":
    main()
