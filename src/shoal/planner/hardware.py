"""What one rank's device can do: from its maker's figures, or measured here."""

import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import psutil
import torch

from shoal.config import Config
from shoal.errors import ConfigError, listing
from shoal.kernels import kernels_for
from shoal.precision import DTYPES
from shoal.zero.offload import available_memory

_GIB = 1 << 30
_OF_PEAK = 0.65  # of a data sheet's rate, which large products reach


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Rates are those that training reaches, each a second."""

    name: str
    on_cpu: bool = False
    memory: float  # bytes: of a GPU, or of the host that CPU ranks share
    host_memory: float
    devices_per_host: int  # GPUs, or cores
    flops: dict[str, float]  # of matrix products, by precision; on a CPU, of one core
    bandwidth: float  # bytes read and written in its memory
    within_host: float  # bytes that a rank sends to its neighbours
    between_hosts: float
    to_host: float = 0.0  # bytes between a GPU and the host's memory


def _gpu(name: str, gib: float, tflops: tuple[float, float], *gigabytes: float) -> Hardware:
    """From the data sheet: dense 16-bit and fp32 rates, then bytes each way, as in `Hardware`."""
    bandwidth, within, between, to_host = (each * 1e9 * 0.8 for each in gigabytes)
    narrow, wide = (each * 1e12 * _OF_PEAK for each in tflops)
    return Hardware(
        name=name,
        memory=gib * _GIB,
        host_memory=1024 * _GIB,
        devices_per_host=8,
        flops={"bf16": narrow, "fp16": narrow, "fp32": wide},
        bandwidth=bandwidth,
        within_host=within,
        between_hosts=between,
        to_host=to_host,
    )


GPUS = {
    each.name: each
    for each in (
        _gpu("h100", 79, (989, 67), 3350, 450, 50, 64),
        _gpu("h200", 139, (989, 67), 4800, 450, 50, 64),
        _gpu("a100-80gb", 79, (312, 19.5), 2039, 300, 25, 32),
        _gpu("a100-40gb", 39, (312, 19.5), 1555, 300, 25, 32),
        _gpu("l40s", 44, (362, 91), 864, 32, 12, 32),
        _gpu("rtx4090", 23, (165, 82), 1008, 16, 1.25, 32),
    )
}


def hardware_named(device: str | os.PathLike[str] | Hardware) -> Hardware:
    if isinstance(device, Hardware):
        return device
    if (name := os.fspath(device).lower()) in GPUS:
        return GPUS[name]
    if name == "cpu" or (name == "cuda" and torch.cuda.is_available()):
        return measure_hardware(torch.device(name))
    try:
        figures = json.loads(Path(device).read_bytes())["hardware"]
        hardware = Hardware(**{each.name: figures[each.name] for each in fields(Hardware)})
        numbers = [hardware.memory, hardware.devices_per_host, hardware.bandwidth]
        numbers += [hardware.within_host, hardware.between_hosts, hardware.flops["fp32"]]
        if min(numbers) <= 0:
            raise ValueError("a figure is not above 0")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"The device {os.fspath(device)!r} is none of cpu, {listing(GPUS, len(GPUS))}, nor a "
            f"file from `shoal doctor --json` ({error!r})."
        ) from None
    return hardware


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
    sizes = {"memory": module.mem_get_info(device)[1], "host_memory": available_memory()}
    sizes["devices_per_host"] = module.device_count()
    return replace(like, name=name, flops=flops, bandwidth=copied, **sizes)  # type: ignore[arg-type]


def _known_gpu(device: torch.device) -> Hardware | None:
    name = torch.get_device_module(device.type).get_device_name(device).lower().replace(" ", "")
    return next((GPUS[each] for each in GPUS if each.partition("-")[0] in name), None)


def peak_rate(device: torch.device, precision: str) -> float:
    """The data sheet's for a known GPU, as is usual for utilisation. Otherwise measured."""
    if device.type != "cpu" and (known := _known_gpu(device)):
        return known.flops[precision] / _OF_PEAK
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
