"""Binds the user's own optimizer objects to this rank's masters."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from shoal.comm.mesh import Mesh
from shoal.errors import ConfigError, ShoalError
from shoal.hooks import swapped
from shoal.structure import group_settings
from shoal.zero import store as stores
from shoal.zero.classes import (
    divides_in_kernel,
    initial_state,
    is_elementwise,
    prefer_fused,
    stranger,
)
from shoal.zero.counts import with_inner
from shoal.zero.joined import Joined
from shoal.zero.parameter import user_attributes
from shoal.zero.store import Store
from shoal.zero.unit import Slot, Unit

_RAW_DATA: Any = Tensor.data
_OPTIONS = {"parameters", "lr", "weight_decay", "momentum", "betas", "eps", "rho", "alpha"}
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_HOOK_TABLES = (
    *_STEP_HOOKS,
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_load_state_dict_pre_hooks",
)


class Piece(nn.Parameter):
    """This rank's part of a parameter, in an optimizer's group. `.grad` is the parameter's."""

    _slot: Slot

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        return self._slot.record.parameter.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._slot.record.parameter.grad = value

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()  # with the same version counter, so that an edit is noticed

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


class Optimizers:
    def __init__(
        self,
        optimizers: Sequence[optim.Optimizer],
        units: list[Unit],
        mesh: Mesh,
        store: Store | None,
    ) -> None:
        self.store = store
        self.all = list(optimizers)
        self.pieces: dict[Slot, nn.Parameter] = {}
        self.joined = Joined(mesh)
        self._slots = {id(slot.record.parameter): slot for unit in units for slot in unit.slots}
        self._owners: dict[Slot, optim.Optimizer] = {}
        self._mesh = mesh
        self._versions: list[int] = []
        for optimizer in optimizers:
            prefer_fused(optimizer)
            for table in _HOOK_TABLES:  # wrappers such as Lookahead skip Optimizer.__init__
                vars(optimizer).setdefault(table, OrderedDict())
            optimizer.register_step_pre_hook(self._refuse_stray_step)
            optimizer.register_state_dict_pre_hook(self._refuse_partial_state)
            optimizer.register_load_state_dict_pre_hook(self._refuse_partial_state)
        self.bind_new_parameters()

    @property
    def settings(self) -> list[dict[str, Any]]:
        """Unknown optimizers keep counts in their groups, which may differ between ranks."""
        return [
            {key: value for key, value in group_settings(group).items() if key in _OPTIONS}
            for optimizer in self.all
            for group in optimizer.param_groups
        ]

    @property
    def edited(self) -> bool:
        """Whether an optimizer changed masters outside a step, as schedule-free ones do."""
        return self._versions != [piece._version for piece in self.pieces.values()]

    def note_published(self) -> None:
        self._versions = [piece._version for piece in self.pieces.values()]

    def bind_new_parameters(self) -> None:
        """Replace the model's parameters in the groups, including groups added since set-up."""
        count = len(self.pieces)
        for optimizer in self.all:
            for group in optimizer.param_groups:
                for index, parameter in enumerate(group["params"]):
                    if type(parameter) is not Piece:
                        group["params"][index] = self._bind(optimizer, parameter)
        if len(self.pieces) != count:
            self.joined.refresh(self.pieces)
            self.note_published()

    def steps_on(self, slot: Slot) -> bool:
        """Whether this rank has optimizer state for it, or will."""
        return (
            slot in self.pieces
            and slot.own_numel > 0
            and self.joined.masters.get(slot, slot) is not None
        )

    def unknown_units(self, slots: list[Slot]) -> list[Unit]:
        """Those whose optimizer is not one of the elementwise ones."""
        found = (s.unit for s in slots if s in self._owners and not is_elementwise(self._owners[s]))
        return list(dict.fromkeys(found))

    def run_hooks(self, after: bool) -> None:
        """The user's step hooks run on every rank, and outside the step, where `.grad` is whole."""
        for optimizer in self.all:
            for hook in list(getattr(optimizer, _STEP_HOOKS[after]).values()):
                if hook != self._refuse_stray_step:
                    hook(optimizer, (optimizer,), {})

    @property
    def can_skip(self) -> bool:
        """Whether all can be given a divisor on the device, and do nothing if it is not finite."""
        return all(map(divides_in_kernel, self.all))

    def states(self, slots: Iterable[Slot]) -> list[dict[str, Any]]:
        pieces = [self.pieces[slot] for slot in slots if slot in self.pieces]
        states = (each.state.get(piece) for each in with_inner(self.all) for piece in pieces)
        return list({id(state): state for state in states if state}.values())

    def follow_masters(self, slots: Iterable[Slot]) -> None:
        """After these slots' units have been given other tensors as masters."""
        for slot in slots:
            if slot in self.pieces:
                _RAW_DATA.__set__(self.pieces[slot], self._master(slot))

    def new_state(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self.store and numel * dtype.itemsize >= stores.SMALLEST:
            return self.store.empty(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self._mesh.device)

    def on_device(self, tensor: Tensor) -> Tensor:
        """Unless it is offloaded."""
        return tensor if self.store and self.store.holds(tensor) else tensor.to(self._mesh.device)

    def step(self, used: list[Slot], divisor: float | Tensor, seed: int) -> None:
        """Update the masters with the reduced gradients over `divisor`."""
        mine = [slot for slot in used if slot in self.pieces and slot.own_numel]
        self._versions = []  # should this fail half-way, the weights still follow the masters
        try:
            for piece in self.pieces.values():
                piece.__class__ = nn.Parameter  # optimizers take their fast paths for this class
            self.joined.refresh(mine)
            for slot in mine:
                self.pieces[slot].grad = self._gradient(slot)
            for optimizer in self.all:
                slots = [s for s in mine if self._owners[s] is optimizer and self.steps_on(s)]
                if slots:
                    no_hooks = [
                        (vars(optimizer), table, OrderedDict[int, Any]()) for table in _STEP_HOOKS
                    ]
                    with swapped(no_hooks), self._drawing_alike(optimizer, seed):
                        self._step(optimizer, slots, divisor)
                optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers check it
            self.joined.give_back(mine)
        finally:
            for piece in self.pieces.values():
                piece.grad = None
                piece.__class__ = Piece

    def close(self) -> None:
        for piece in self.pieces.values():
            piece.__class__, piece.__dict__, piece.data = nn.Parameter, {}, piece.new_empty(0)
        for optimizer in self.all:
            optimizer.state.clear()
        self.pieces, self._slots, self._owners, self.all = {}, {}, {}, []
        self.joined.masters.clear()
        self.store = None

    def _step(self, optimizer: optim.Optimizer, slots: list[Slot], divisor: float | Tensor) -> None:
        pieces = [self.pieces[slot] for slot in slots]
        if divides_in_kernel(optimizer):
            if isinstance(divisor, Tensor):
                scaling = {"grad_scale": divisor, "found_inf": (~divisor.isfinite()).float()}
            else:
                scaling = {"grad_scale": pieces[0].new_full((), divisor, dtype=torch.float32)}
            with swapped([(vars(optimizer), name, value) for name, value in scaling.items()]):
                optimizer.step()
            return
        torch._foreach_div_([piece.grad for piece in pieces], divisor)  # type: ignore[misc,arg-type]
        addresses = [piece.data_ptr() for piece in pieces]
        optimizer.step()
        for slot, piece, address in zip(slots, pieces, addresses, strict=True):
            if piece.data_ptr() != address:  # the optimizer wrote `p.data = ...`
                piece.data = self._master(slot).copy_(piece.data)

    @contextmanager
    def _drawing_alike(self, optimizer: optim.Optimizer, seed: int) -> Iterator[None]:
        """Replicas would drift apart under an optimizer that draws random numbers."""
        wanted, device = (
            self._mesh.replicas.size > 1 and not is_elementwise(optimizer),
            self._mesh.device,
        )
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, enabled=wanted, device_type=device.type):
            if wanted:
                torch.default_generator.manual_seed(seed)
                if devices:
                    torch.get_device_module(device.type).manual_seed(seed)
            yield

    def _master(self, slot: Slot) -> Tensor:
        flat = self.joined.masters.get(slot, slot.of_shard(slot.unit.master))
        if flat is not None and is_elementwise(self._owners[slot]):
            return flat
        if flat is not None and slot.own_numel:
            return slot.record.shaped(flat)
        return slot.unit.master.new_zeros(()).expand(slot.record.shape)  # never gets a gradient

    def _gradient(self, slot: Slot) -> Tensor | None:
        shard = slot.unit.gradient
        assert shard is not None
        flat = self.joined.of(slot, shard) if slot in self.joined.masters else slot.of_shard(shard)
        if is_elementwise(self._owners[slot]):
            return flat
        return slot.record.shaped(flat) if self.steps_on(slot) else None

    def _bind(self, optimizer: optim.Optimizer, parameter: Tensor) -> nn.Parameter:
        if (slot := self._slots.get(id(parameter))) is None:
            raise stranger(optimizer, parameter)
        if slot in self.pieces:
            raise ConfigError(f"`{slot.record.name}` is in more than one optimizer or group.")
        if not (
            is_elementwise(optimizer)
            or slot.unit.holds_whole_tensors
            or self._mesh.shards.size == 1
        ):
            raise ConfigError(f"Give `{slot.record.name}` to its optimizer before set-up.")
        self._owners[slot] = optimizer
        if slot.record.split and slot.own_numel and not is_elementwise(optimizer):
            self.joined.add(slot)
        piece = nn.Parameter(self._master(slot), slot.unit.dtype.is_floating_point)
        vars(piece).update(user_attributes(parameter), _slot=slot)
        piece.__class__ = Piece
        if (state := optimizer.state.pop(parameter, None)) is not None:
            optimizer.state[piece] = dict(self._local_state(slot, state))
        self.pieces[slot] = piece
        return piece

    def _local_state(self, slot: Slot, state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """State from before set-up: Adagrad's from construction, or any from earlier steps."""
        record, unit = slot.record, slot.unit
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_meta:
                value = initial_state(self._owners[slot], key, value)
            if not isinstance(value, Tensor):
                yield key, value
            elif key in ("step", "mu_product", "eta", "mu") and not value.dim():
                on_device = any(g.get("fused") for g in self._owners[slot].param_groups)
                yield key, value.to(self._mesh.device) if on_device else value
            elif value.shape == record.shape and value.is_floating_point():
                shard = torch.empty(record.numel, dtype=unit.wide_dtype, device=self._mesh.device)
                record.shaped(shard).copy_(value)
                whole = slot.own_numel and not is_elementwise(self._owners[slot])
                yield key, record.shaped(shard) if whole else slot.part_of(shard)[slot.own].clone()
            else:
                yield key, value.to(self._mesh.device)

    def widen_masters(self, units: Iterable[Unit]) -> None:
        """A unit that was frozen in 16 bits gets fp32 masters when it first trains."""
        for unit in units:
            if unit.master.dtype != unit.wide_dtype:
                if self.store and self.store.holds(unit.master):
                    wide = self.store.empty(unit.shard_numel, unit.wide_dtype)
                    self.store.settle()
                    unit.master = wide.copy_(unit.master)
                else:
                    unit.master = unit.master.to(unit.wide_dtype)
                self.follow_masters(unit.slots)

    def _refuse_stray_step(self, *_: Any) -> None:
        raise ShoalError("An engine has taken this optimizer; call engine.step() instead.")

    def _refuse_partial_state(self, *_: Any) -> None:
        raise ShoalError(
            "An engine has taken this optimizer, so its state is laid out for this rank alone. "
            "Use engine.save() and engine.load(), or load a state_dict before building the engine."
        )
