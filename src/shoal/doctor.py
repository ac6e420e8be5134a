"""What this machine has, and how fast it is. The report names no host, user or path."""

import os
import platform
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shoal.comm.mesh import Mesh
from shoal.comm.world import choose_device, count_devices, join_world
from shoal.config import Config
from shoal.errors import ShoalError
from shoal.launcher import launch
from shoal.planner.rates import measure_hardware, seconds_of

_PACKAGES = ("shoal", "torch", "triton", "transformers", "accelerate", "peft", "lightning")
_SWITCHES = ("NCCL_", "GLOO_", "OMP_", "MALLOC_", "PYTORCH_", "CUDA_VISIBLE_DEVICES")
_EXCHANGED = 1 << 24  # elements


def examine() -> dict[str, Any]:
    installed = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    versions["torch"] = str(torch.__version__)  # with its build, which the metadata may lack
    versions |= {"python": platform.python_version(), "system": platform.platform()}
    if torch.cuda.is_available():
        versions["cuda"] = str(torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    device = choose_device("auto")
    hardware, module = measure_hardware(device), torch.get_device_module(device.type)
    transports: dict[str, Any]
    try:
        transports = launch(_time_transports, max(count_devices(), 2))[0]
        if count_devices() != 1:  # a lone GPU has no neighbour, so those were the CPU's
            hardware = replace(hardware, within_host=max(transports.values()))
    except ShoalError as error:
        transports = {"failure": str(error).splitlines()[-1].partition(":")[0]}  # no paths
    return {
        "versions": versions,
        "devices": {
            "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
            "cores": psutil.cpu_count(logical=False),
            "gpus": [module.get_device_name(index) for index in range(count_devices())],
        },
        "back ends": [name for name in ("gloo", "nccl", "xccl") if dist.is_backend_available(name)],
        "transports": transports,
        "variables": sorted(name for name in os.environ if name.startswith(_SWITCHES)),
        "hardware": asdict(hardware),
    }


def _time_transports() -> dict[str, float]:
    """The bytes that a rank sends in a second, as it reduces and gathers."""
    join_world(device := choose_device("auto" if count_devices() > 1 else "cpu"), 60)
    rates = {}
    for kind in ("auto", "collective"):
        (mesh := Mesh(Config(transport=kind, timeout=60), device)).divide()  # type: ignore[arg-type]
        group = mesh.shards
        whole = group.empty(_EXCHANGED, torch.float32).zero_()
        backend = dist.get_default_backend_for_device(device)
        name = "shared memory" if group.shares_memory else backend
        seconds = seconds_of(partial(group.all_reduce, whole), device)
        rates[name] = 2 * whole.nbytes * (1 - 1 / mesh.size) / seconds
    return rates


def describe(found: dict[str, Any]) -> str:
    hardware, devices = found["hardware"], found["devices"]
    rates = (f"{name} {each / 1e9:,.0f}" for name, each in hardware["flops"].items())
    links = (
        f"{name} {each if isinstance(each, str) else f'{each / 1e9:.1f} GB/s'}"
        for name, each in found["transports"].items()
    )
    lines = found["versions"] | {
        "processor": f"{devices['cpu']}, {devices['cores']} cores",
        "gpus": ", ".join(devices["gpus"]) or "none",
        "memory": f"{hardware['memory'] / 2**30:.1f} GiB, {hardware['bandwidth'] / 1e9:.0f} GB/s",
        "matrices": f"{', '.join(rates)} GFLOP/s on one {'core' if hardware['on_cpu'] else 'GPU'}",
        "back ends": ", ".join(found["back ends"]),
        "transports": ", ".join(links),
        "variables set": ", ".join(found["variables"]) or "none",
    }
    return "\n".join(f"{name + ':':15}{value}" for name, value in lines.items())
