"""Measures what the device that is here can do."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from shoal.config import Config
from shoal.kernels import kernels_for
from shoal.kernels.allocator import available_memory
from shoal.planner.hardware import GPUS, OF_PEAK, Hardware
from shoal.precision import DTYPES


def measure_hardware(device: torch.device) -> Hardware:
    """In about a second. The links are not measured here, and are those of the nearest kind."""
    threads, on_cpu = torch.get_num_threads(), device.type == "cpu"
    torch.set_num_threads(1)
    try:
        flops = {precision: matrix_rate(device, precision) for precision in DTYPES}
        buffers = torch.ones(2, 1 << (24 if on_cpu else 27), device=device)
        copied = buffers.nbytes / seconds_of(lambda: buffers[0].copy_(buffers[1]), device)
    finally:
        torch.set_num_threads(threads)
    if on_cpu:
        memory = available_memory()
        cores = psutil.cpu_count(logical=False) or 1
        links = {"within_host": copied / 4, "between_hosts": 1.25e9}
        sizes = {"memory": memory, "host_memory": memory, "devices_per_host": cores}
        return Hardware(name="cpu", on_cpu=True, flops=flops, bandwidth=copied, **links, **sizes)  # type: ignore[arg-type]
    module = torch.get_device_module(device.type)
    name = module.get_device_name(device)
    like = _known_gpu(device) or GPUS["l40s"]
    room = module.mem_get_info(device)[0] + module.memory_reserved(device)
    sizes = {"memory": room, "host_memory": available_memory()}
    sizes["devices_per_host"] = module.device_count()
    return replace(like, name=name, flops=flops, bandwidth=copied, **sizes)  # type: ignore[arg-type]


def _known_gpu(device: torch.device) -> Hardware | None:
    name = (
        torch.get_device_module(device.type).get_device_name(device).lower().replace("rtx ", "rtx")
    )
    return next(
        (GPUS[each] for each in GPUS if each.partition("-")[0] in re.split(r"\W", name)), None
    )


def peak_rate(device: torch.device, precision: str) -> float:
    """The data sheet's for a known GPU, as is usual for utilisation. Otherwise measured."""
    if device.type != "cpu" and (known := _known_gpu(device)):
        return known.flops[precision] / OF_PEAK
    return matrix_rate(device, precision)


@torch.no_grad()
def matrix_rate(device: torch.device, precision: str) -> float:
    """With the kernel that a linear layer would get. A slow one is tried at a small size only."""
    product = kernels_for(device, Config(), deferring=False).head.linear.product
    for size in (128, 512, 1024) if device.type == "cpu" else (8192,):
        left, right = torch.ones(2, size, size, device=device, dtype=DTYPES[precision])
        seconds = seconds_of(lambda: product(left, right.t()), device)  # noqa: B023
        if seconds > 0.002:
            break
    return 2 * size**3 / seconds


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        torch.get_device_module(device.type).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
