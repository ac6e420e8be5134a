"""That the ranks of a tensor group work together, and that a plan leaves the model what it was."""

import struct
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry, agreed
from shoal.data.batches import fingerprint
from shoal.data.random_state import borrowed_generators, random_state, share_generators
from shoal.errors import ConfigError, MismatchError
from shoal.hooks import Handle, Hook, in_backward, pack_plain, swapped, unpack_plain, wrap_forward
from shoal.operations import tensors_in
from shoal.state import State
from shoal.structure import has_cached, is_cache
from shoal.tensor.group import PASS, WORK, Group
from shoal.tensor.layers import Forward, Local, Rows

_REQUEST = "work on the split model"
_ORDER = 1 << 45  # after the reads of weights that one rank may make alone
_REPORT = struct.Struct("<?QQ")
_COMPARED_CALLS = (0, 8, 128)
_TOLERANCES = {4: 2e-3, 2: 6e-2}  # by the bytes of the narrowest dtype; TF32 needs the first


class Together:
    """One rank alone in the model would wait in an exchange that no roll call could end."""

    def __init__(self, model: nn.Module, mesh: Mesh, group: Group) -> None:
        self._mesh, self._group, self._inputs = mesh, group, 0
        self._depth = 0
        self.handle = wrap_forward(model, self._forward)
        mesh.roll.servers[_REQUEST] = self._serve
        group.check_together = self._check

    def _forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # Reading a GPU's values would stall it. There, the gradients' check finds other batches.
        tensors = [each for each in tree_leaves((args, kwargs)) if type(each) is Tensor]
        self._check(PASS, fingerprint([each for each in tensors if each.is_cpu]))
        self._group.rejoin()
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1
            self._group.rejoin()

    def _check(self, work: int, inputs: int = 0) -> None:
        if not (self._depth or in_backward() or self._mesh.roll.is_narrowed):
            self._inputs = inputs
            self._mesh.roll.ask(_REQUEST, work, _ORDER + work)

    def _serve(self, request: Entry, wanted: bool) -> None:
        mesh = self._mesh
        draws = fingerprint(random_state(mesh.device)) if request.subject == PASS else 0
        shared = mesh.roll.share(_REPORT.pack(wanted, self._inputs * wanted, draws))
        reports = [_REPORT.unpack(each) for each in shared]
        firsts = [reports[rank - rank % mesh.tensor.size] for rank in range(mesh.size)]
        for rank, (report, first) in enumerate(zip(reports, firsts, strict=True)):
            if report[:2] != first[:2]:
                alone = f"only one of them {WORK[request.subject]}"
                fault = alone if report[0] != first[0] else "their inputs differ"
                raise agreed(
                    MismatchError(
                        f"Ranks {rank - rank % mesh.tensor.size} and {rank} each hold a part of "
                        f"the model, but {fault}. Ranks with one data_rank must do so together, "
                        "on the same batch; or run it inside engine.gathered()."
                    )
                )
        if reports != firsts:  # the parts of the model that are not split need the same dropout
            share_generators(mesh)


def compare_early(owners: dict[nn.Module, str], layers: dict[nn.Module, Local]) -> list[Handle]:
    """Each module also runs whole, at a few of its first calls.

    More than once, since weights that begin at or near zero hide any fault.
    """
    calls: Counter[nn.Module] = Counter()

    def call(owner: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if calls[owner] <= max(_COMPARED_CALLS) and not in_backward():
            inside = [layers[each] for each in owner.modules() if each in layers]
            is_plain = not any(has_cached(owner, each) for each in (*args, *kwargs.values()))
            if is_plain and all(layer.is_live for layer in inside):
                if calls[owner] in _COMPARED_CALLS:
                    _compare(owner, owners[owner], inside, forward, args, kwargs)
                calls[owner] += 1
        return forward(*args, **kwargs)

    return [wrap_forward(owner, partial(call, owner)) for owner in owners]


def _compare(
    owner: nn.Module, name: str, inside: list[Local], forward: Forward, *arguments: Any
) -> None:
    with swapped([(vars(layer), "enabled", False) for layer in inside]):
        expected = _trial(owner, inside, forward, *arguments)
    try:
        found = _trial(owner, inside, forward, *arguments)
    except (RuntimeError, ValueError, IndexError) as error:
        raise _wrong_plan(owner, name, f"fails ({error})") from error
    dtypes = [each.dtype for each in (*owner.parameters(), *expected)]
    tolerance = _TOLERANCES[min(4, *(max(dtype.itemsize, 2) for dtype in dtypes))]
    for ours, theirs in zip(found, expected, strict=True):
        # Attention maps are of this rank's heads, and a bad batch shows nothing.
        if ours.shape == theirs.shape and (size := theirs.float().norm()).isfinite():  # noqa: SIM102
            if not (ours.float() - theirs.float()).norm() <= tolerance * size:
                raise _wrong_plan(owner, name, "gives another result")


def _trial(
    owner: nn.Module, inside: list[Local], forward: Forward, args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """The outputs; the sums, which no residual hides; and the first input's gradient from those."""
    sums: list[Tensor] = []
    modules = [*owner.modules(), inside[0].group.model]
    with ExitStack() as stack:
        stack.callback(State(owner.modules()).restore)
        for module in owner.modules():  # they may collect what they see, as routers' losses do
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key in [key for key, hook in hooks.items() if not isinstance(hook, Hook)]:
                    del hooks[key]
        for module in (layer.module for layer in inside if isinstance(layer, Rows)):
            stack.enter_context(module.register_forward_hook(lambda *c: sums.append(c[2].clone())))
        for context in (
            swapped([(vars(each), "training", False) for each in modules]),
            borrowed_generators(next(owner.parameters()).device),
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(
                pack_plain, unpack_plain
            ),  # not a checkpoint's
        ):
            stack.enter_context(context)  # type: ignore[arg-type]
        args, kwargs = [*map(_inert, args)], {key: _inert(each) for key, each in kwargs.items()}
        inputs = [each.requires_grad_() for each in _floats([*args, *kwargs.values()][:1])]
        results = [each.clone() for each in _floats(forward(*args, **kwargs))] + sums
        if inputs and (sums := [each for each in sums if each.requires_grad]):
            probes = [torch.arange(each.numel()).cos().to(each).view(each.shape) for each in sums]
            results += torch.autograd.grad(sums, inputs, probes, materialize_grads=True)
    return [each.detach() for each in results]


def _inert(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return (
        None
        if is_cache(value)
        else type(value)(map(_inert, value))
        if type(value) in (list, tuple)
        else value
    )


def _floats(nest: Any) -> list[Tensor]:
    return [each for each in tensors_in(nest) if each.is_floating_point()]


def _wrong_plan(owner: nn.Module, name: str, outcome: str) -> ConfigError:
    return ConfigError(
        f"`{name}`, a {type(owner).__name__}, {outcome} when it is split as the tensor plan "
        "says. Each 'colwise' needs a 'rowwise' after it, with nothing between them that mixes the "
        "ranks' parts or brings in a whole activation. Give a fused projection 'packed_colwise:3', "
        "and a head count 'divide'; reshape with -1, not the input's width. With "
        "sequence_parallel, each norm must work token by token."
    )
