"""One contender's run, as each of its ranks sees it."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.contenders import Setting, Step, accommodate_peers

WARM_UP_STEPS = 3
MEMORY_STEPS = 2


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # of each timed step
    idle: list[float]  # the share of each in which a rank did not compute, averaged over ranks
    peak_bytes: int  # summed over ranks
    bytes_after_step: list[int]
    loss: float  # of the last step, over all ranks


def medians(runs: dict[str, list[Measurement]]) -> tuple[dict[str, float], dict[str, float]]:
    """For each contender, over its rounds: milliseconds a step, and the peak in MiB."""
    times, peaks = {}, {}
    for name, rounds in runs.items():
        times[name] = statistics.median(each for run in rounds for each in run.seconds) * 1000
        peaks[name] = statistics.median(run.peak_bytes for run in rounds) / 2**20
    return times, peaks


def seconds_of(work: Callable[[], object]) -> float:
    """Until every rank has done it."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def _pss_bytes(pids: list[int]) -> int:
    lines = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split("Pss:")[1].split()[0]) * 1024 for text in lines)


@contextmanager
def _sampling(pids: list[int], samples: list[int]) -> Iterator[None]:
    """Reading PSS walks the page tables and slows the ranks, so timed steps are never sampled."""
    done = threading.Event()

    def sample() -> None:
        while dist.get_rank() == 0 and not torch.cuda.is_available() and not done.wait(0.01):
            samples.append(_pss_bytes(pids))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _from_all_ranks(value: float) -> list[float]:
    values = [torch.zeros((), dtype=torch.float64) for _ in range(dist.get_world_size())]
    dist.all_gather(values, torch.tensor(value, dtype=torch.float64))
    return [each.item() for each in values]


def measure(
    prepare: Callable[[nn.Module, Setting], Step],
    setting: Setting,
    steps: int,
    data_rank_of: Callable[[int, int], int] = lambda rank, ranks: rank,
    join: Callable[[str], None] = dist.init_process_group,
) -> Measurement:
    accommodate_peers()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    join("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    pids = [int(pid) for pid in _from_all_ranks(os.getpid())]
    workload = setting.workload
    data_rank = data_rank_of(dist.get_rank(), dist.get_world_size())
    batches = (workload.batch(step, data_rank).to(device) for step in range(10**9))
    samples = [0]
    seconds, idle, bytes_after_step = [], [], []

    torch.manual_seed(0)
    with _sampling(pids, samples):
        step = prepare(workload.build().train(), replace(setting, device=device))
        for _ in range(WARM_UP_STEPS):
            step(next(batches))
    for _ in range(steps):
        batch = next(batches)
        dist.barrier()
        start, busy = time.perf_counter(), time.process_time()
        step(batch)
        if on_gpu:
            torch.cuda.synchronize()
        took, busy = time.perf_counter() - start, time.process_time() - busy
        seconds.append(max(_from_all_ranks(took)))
        idle.append(1 - statistics.mean(_from_all_ranks(busy)) / seconds[-1])
        bytes_after_step.append(torch.cuda.memory_allocated() if on_gpu else _pss_bytes(pids))
    with _sampling(pids, samples):
        for _ in range(MEMORY_STEPS):
            loss = step(next(batches))

    peak = sum(_from_all_ranks(torch.cuda.max_memory_allocated())) if on_gpu else max(samples)
    losses = _from_all_ranks(loss.item())
    dist.destroy_process_group()
    time.sleep(0.2)  # a Gloo thread that still needs the GIL at exit aborts the process
    return Measurement(seconds, idle, int(peak), bytes_after_step, sum(losses) / len(losses))
