"""Takes a model and its optimizers into custody, and gives them back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn, optim

from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.hooks import Hook, around, in_backward
from shoal.kernels import kernels_for
from shoal.precision import LossScale
from shoal.structure import Record, blocks_of
from shoal.zero import whole
from shoal.zero.accumulation import Accumulation
from shoal.zero.classes import check_holds_no_parameters, is_elementwise
from shoal.zero.fill import Filler, Initialiser, refuse_unset, swapping
from shoal.zero.gradients import Gradients
from shoal.zero.offload import open_store
from shoal.zero.optimizers import Optimizers
from shoal.zero.parameter import Custody, HeldParameter, hold
from shoal.zero.probe import check_separable
from shoal.zero.saved import saving_places
from shoal.zero.unit import Slot, make_units, note_changed
from shoal.zero.weights import Weights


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
            if mesh.replicas.size < mesh.size or config.offload != "none":
                check_separable(optimizer, in_parts=config.offload != "none")
        trained = {record for record in owners if record.parameter.requires_grad}
        # A parameter with no optimizer yet may be given to any of them later.
        any_needs_whole = not all(map(is_elementwise, optimizers))
        uncut = {
            record
            for record in records
            if (not is_elementwise(owners[record]) if record in owners else any_needs_whole)
        }
        units = make_units(records, trained, uncut, mesh)
        store = open_store(units, owners, mesh, config)
        mesh.roll.meet("the end of Engine()'s checks")  # a full disk may be one rank's alone
        weights = Weights(units, mesh, config, store)
        filler = Filler(model, weights, mesh)
        with swapping(model):
            filler.take_values()
        in_fp16 = any(record.compute_dtype == torch.float16 for record in owners)
        scale = LossScale(config.loss_scale) if in_fp16 else None
        gradients = Gradients(
            units, mesh, config.zero >= 2, store if config.offload == "all" else None
        )
        accumulation = Accumulation(units, mesh, gradients, scale)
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
        self.optimizers = Optimizers(optimizers, units, mesh, store)
        mesh.roll.abandon_step = self._abandon_step
        mesh.roll.servers["publish"] = lambda *_: self.publish()
        self._handles.append(model.register_forward_pre_hook(Hook(self._before_forward)))
        if any(unit.comes_and_goes for unit in units):
            self._hook_modules(model, blocks_of(model) if config.compile else set())

    def close(self) -> None:
        self.optimizers.close()
        self._let_go(keep_values=True)

    @contextmanager
    def ordinary(self, block: nn.Module) -> Iterator[None]:
        """For a compiler, which cannot see through a held parameter."""
        held = [each for each in block.parameters() if type(each) is HeldParameter]
        # These need `__torch_function__` still: to be joined, or to multiply in fp32.
        records = [each._slot.record for each in held]
        plain = [
            r.parameter for r in records if not (r.split or (r.widens_inputs and len(r.shape) > 1))
        ]
        with self._present(*block.modules()):
            for parameter in plain:
                parameter.__class__ = nn.Parameter
            try:
                yield
            finally:
                for parameter in plain:
                    parameter.__class__ = HeldParameter

    def publish(self) -> None:
        """Bring the weights up to date with an optimizer's own edits."""
        self.custody.weights.stand_still()
        self.optimizers.joined.give_back(self.optimizers.pieces)
        for slot in self.optimizers.pieces:
            slot.changes += 1
            slot.constrain()
        self.custody.weights.publish(self.custody.weights.units)
        self.optimizers.note_published()

    def changed(self, slots: list[Slot]) -> None:
        """These parameters' masters have new values."""
        self.optimizers.joined.refresh(slots)
        self.custody.weights.publish(dict.fromkeys(slot.unit for slot in slots))
        self.optimizers.note_published()
        note_changed(slots)

    def loaded(self, slots: list[Slot], names: Iterable[str]) -> None:
        """Like `changed`. `names` has the buffers that have new values, too."""
        self._abandon_step()
        for slot in slots:
            slot.constrain()
        self.changed(slots)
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
        self.custody.accumulation.gradients.close()
        self.custody.weights.stand_still()
        whole.hand_back(self._model, self.custody, keep_values)
        self.custody.weights.close()
        self.custody.roll.close()

    def _hook_modules(self, model: nn.Module, compiled: set[nn.Module]) -> None:
        """Compiled extensions read weights without `__torch_function__`, so modules ask too."""
        inside = {module for block in compiled for module in block.modules()}
        for module in (each for each in model.modules() if each not in inside):
            if _transient_slots(module) and not type(module).__module__.startswith("torch.nn."):
                self._handles += around(module, partial(self._present, module))
        self._handles.append(model.register_forward_hook(Hook(self._after_forward)))

    def _present(self, *modules: nn.Module) -> AbstractContextManager[object]:
        weights = self.custody.weights
        slots = [slot for module in modules for slot in _transient_slots(module)]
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
