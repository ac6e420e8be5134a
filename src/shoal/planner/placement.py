"""A job on one layout: what the forecasts of memory and of time both start from."""

from dataclasses import dataclass

from shoal.config import Config
from shoal.planner.division import Division
from shoal.planner.hardware import Hardware
from shoal.planner.trace import Trace

_MIB = 1 << 20


@dataclass(frozen=True)
class _Habits:
    """What no count gives. The CPU's are fitted to runs; a GPU's are estimates."""

    baseline: float  # bytes: Python, torch and their libraries; on a GPU, CUDA's and NCCL's
    waste: float  # of the activations, which the allocator cannot use again
    reused: float  # of the room that they leave, which gradients then take
    operation: float  # seconds of the host, for an operation's forward and backward
    tensor: float  # seconds, for a parameter's part of the step
    draw: float  # seconds, for a random number
    exchange: float  # seconds, however few the bytes
    traffic: float  # the cost of a byte that an operation moves, against one that is copied
    products: float  # the share of the hardware's rate that a model's own shapes reach


_CPU = _Habits(245 * _MIB, 0.3, 0.5, 25e-6, 60e-6, 8e-9, 200e-6, 1.5, 0.85)
_GPU = _Habits(1536 * _MIB, 0.1, 0.5, 25e-6, 20e-6, 0.0, 30e-6, 0.7, 1.0)


@dataclass(frozen=True)
class Job:
    trace: Trace
    hardware: Hardware
    ranks: int
    batch: int
    states: float  # tensors that the optimizer keeps for each parameter


class Placement:
    def __init__(self, job: Job, division: Division, config: Config) -> None:
        self.job, self.hardware, self.division, self.config = job, job.hardware, division, config
        self.held, self.homes = division.held, tuple(division.cut.homes)
        self.on_cpu = on_cpu = job.hardware.on_cpu
        self.habits = _CPU if on_cpu else _GPU
        data = config.data_place(0, job.ranks)[1]
        self.replicas = data if config.zero == 0 else config.replicas
        self.shards = data // self.replicas
        self.rows = -(-job.batch // data) / config.micro_batches  # of a micro-batch
        self.on_host = job.ranks if on_cpu else min(job.ranks, job.hardware.devices_per_host)
        cores = job.hardware.devices_per_host / job.ranks if on_cpu else 1.0
        self.cores = int(cores) or cores  # a fraction, if ranks share one
        shared = on_cpu and config.transport == "auto"
        self.one_copy = (shared or self.shards == 1) and config.offload != "all"
        self.gathers = config.zero == 3 and not self.one_copy
