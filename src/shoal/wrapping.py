"""The features that wrap modules' forward passes, and the order in which they do."""

from torch import nn

from shoal import precision
from shoal.activations.blocks import Activations
from shoal.batch_norm import SyncedNorms
from shoal.comm.mesh import Mesh
from shoal.compiling import Compiling
from shoal.config import Config
from shoal.errors import ConfigError
from shoal.hooks import Handle
from shoal.pipeline.cut import Cut
from shoal.structure import Record
from shoal.tensor.splitting import Splitting
from shoal.zero.sharding import Sharding


class Wrapping:
    """Making it checks the options against the model, which stays as it is until `install`."""

    def __init__(
        self, model: nn.Module, records: list[Record], cut: Cut, mesh: Mesh, config: Config
    ) -> None:
        self._model, self._mesh, self._config = model, mesh, config
        self._blocks = cut.whole_blocks(model)
        if not self._blocks and (config.recompute or config.offload_activations or config.compile):
            raise ConfigError(
                "recompute, offload_activations and compile work on blocks, and the model has "
                "none. Put its repeated modules in an nn.ModuleList or nn.Sequential."
            )
        self.splitting = Splitting(model, records, mesh, config)
        self.compute = precision.Compute(model, config, mesh.device)
        self._norms = SyncedNorms(model, mesh, config)
        self._handles: list[Handle] = []

    def install(self, sharding: Sharding) -> None:
        blocks, mesh, config, group = self._blocks, self._mesh, self._config, self.splitting.group
        weights, accumulation = sharding.custody.weights, sharding.custody.accumulation
        accumulation.before_backward = self.splitting.before_backward
        accumulation.rows_interact = config.sync_batch_norm
        setting = self.compute.for_reruns
        self._handles = [  # the innermost first
            *self._norms.install(
                lambda: accumulation.gradients.multiple, lambda: not weights.all_lent
            ),
            *Compiling(self._model, blocks, config, mesh.device, sharding.ordinary).install(),
            *self.splitting.install(),
            *Activations(blocks, mesh, config, setting, lambda: group.is_apart).install(),
            *self.compute.install(),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
