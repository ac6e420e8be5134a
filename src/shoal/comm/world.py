"""This process's place in the job: its device and the default process group."""

import atexit
import os
import subprocess
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal.comm import network
from shoal.errors import ConfigError

# The variables for rank, world size, local rank and local size, as each launcher names them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


def placement() -> tuple[int, int, int | None, bool]:
    """Rank, world size, local rank, and whether the whole job is on this host."""
    for rank, size, local_rank, local_size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            local = int(os.environ[local_rank]) if local_rank in os.environ else None
            one_host = os.environ[size] in ("1", os.environ.get(local_size))
            return int(os.environ[rank]), int(os.environ[size]), local, one_host
    return 0, 1, None, True


def _accelerators() -> list[str]:
    return [kind for kind in ("cuda", "xpu") if torch.get_device_module(kind).is_available()]


def count_devices() -> int:
    return next((torch.get_device_module(kind).device_count() for kind in _accelerators()), 0)


def choose_device(wanted: str) -> torch.device:
    available = _accelerators()
    kind = next(iter(available), "cpu") if wanted == "auto" else wanted
    if kind == "cpu":
        return torch.device("cpu")
    if kind not in available:
        raise ConfigError(f"Config(device={kind!r}), but torch sees no such device.")
    module = torch.get_device_module(kind)
    local_rank = placement()[2]
    # A scheduler that gives each rank its own GPU shows it to each as device 0.
    if local_rank is None or (module.device_count() == 1 and "LOCAL_RANK" not in os.environ):
        return torch.device(kind, module.current_device())
    if local_rank >= module.device_count():
        raise ConfigError(
            f"Local rank {local_rank} has no GPU: this host shows {module.device_count()}. "
            "Start fewer ranks, or use Config(device='cpu')."
        )
    module.set_device(local_rank)
    return torch.device(kind, local_rank)


def join_world(device: torch.device, timeout: float) -> None:
    """Use the default process group if there is one, and otherwise start it."""
    if dist.is_initialized():
        return
    rank, size, _, one_host = placement()
    address = network.LOOPBACK if one_host else _first_host()
    own = network.address_toward(address)
    if one_host or not network.is_loopback(own):
        os.environ.update(network.interface_environment(own))
    store: dist.Store | None = None
    if size == 1:
        store = dist.HashStore()
    elif not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        store = _own_store(address, rank, timedelta(seconds=timeout))
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    atexit.register(_leave_world)


def _first_host() -> str:
    if "MASTER_ADDR" not in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    if "MASTER_ADDR" not in os.environ:
        raise ConfigError(
            "This job may span hosts, but MASTER_ADDR is not set. Set it to rank 0's host, as in "
            "`mpirun -x MASTER_ADDR=...`, or start the job with `shoal run`."
        )
    return os.environ["MASTER_ADDR"]


def _own_store(address: str, rank: int, timeout: timedelta) -> dist.Store:
    """`srun` and `mpirun` give no port, so all ranks derive one from the job's name."""
    job = [os.environ[name] for name in _JOB_NAMES if name in os.environ] or [str(os.getppid())]
    port = int(os.environ.get("MASTER_PORT") or 20000 + zlib.crc32(repr(job).encode()) % 10000)
    if rank or address != network.LOOPBACK:
        return dist.TCPStore(address, port, is_master=rank == 0, timeout=timeout)
    return network.host_store(address, port, timeout)


def _leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
