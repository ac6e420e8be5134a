"""A layout's step time, and the bytes that it sends. Arrays go by pipeline rank, or by stage."""

import numpy as np

from shoal.planner.division import stretch
from shoal.planner.placement import Placement
from shoal.planner.trace import DRAWN, FLOPS, MOVED, OPERATIONS, SUMMED, WEIGHTS

_GLOO = 4  # times as slow as shared memory
_OVERLAP = 0.8  # of a GPU's computing time, in which exchanges can hide


class Timing:
    def __init__(self, place: Placement) -> None:
        self._place, self._config, self._hardware = place, place.config, place.hardware
        self.within_hosts = self.between_hosts = 0.0  # bytes that a rank sends
        count = self._config.micro_batches
        self._rounds = count if self._config.zero >= 2 else 1  # of reducing the gradients
        self._gathered = place.held.weight_bytes * (2 * count if place.gathers else 0)
        self._bandwidth = self._hardware.bandwidth * place.cores

        work, longer = self._work(), self._stretch()
        busiest = work.max() if place.cores >= 1 else work.mean()
        beside = self._during_passes().max()
        open_share = 1 if self._rounds > 1 else 2 / 3 / count  # else only the last backward
        hidden = 0 if place.on_cpu else _OVERLAP * busiest * open_share
        exposed = max(beside - hidden, 0.1 * beside)
        self.seconds = float(busiest * longer + exposed + self._update().max())
        self.bubble = float(busiest * (longer - 1) / self.seconds)

    def _work(self) -> np.ndarray:
        """Each rank's passes, with the exchanges that they wait for."""
        place, config, division = self._place, self._config, self._place.division
        stages = self._passes(division.blocks.T, 3 + bool(config.recompute))
        stages += self._passes(division.others.T, 3)
        if logits := place.job.trace.logits:
            moved = 10 * 4 * logits[0] * logits[1] * place.rows / config.tensor
            stages[-1] += moved / self._bandwidth
        sent = 2 * division.sent * place.rows * (config.pipeline > 1)
        times = config.micro_batches * len(stages) / config.pipeline
        stages += self._exchange(sent, place.job.ranks // config.pipeline + 1, times)
        return np.bincount(place.homes, stages) * config.micro_batches

    def _stretch(self) -> float:
        place, division = self._place, self._place.division
        if self._config.pipeline == 1 or place.cores < 1:  # ranks that share a core fill its gaps
            return 1.0
        # One shape of costs for each cut, so that its schedule is timed once for each count.
        costs = division.blocks[:, FLOPS] + division.others[:, FLOPS] + 1
        shape = tuple((costs / costs.max()).round(2).clip(0.01).tolist())
        return stretch(division.cut.schedule, place.homes, self._config.micro_batches, shape)

    def _during_passes(self) -> np.ndarray:
        """Gathering weights and reducing gradients."""
        place, held = self._place, self._place.held
        away, span = 1 - 1 / place.shards, place.shards * self._config.tensor
        reduced = (held.trained_bytes if place.on_cpu else 4 * held.trained) * self._rounds
        summed = 8 * held.trained / place.shards * (1 - 1 / place.replicas) * self._rounds
        among_shards = self._exchange((reduced + self._gathered) * away, span)
        return among_shards + self._exchange(summed, span * place.replicas)

    def _update(self) -> np.ndarray:
        place, config, held = self._place, self._config, self._place.held
        shards, mine = place.shards, held.trained / place.shards
        spread = held.trained_bytes * (1 - 1 / shards) * (not place.gathers and not place.one_copy)
        seconds = self._exchange(8 * held.tied / shards, place.job.ranks)
        seconds += self._exchange(spread, shards * config.tensor)
        seconds += held.tensors * place.habits.tensor / min(place.cores, 1)
        state = 4 * (1 + place.job.states) * mine
        added = 8 * (config.micro_batches - 1) * (mine if self._rounds > 1 else held.trained)
        seconds += (2 * state + 12 * mine + added) / self._bandwidth
        if config.offload != "none":
            passes = self._gathered / shards + 8 * self._rounds * mine
            crossing = state + passes * (config.offload == "all")
            seconds += crossing / (self._hardware.to_host or self._bandwidth)
        return seconds

    def _passes(self, counts: np.ndarray, passes: int) -> np.ndarray:
        """A micro-batch through each stage. Backward is two passes' worth."""
        place, config, hardware = self._place, self._config, self._hardware
        habits, rows = place.habits, place.rows
        moved = counts[MOVED] * rows * habits.traffic + counts[WEIGHTS]
        rate = hardware.flops[config.precision] * habits.products
        device = (counts[FLOPS] * rows / rate + moved / hardware.bandwidth) * passes
        device = (device + counts[DRAWN] * rows * habits.draw * (passes - 2)) / place.cores
        host = counts[OPERATIONS] * habits.operation * passes / 3 / min(place.cores, 1)
        summed = 2 * (1 - 1 / config.tensor) * counts[SUMMED] * rows * (passes - 1)
        times = config.micro_batches * len(summed) / config.pipeline
        computing = device + host if place.on_cpu else np.maximum(device, host)
        return computing + self._exchange(summed, config.tensor, times)

    def _exchange(self, sent: np.ndarray, span: int, times: float = 1) -> np.ndarray:
        """Seconds to send these bytes in a ring that spreads over `span` adjacent ranks."""
        place, hardware, width = self._place, self._hardware, self._config.tensor
        # Of a ring's hops from one host, only one leaves it, over all of the host's links.
        members = max(place.on_host // (1 if span <= width else width), 1)
        leaving = (span > place.on_host) / (members if times == 1 or span <= width else 1)
        self.within_hosts += sent.max() * times * (1 - leaving)
        self.between_hosts += sent.max() * times * leaving
        slowness = max(1 / hardware.within_host, leaving / hardware.between_hosts)
        slowness *= _GLOO if place.on_cpu and self._config.transport != "auto" else 1
        latency = (sent > 0) * place.habits.exchange * np.log2(max(span, 2))
        return sent * slowness / min(place.cores, 1) + latency
