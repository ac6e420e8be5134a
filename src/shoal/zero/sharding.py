"""Takes a model and its optimizers into custody, and gives them back."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn, optim

from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.hooks import Hook, around
from shoal.kernels import kernels_for
from shoal.precision import LossScale
from shoal.structure import Record
from shoal.zero import whole
from shoal.zero.accumulation import Accumulation
from shoal.zero.fill import Filler, Initialiser, refuse_unset, swapping
from shoal.zero.optimizers import Optimizers, check_holds_no_parameters, is_elementwise
from shoal.zero.parameter import Custody, HeldParameter, hold
from shoal.zero.probe import check_separable
from shoal.zero.saved import saving_places
from shoal.zero.unit import Slot, make_units, note_changed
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
        deferring: bool,
    ) -> None:
        self._model = model
        for optimizer in optimizers:
            check_holds_no_parameters(optimizer, records)
            if mesh.replicas.size < mesh.size:
                check_separable(optimizer)
        trained = {record for record in owners if record.parameter.requires_grad}
        # A parameter with no optimizer yet may be given to any of them later.
        any_needs_whole = not all(map(is_elementwise, optimizers))
        uncut = {
            record
            for record in records
            if (not is_elementwise(owners[record]) if record in owners else any_needs_whole)
        }
        units = make_units(records, trained, uncut, mesh)
        weights = Weights(units, mesh, sharded=config.zero == 3)
        filler = Filler(model, weights, mesh)
        with swapping(model):
            filler.take_values()
        in_fp16 = any(record.compute_dtype == torch.float16 for record in owners)
        scale = LossScale(config.loss_scale) if in_fp16 else None
        accumulation = Accumulation(units, mesh, config.zero >= 2, scale)
        kernels = kernels_for(mesh.device, config, deferring)
        self.custody = Custody(mesh.roll, weights, accumulation, kernels)
        self._handles = list(accumulation.gradients.handles)
        for slot in weights.slots:
            hold(slot, self.custody)
        try:
            self.unset = filler.initialise(init)
        except Exception as error:
            self._let_go(keep_values=getattr(error, "known_to_all_ranks", False) or mesh.size == 1)
            raise
        self.optimizers = Optimizers(optimizers, units, mesh)
        mesh.roll.abandon_step = self._abandon_step
        mesh.roll.servers["publish"] = lambda *_: self.publish()
        self._handles.append(model.register_forward_pre_hook(Hook(self._before_forward)))
        if any(unit.comes_and_goes for unit in units):
            self._hook_modules(model)

    def close(self) -> None:
        self.optimizers.close()
        self._let_go(keep_values=True)

    def publish(self) -> None:
        """Bring the weights up to date with an optimizer's own edits."""
        for slot in self.optimizers.pieces:
            slot.changes += 1
        self.optimizers.joined.give_back(self.optimizers.pieces)
        self.custody.weights.publish(self.custody.weights.units)
        self.optimizers.note_published()

    def loaded(self, slots: list[Slot], names: Iterable[str]) -> None:
        """These parameters' masters have new values. `names` has the buffers that do, too."""
        self._abandon_step()
        self.optimizers.joined.refresh(self.optimizers.pieces)
        self.custody.weights.publish(dict.fromkeys(slot.unit for slot in slots))
        self.optimizers.note_published()
        note_changed(slots)
        for name in names:
            self.unset.pop(name, None)

    def _abandon_step(self) -> None:
        self.custody.accumulation.clear()
        self.custody.accumulation.weight_unit = self.custody.accumulation.lasting_unit
        self.custody.weights.release_all()

    def _before_forward(self) -> None:
        refuse_unset(self.unset)
        if self.optimizers.edited and not self.custody.weights.lent:
            self.custody.roll.ask("publish", order=-1)

    def _let_go(self, keep_values: bool) -> None:
        for handle in self._handles:
            handle.remove()
        self.custody.accumulation.clear()
        whole.hand_back(self._model, self.custody, keep_values)
        self.custody.weights.close()
        self.custody.roll.close()

    def _hook_modules(self, model: nn.Module) -> None:
        """Compiled extensions read weights without `__torch_function__`, so modules ask too."""
        for module in model.modules():
            if _transient_slots(module) and not type(module).__module__.startswith("torch.nn."):
                self._handles += around(module, partial(self._present, module))
        self._handles.append(model.register_forward_hook(Hook(self._after_forward)))

    def _present(self, module: nn.Module) -> AbstractContextManager[object]:
        weights, slots = self.custody.weights, _transient_slots(module)
        weights.require([slot.unit for slot in slots])
        transformed = torch._C._are_functorch_transforms_active()
        if transformed or not slots or not torch.is_grad_enabled():
            return nullcontext()
        return saving_places([(slot.part.parameter, slot, weights) for slot in slots])

    def _after_forward(self) -> None:
        if not torch.is_grad_enabled() and not in_backward():
            self.custody.weights.release_all()


def _transient_slots(module: nn.Module) -> list[Slot]:
    """Of the parameters that it has now: a pipeline puts stand-ins in the place of some."""
    held = (each for each in module._parameters.values() if isinstance(each, HeldParameter))
    return [each._slot for each in held if each._slot.unit.comes_and_goes]
