"""The bytes of training state on one rank."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils._pytree import tree_leaves

from shoal.comm.mesh import Mesh
from shoal.zero.optimizers import Optimizers
from shoal.zero.unit import Unit


@dataclass(frozen=True)
class Memory:
    """Without activations, or the few blocks that are being gathered or reduced."""

    weights: int
    gradients: int
    optimizer: int  # its state, masks and averages, and the masters where they are not the weights
    unsharded: int  # what each rank would hold at stage 0, with the model whole

    @property
    def this_rank(self) -> int:
        return self.weights + self.gradients + self.optimizer


def measure_memory(units: list[Unit], optimizers: Optimizers, mesh: Mesh, zero: int) -> Memory:
    """All ranks must have agreed to this."""
    weights = gradients = masters = whole = 0
    for unit in units:
        numel = unit.numel * unit.is_here
        weights += (unit.shard_numel if zero == 3 else numel) * unit.dtype.itemsize
        master = 0 if unit.master.dtype == unit.dtype else unit.master.itemsize
        trained = any(slot.record.parameter.requires_grad for slot in unit.slots)
        gradient = unit.wide_dtype.itemsize if trained and optimizers.all else 0
        gradients += (unit.shard_numel if zero >= 2 else numel) * gradient
        masters += unit.shard_numel * master
        whole += (
            unit.numel
            * (mesh.tensor.size if unit.is_split else 1)
            * (unit.dtype.itemsize + master + gradient)
        )
    leaves = tree_leaves([list(optimizer.state.values()) for optimizer in optimizers.all])
    leaves += [each for unit in units for slot in unit.slots for each in slot.extras.values()]
    state = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
    whole += sum(mesh.roll.share_json(state)) // mesh.replicas.size
    return Memory(weights, gradients, masters + state, whole)
