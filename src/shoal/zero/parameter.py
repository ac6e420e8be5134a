"""What a model's parameters are while an engine holds them.

Every torch operation on one passes through `_dispatch`, wherever it is written. So a read finds
the weight present, an edit reaches the master, and no hook on the model's outputs is needed.
"""

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal.comm import parts
from shoal.comm.roll import Roll
from shoal.errors import ShoalError
from shoal.kernels import Kernels
from shoal.kernels.destination import Destination, to_autograd
from shoal.operations import Effect, Operation, StandIn, effect_of, written_by
from shoal.structure import Record
from shoal.zero.accumulation import Accumulation
from shoal.zero.saved import is_alias_of, saving_places
from shoal.zero.unit import Slot
from shoal.zero.weights import Weights


@dataclass
class Custody:
    """What the parameters of one engine have in common."""

    roll: Roll
    weights: Weights
    accumulation: Accumulation
    kernels: Kernels

    def slot_of(self, parameter: Tensor) -> Slot | None:
        return self.weights.by_parameter.get(id(parameter))

    def slots_of(self, parameters: Iterable[Tensor] | None) -> list[Slot]:
        """All of them, for None."""
        slots = self.weights.slots if parameters is None else [*map(self.slot_of, parameters)]
        if None in slots:
            raise ShoalError("Expected parameters that the model had when the engine was built.")
        return slots  # type: ignore[return-value]


class _Held(Tensor):
    _slot: Slot
    _custody: Custody
    _is_joined: bool  # it stands for the whole of a weight that is split over the tensor group

    @classmethod
    def __torch_function__(
        cls, func: Operation, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and any(issubclass(each, StandIn) for each in types):
            return NotImplemented
        with DisableTorchFunctionSubclass():
            return _dispatch(func, args, kwargs or {})

    def _ordinary(self) -> Tensor:
        """The weights as an ordinary tensor on the same memory."""
        with DisableTorchFunctionSubclass():
            _make_present([present := _join(self)])
            return present.detach()

    def _copy(self) -> Tensor:
        """In the dtype that the model came in, since a copy has no engine to mix precisions."""
        values, record = self._ordinary(), self._slot.record
        return values.to(record.dtype if values.dtype == record.compute_dtype else None, copy=True)


class WeightView(_Held):
    """A tensor on a parameter's memory: `p.data`, `p.detach()`, `p[0]`, a `state_dict` entry."""

    _generation: int

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._ordinary().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)


class HeldParameter(_Held, nn.Parameter):
    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        return self._custody.accumulation.gradient(self._slot)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._custody.accumulation.set_gradient(self._slot, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        plain = nn.Parameter(self._copy(), self.requires_grad)
        vars(plain).update(copy.deepcopy(user_attributes(self), memo))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


def user_attributes(parameter: Tensor) -> dict[str, Any]:
    return {
        name: value for name, value in vars(parameter).items() if name not in _Held.__annotations__
    }


def hold(slot: Slot, custody: Custody) -> None:
    slot.version = slot.record.parameter._version
    for parameter in slot.parameters:
        is_joined = parameter is not slot.part.parameter
        vars(parameter).update(_slot=slot, _custody=custody, _is_joined=is_joined)
        parameter.__class__ = HeldParameter


def let_go(slot: Slot) -> None:
    for parameter in slot.parameters:
        parameter.__class__ = nn.Parameter
        parameter.__dict__ = user_attributes(parameter)


def _held_in(values: Any) -> Iterator[_Held]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _held_in(value)
        # A view outlives its engine as a plain copy of the values.
        elif isinstance(value, _Held) and value._custody.weights.units:
            yield value


@torch._disable_dynamo  # which weights are present is nothing that a compiled graph may assume
def _dispatch(func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    effect = effect_of(func)
    if effect is Effect.BOOKKEEPING:
        return func(*args, **kwargs)
    if effect is Effect.IGNORED:
        return None
    if effect in (Effect.ASSIGN, Effect.RESHAPE) and isinstance(args[0], HeldParameter):
        return _assign(args[0], args[1] if effect is Effect.ASSIGN else None)
    written = written_by(func, args, kwargs)
    if targets := list(_held_in([written])):
        _edit(func, args, kwargs, targets)
        return written
    return _read(func, args, kwargs)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: HeldParameter) -> Tensor:
        ctx.split = part._slot.record.split
        return part._custody.weights.joined(part._slot).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return parts.take(gradient, ctx.split)


def _join(held: _Held) -> _Held:
    """For a split parameter, which has no values itself, a copy that has them all."""
    if not (held._is_joined and isinstance(held, HeldParameter)):
        return held
    return _as_view(_Join.apply(held._slot.part.parameter.requires_grad_(held.requires_grad)), held)


def _make_present(operands: list[_Held]) -> None:
    for view in (each for each in operands if each._is_joined):
        if view._generation != (weights := view._custody.weights).generation:  # type: ignore[attr-defined]
            _refill(view, view._slot.record, weights.joined(view._slot))
    transient = [each for each in operands if _comes_and_goes(each)]
    for weights in dict.fromkeys(each._custody.weights for each in transient):
        mine = [each for each in transient if each._custody.weights is weights]
        stale = [each for each in mine if getattr(each, "_generation", -1) != weights.generation]
        weights.require([each._slot.unit for each in stale])
        for view in stale:
            if isinstance(view, WeightView):
                _refill(view, view._slot.part, view._slot.part.parameter.data)


def _comes_and_goes(held: _Held) -> bool:
    return held._slot.unit.comes_and_goes and not held._is_joined


def _refill(view: Any, record: Record, values: Tensor) -> None:
    record.shaped(values.new_empty(0).set_(view.untyped_storage())).copy_(values)
    view._generation = view._custody.weights.generation


def _read(func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = list(_held_in((args, tuple(kwargs.values()))))
    if not operands:
        return func(*args, **kwargs)
    kernels = operands[0]._custody.kernels
    plain_head = func is F.linear and not any(each._slot.record.split for each in operands)
    if plain_head and (unmade := kernels.head.defer(*args, **kwargs)) is not None:
        return unmade
    if any(each._is_joined for each in operands):
        args, kwargs = tree_map_only(HeldParameter, _join, (args, kwargs))
        operands = list(_held_in((args, tuple(kwargs.values()))))
    _make_present(operands)
    transformed = torch._C._are_functorch_transforms_active()
    transient = [
        (each, each._slot, each._custody.weights)
        for each in operands
        if _comes_and_goes(each) and torch.is_grad_enabled() and not transformed
    ]
    with saving_places(transient) if transient else nullcontext():
        if (result := kernels.run(func, _destination, args, kwargs)) is not None:
            return result
        result = _run_in_one_dtype(func, args, kwargs, operands)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # a write could not reach the master
    for output in result if isinstance(result, list | tuple) else (result,):
        if type(output) is Tensor:
            _hold_if_view(output, operands)
    return result


def _destination(weight: Tensor) -> Destination | None:
    if not isinstance(weight, HeldParameter):
        return to_autograd if type(weight) is Tensor else None
    return functools.partial(weight._custody.accumulation.gradients.destination, weight._slot)


def _run_in_one_dtype(func: Operation, args: Any, kwargs: Any, operands: list[_Held]) -> Any:
    """In fp32 where a weight asks for it, or where autocast is not there to settle a mixture."""
    records, device = [each._slot.record for each in operands], operands[0].device.type
    if not any(record.widens_inputs for record in records):
        narrowed = any(record.compute_dtype.itemsize < record.dtype.itemsize for record in records)
        if not narrowed or torch.is_autocast_enabled(device):
            return func(*args, **kwargs)
        plain = (each for each in tree_leaves(args) if type(each) in (Tensor, nn.Parameter))
        if not any(each.dtype == torch.float32 and each.dim() for each in plain):
            return func(*args, **kwargs)

    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    kept = int(effect_of(func) is Effect.EDIT)  # the tensor being written must stay the same one
    with torch.autocast(device, enabled=False):
        return func(*args[:kept], *tree_map_only(Tensor, widen, args[kept:]), **kwargs)


def _hold_if_view(output: Tensor, operands: list[_Held]) -> None:
    for operand in operands:
        if is_alias_of(output, operand):
            _as_view(output, operand)


def _as_view(tensor: Any, of: _Held) -> WeightView:
    vars(tensor).update({name: getattr(of, name) for name in _Held.__annotations__})
    tensor._generation, tensor.__class__ = of._custody.weights.generation, WeightView
    return tensor


def _assign(parameter: HeldParameter, value: Tensor | None) -> None:
    if value is parameter:  # `model.to(...)` with nothing to change
        return
    form = (parameter.shape, parameter.device, parameter.dtype)
    if value is None or (value.shape, value.device, value.dtype) != form:
        raise ShoalError(
            f"The dtype, device and shape of `{parameter._slot.record.name}` are fixed while an "
            "engine holds it. Set them before building the engine, use Config(precision=...) for "
            "16 bits, and change values with `copy_`."
        )
    _make_present([present := _join(parameter)])
    data = _as_view(present.data, present)  # as in plain torch, the version counter is left alone
    _edit(Tensor.copy_, (data, value), {}, [data])


def _edit(func: Operation, args: Any, kwargs: dict[str, Any], targets: list[_Held]) -> None:
    """Run an in-place operation on whole true values, and keep rank 0's result."""
    slot, custody = targets[0]._slot, targets[0]._custody
    if custody.weights.lent:
        raise ShoalError(
            f"`{slot.record.name}` is not among the gathered parameters, or this view of it was "
            "taken outside `gathered()`."
        )
    if any(each._slot.record.split and not each._is_joined for each in targets):
        raise ShoalError(f"`{slot.record.name}` is split, so its own layer cannot edit it.")
    custody.roll.meet(f"an edit of {slot.record.name}")
    true_values: dict[Slot, Tensor] = {}

    def widen(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(_on_true_values(each, true_values) for each in value)
        if isinstance(value, _Held):
            return _on_true_values(value, true_values)
        narrow = isinstance(value, Tensor) and value.dtype == slot.unit.dtype
        return value.to(slot.unit.wide_dtype) if narrow else value

    with torch.no_grad():
        func(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        for target in targets:
            target._custody.weights.write(target._slot, true_values[target._slot])
            torch.autograd.graph.increment_version(
                target._slot.parameters if target._is_joined else target
            )
            target._slot.version = target._slot.record.parameter._version
    custody.weights.changed()


def _on_true_values(value: Any, true_values: dict[Slot, Tensor]) -> Any:
    """What `value` would be if its parameter held the whole master."""
    if not isinstance(value, _Held) or not value._custody.weights.units:
        return value
    slot = value._slot
    if value.dtype != slot.unit.dtype:
        raise ShoalError(f"Cannot edit `{slot.record.name}` through a view of another dtype.")
    if slot not in true_values:
        true_values[slot] = value._custody.weights.read(slot)
    if isinstance(value, HeldParameter):
        return slot.record.shaped(true_values[slot])
    return true_values[slot].as_strided(value.shape, value.stride(), value.storage_offset())
