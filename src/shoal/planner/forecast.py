"""One layout's memory and time, from the division of the model and the hardware's rates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.config import Config
from shoal.kernels import head
from shoal.planner import division as held
from shoal.planner.division import Division, in_flight, stretch
from shoal.planner.hardware import Hardware
from shoal.planner.trace import (
    DRAWN,
    FLOPS,
    LARGEST,
    MOVED,
    OPERATIONS,
    SAVED,
    SUMMED,
    WEIGHTS,
    Trace,
)

_MIB = 1 << 20
_TRANSFORMERS = 80 * _MIB  # that importing it adds to a process
_GLOO = 4  # times as slow as shared memory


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
class Memory:
    """Bytes on the rank that needs the most. `host` is beside the device's."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    host: int


@dataclass(frozen=True)
class Forecast:
    config: Config
    fits: bool
    peak_bytes_per_rank: int
    step_seconds: float
    memory: Memory
    bytes_within_hosts: int  # that a rank sends in a step
    bytes_between_hosts: int
    bubble: float  # the share of the step in which the busiest pipeline rank waits

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"config": vars(self.config), "memory": vars(self.memory)}


@dataclass(frozen=True)
class Job:
    trace: Trace
    hardware: Hardware
    ranks: int
    batch: int
    states: float  # tensors that the optimizer keeps for each parameter


class Forecaster:
    """Arrays go by pipeline rank, or by stage."""

    def __init__(self, job: Job, division: Division, config: Config) -> None:
        self._job, self._division, self._config, hardware = job, division, config, job.hardware
        self._habits = _CPU if hardware.on_cpu else _GPU
        self._held, self._homes = division.held.T, tuple(division.cut.homes)
        data = job.ranks // config.pipeline // config.tensor
        self._replicas = data if config.zero == 0 else config.replicas
        self._shards = data // self._replicas
        self._rows = -(-job.batch // data) / config.micro_batches
        self._on_host = job.ranks if hardware.on_cpu else min(job.ranks, hardware.devices_per_host)
        self._cores = hardware.devices_per_host / job.ranks if hardware.on_cpu else 1.0
        self._cores = int(self._cores) or self._cores
        shared = hardware.on_cpu and config.transport == "auto"
        self._one_copy = (shared or self._shards == 1) and config.offload != "all"
        self._gathers = config.zero == 3 and not self._one_copy
        self._traffic = [0.0, 0.0]  # within hosts, and between them

    def forecast(self) -> Forecast:
        hardware, (seconds, bubble) = self._job.hardware, self._time()
        parts = self._memory()
        on_device = parts[:-1].sum(0) + parts[-1] * hardware.on_cpu
        memory = Memory(*(int(each) for each in parts[:, on_device.argmax()]))
        needed = on_device.mean() * self._job.ranks if hardware.on_cpu else on_device.max()
        fits = needed <= hardware.memory and memory.host * self._on_host <= hardware.host_memory
        traffic = map(int, self._traffic)
        return Forecast(
            self._config, bool(fits), int(on_device.max()), seconds, memory, *traffic, bubble
        )

    def _memory(self) -> np.ndarray:
        """The fields of `Memory`."""
        mine, config, shards = self._held, self._config, self._shards
        weights = mine[held.WEIGHT_BYTES] / (shards if self._one_copy else 1)
        masters, host = mine[held.OWN_MASTERS] / shards, 0 * weights
        if self._gathers:  # straight from the masters, unless those are offloaded
            masters = mine[held.MASTER_BYTES] / shards
            weights = weights / shards * (config.offload == "optimizer")
        optimizer = masters + 4 * self._job.states * mine[held.TRAINED] / shards
        gradients, open_buffers = self._gradients()
        gathered = (mine[held.ROOT_BYTES] + 3 * mine[held.BLOCK_BYTES]) * self._gathers
        buffers = self._habits.baseline + open_buffers + gathered
        buffers += _TRANSFORMERS * (self._job.trace.is_transformers and self._job.hardware.on_cpu)
        if config.offload != "none":
            largest = np.maximum(mine[held.ROOT_TRAINED], mine[held.BLOCK_TRAINED]) / shards
            buffers = buffers + 3 * 4 * (1 + self._job.states) * largest
            host, optimizer = optimizer, 0 * optimizer
        if config.offload == "all":
            host, gradients = host + gradients, 0 * gradients
        activations = self._activations()
        # In a step's only backward pass, the shards take the room that activations leave.
        if config.micro_batches == 1 and not (self._job.hardware.on_cpu and self._replicas > 1):
            activations -= self._habits.reused * np.minimum(activations, gradients)
        return np.array([weights, gradients, optimizer, activations, buffers, host])

    def _gradients(self) -> tuple[np.ndarray, np.ndarray]:
        """What stays until the step, and the buffers of the few blocks that are being reduced."""
        mine, config = self._held, self._config
        width = mine[held.TRAINED_BYTES] / np.maximum(mine[held.TRAINED], 1)
        shard, root, block = (
            4 * mine[held.TRAINED] / self._shards,
            *mine[[held.ROOT_TRAINED, held.BLOCK_TRAINED]],
        )
        alone = self._shards * self._replicas == 1
        if alone or (config.zero < 2 and config.micro_batches > 1):
            whole = 4 * mine[held.TRAINED]
            return whole, (width < 4) * width * (root + 2 * block)
        widened = 4 * np.maximum(root, block) * (width < 4) * (not self._job.hardware.on_cpu)
        in_place = 4 * root / self._shards * (width == 4) * self._one_copy * (self._replicas == 1)
        return shard, width * (root + 2 * block) + widened - in_place

    def _activations(self) -> np.ndarray:
        division, config, rows = self._division, self._config, self._rows
        blocks, others = division.blocks.T, division.others.T
        inputs = division.boundaries / (config.tensor if config.partition_activations else 1)
        kept = others[SAVED] + (inputs if config.recompute else blocks[SAVED])
        passing = 2 * np.maximum(blocks[LARGEST], others[LARGEST]) * rows
        passing += division.largest_block * bool(config.recompute) * rows
        if self._job.trace.logits:
            passing[-1] = max(passing[-1], self._logit_bytes())
        moments, ranks = in_flight(division.cut.schedule, self._homes, config.micro_batches)
        peaks, extra = np.zeros((2, config.pipeline))
        np.maximum.at(peaks, ranks, moments @ kept * rows)
        np.maximum.at(extra, list(self._homes), passing)
        return (peaks + extra) * (1 + self._habits.waste)

    def _logit_bytes(self) -> float:
        assert self._job.trace.logits
        tokens, classes, width = self._job.trace.logits
        tokens, on_cpu, config = tokens * self._rows, self._job.hardware.on_cpu, self._config
        size = 4 if config.precision == "fp32" else 2
        fused = config.tensor == 1 and config.precision != "fp16"
        if fused and head.pays(tokens, classes, width, on_cpu):
            return 2 * 4 * classes * width + head.rows_at_a_time(on_cpu) * classes * (
                2 * size + 8 * (not on_cpu)
            )
        return (
            tokens * classes / config.tensor * (2 * size + 8 * (not on_cpu and config.tensor == 1))
        )

    def _time(self) -> tuple[float, float]:
        division, config, hardware, habits = (
            self._division,
            self._config,
            self._job.hardware,
            self._habits,
        )
        count, mine, bandwidth = config.micro_batches, self._held, hardware.bandwidth * self._cores
        stages = self._passes(division.blocks.T, 3 + bool(config.recompute))
        stages += self._passes(division.others.T, 3)
        if logits := self._job.trace.logits:
            stages[-1] += 10 * 4 * logits[0] * logits[1] * self._rows / config.tensor / bandwidth
        reach = self._job.ranks // config.pipeline + 1
        stages += self._exchange(
            2 * division.sent * self._rows,
            reach,
            count * len(stages) / config.pipeline,
            config.pipeline > 1,
        )
        work = np.bincount(self._homes, stages) * count
        # One shape of costs for each cut, so that its schedule is timed once for each count.
        costs = division.blocks[:, FLOPS] + division.others[:, FLOPS] + 1
        longer = 1.0
        if config.pipeline > 1 and self._cores >= 1:  # ranks that share a core fill its gaps
            shape = tuple((costs / costs.max()).round(2).clip(0.01).tolist())
            longer = stretch(division.cut.schedule, self._homes, count, shape)
        busiest = work.max() if self._cores >= 1 else work.mean()

        away, span = 1 - 1 / self._shards, self._shards * config.tensor
        rounds = count if config.zero >= 2 else 1
        reduced = mine[held.TRAINED_BYTES] if hardware.on_cpu else 4 * mine[held.TRAINED]
        gathered = mine[held.WEIGHT_BYTES] * (2 * count if self._gathers else 0)
        beside = self._exchange((reduced * rounds + gathered) * away, span)
        summed = 8 * mine[held.TRAINED] / self._shards * (1 - 1 / self._replicas) * rounds
        beside += self._exchange(summed, span * self._replicas)
        after = self._exchange(8 * mine[held.TIED] / self._shards, self._job.ranks)
        after += self._exchange(
            mine[held.TRAINED_BYTES] * away * (not self._gathers and not self._one_copy), span
        )
        state = 4 * (1 + self._job.states) * mine[held.TRAINED] / self._shards
        after += (2 * state + 12 * mine[held.TRAINED] / self._shards) / bandwidth
        after += mine[held.TENSORS] * habits.tensor / min(self._cores, 1)
        if count > 1:  # each micro-batch adds to the sums
            after += (
                8
                * mine[held.TRAINED]
                * (count - 1)
                / bandwidth
                / (self._shards if rounds > 1 else 1)
            )
        if config.offload != "none":
            after += (
                state
                + (gathered + 8 * rounds * mine[held.TRAINED])
                / self._shards
                * (config.offload == "all")
            ) / (hardware.to_host or bandwidth)
        hidden = 0 if hardware.on_cpu else 0.8 * busiest * (1 if rounds > 1 else 2 / 3 / count)
        seconds = busiest * longer + max(beside.max() - hidden, 0.1 * beside.max()) + after.max()
        return float(seconds), float(busiest * (longer - 1) / seconds)

    def _passes(self, counts: np.ndarray, passes: int) -> np.ndarray:
        """A micro-batch through each stage. Backward is two passes' worth."""
        hardware, config, habits, rows = self._job.hardware, self._config, self._habits, self._rows
        moved = counts[MOVED] * rows * habits.traffic + counts[WEIGHTS]
        device = (
            counts[FLOPS] * rows / (hardware.flops[config.precision] * habits.products)
            + moved / hardware.bandwidth
        )
        device = (device * passes + counts[DRAWN] * rows * habits.draw * (passes - 2)) / self._cores
        host = counts[OPERATIONS] * habits.operation * passes / 3 / min(self._cores, 1)
        summed = 2 * (1 - 1 / config.tensor) * counts[SUMMED] * rows * (passes - 1)
        exchanges = self._exchange(
            summed, config.tensor, config.micro_batches * len(summed) / config.pipeline
        )
        return (device + host if hardware.on_cpu else np.maximum(device, host)) + exchanges

    def _exchange(
        self, sent: np.ndarray, span: int, times: float = 1, wanted: bool = True
    ) -> np.ndarray:
        """Seconds to send these bytes in a ring that spreads over `span` adjacent ranks."""
        hardware, sent = self._job.hardware, sent * wanted
        # Of a ring's hops from one host, only one leaves it, over all of the host's links.
        stride = 1 if span <= self._config.tensor else self._config.tensor
        members = (
            max(self._on_host // stride, 1) if times == 1 or span <= self._config.tensor else 1
        )
        leaving = (span > self._on_host) / members
        self._traffic[0] += sent.max() * times * (1 - leaving)
        self._traffic[1] += sent.max() * times * leaving
        slowness = max(1 / hardware.within_host, leaving / hardware.between_hosts) / min(
            self._cores, 1
        )
        slowness *= _GLOO if hardware.on_cpu and self._config.transport != "auto" else 1
        return sent * slowness + (sent > 0) * self._habits.exchange * np.log2(max(span, 2))
