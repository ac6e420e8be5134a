"""A layout's peak memory. Arrays go by pipeline rank, or by stage."""

import numpy as np

from shoal.kernels import head
from shoal.planner.division import in_flight
from shoal.planner.placement import Placement
from shoal.planner.trace import LARGEST, SAVED

_TRANSFORMERS = 80 << 20  # bytes that importing it adds to a process


def memory_by_rank(place: Placement) -> np.ndarray:
    """Weights, gradients, optimizer, activations, buffers, and what is on the host."""
    held, config, shards, job = place.held, place.config, place.shards, place.job
    weights = held.weight_bytes / (shards if place.one_copy else 1)
    masters, host = held.own_master_bytes / shards, 0 * weights
    if place.gathers:  # straight from the masters, unless those are offloaded
        masters = held.master_bytes / shards
        weights = weights / shards * (config.offload == "optimizer")
    optimizer = masters + 4 * job.states * held.trained / shards
    gradients, open_buffers = _gradients(place)
    gathered = (held.root_bytes + 3 * held.block_bytes) * place.gathers
    buffers = place.habits.baseline + open_buffers + gathered
    buffers += _TRANSFORMERS * (job.trace.is_transformers and place.on_cpu)
    if config.offload != "none":
        largest = np.maximum(held.root_trained, held.block_trained) / shards
        buffers = buffers + 3 * 4 * (1 + job.states) * largest
        host, optimizer = optimizer, 0 * optimizer
    if config.offload == "all":
        host, gradients = host + gradients, 0 * gradients
    activations = _activations(place)
    # In a step's only backward pass, the shards take the room that activations leave.
    if config.micro_batches == 1 and not (place.on_cpu and place.replicas > 1):
        activations -= place.habits.reused * np.minimum(activations, gradients)
    return np.array([weights, gradients, optimizer, activations, buffers, host])


def _gradients(place: Placement) -> tuple[np.ndarray, np.ndarray]:
    """What stays until the step, and the buffers of the few blocks that are being reduced."""
    held, config, shards = place.held, place.config, place.shards
    width = held.trained_bytes / np.maximum(held.trained, 1)
    root, block = held.root_trained, held.block_trained
    open_buffers = width * (root + 2 * block)
    if shards * place.replicas == 1 or (config.zero < 2 and config.micro_batches > 1):
        return 4 * held.trained, (width < 4) * open_buffers
    widened = 4 * np.maximum(root, block) * (width < 4) * (not place.on_cpu)
    in_place = 4 * root / shards * (width == 4) * place.one_copy * (place.replicas == 1)
    return 4 * held.trained / shards, open_buffers + widened - in_place


def _activations(place: Placement) -> np.ndarray:
    division, config, rows = place.division, place.config, place.rows
    blocks, others = division.blocks.T, division.others.T
    inputs = division.boundaries / (config.tensor if config.partition_activations else 1)
    kept = others[SAVED] + (inputs if config.recompute else blocks[SAVED])
    passing = 2 * np.maximum(blocks[LARGEST], others[LARGEST]) * rows
    passing += division.largest_block * bool(config.recompute) * rows
    if logits := place.job.trace.logits:
        passing[-1] = max(passing[-1], _logit_bytes(place, logits[0] * rows, *logits[1:]))
    moments, ranks = in_flight(division.cut.schedule, place.homes, config.micro_batches)
    peaks, extra = np.zeros((2, config.pipeline))
    np.maximum.at(peaks, ranks, moments @ kept * rows)
    np.maximum.at(extra, list(place.homes), passing)
    return (peaks + extra) * (1 + place.habits.waste)


def _logit_bytes(place: Placement, tokens: float, classes: int, width: int) -> float:
    on_cpu, config = place.on_cpu, place.config
    # The logits and their gradient; and for torch's own loss, both in fp32 as well.
    each = 2 * (4 if config.precision == "fp32" else 2) + 8 * (not on_cpu and config.tensor == 1)
    can_fuse = config.tensor == 1 and config.precision != "fp16"
    if can_fuse and head.pays(tokens, classes, width, on_cpu):
        return 2 * 4 * classes * width + head.rows_at_a_time(on_cpu) * classes * each
    return tokens * classes / config.tensor * each
