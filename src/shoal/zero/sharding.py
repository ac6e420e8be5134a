"""Takes a model and its optimizers into custody, and gives them back."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn, optim

from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.hooks import Hook
from shoal.kernels import kernels_for
from shoal.precision import LossScale
from shoal.structure import Record
from shoal.zero import whole
from shoal.zero.accumulation import Accumulation
from shoal.zero.fill import Filler, Initialiser
from shoal.zero.optimizers import Optimizers, check_holds_no_parameters, is_elementwise
from shoal.zero.parameter import Custody, hold
from shoal.zero.probe import check_separable
from shoal.zero.unit import Unit, make_units
from shoal.zero.weights import Weights, in_backward


class Sharding:
    def __init__(
        self,
        model: nn.Module,
        records: list[Record],
        optimizers: Sequence[optim.Optimizer],
        owners: dict[Record, optim.Optimizer],
        mesh: Mesh,
        config: Config,
        init: Initialiser | None,
    ) -> None:
        shards = mesh.shards
        for optimizer in optimizers:
            check_holds_no_parameters(optimizer, records)
            if shards.size > 1:
                check_separable(optimizer)
        trained = {record for record in owners if record.parameter.requires_grad}
        # A parameter with no optimizer yet may be given to any of them later.
        any_needs_whole = not all(map(is_elementwise, optimizers))
        uncut = {
            record
            for record in records
            if (not is_elementwise(owners[record]) if record in owners else any_needs_whole)
        }
        units = make_units(records, trained, uncut, shards.rank, shards.size)
        weights = Weights(units, mesh, sharded=config.zero == 3)
        filler = Filler(model, weights, mesh)
        filler.take_values()
        in_fp16 = any(record.compute_dtype == torch.float16 for record in owners)
        scale = LossScale(config.loss_scale) if in_fp16 else None
        accumulation = Accumulation(units, mesh, config.zero >= 2, scale)
        self.custody = Custody(mesh.roll, weights, accumulation, kernels_for(mesh.device, config))
        self._handles = list(accumulation.gradients.handles)
        for slot in weights.slots:
            hold(slot, self.custody)
        try:
            filler.initialise(init)
        except Exception as error:
            self._let_go(keep_values=getattr(error, "known_to_all_ranks", False) or mesh.size == 1)
            raise
        self.optimizers = Optimizers(optimizers, units, shards.size)
        if weights.come_and_go:
            self._hook_modules(model)

    def close(self) -> None:
        self.optimizers.close()
        self._let_go(keep_values=True)

    def _let_go(self, keep_values: bool) -> None:
        for handle in self._handles:
            handle.remove()
        self.custody.accumulation.clear()
        whole.hand_back(self.custody, keep_values)
        self.custody.weights.close()
        self.custody.roll.servers.clear()

    def _hook_modules(self, model: nn.Module) -> None:
        """Compiled extensions read weights without `__torch_function__`, so modules ask too."""
        weights = self.custody.weights
        unit_of = {id(slot.record.parameter): slot.unit for slot in weights.slots}
        for module in model.modules():
            units = [unit_of[id(each)] for each in module.parameters(recurse=False)]
            if units and not type(module).__module__.startswith("torch.nn."):
                self._handles.append(
                    module.register_forward_pre_hook(Hook(partial(self._require, units)))
                )
        self._handles.append(model.register_forward_hook(Hook(self._after_forward)))

    def _require(self, units: list[Unit]) -> None:
        if not self.custody.lent:
            self.custody.weights.require(units)

    def _after_forward(self) -> None:
        if not torch.is_grad_enabled() and not in_backward():
            self.custody.weights.release_all()
