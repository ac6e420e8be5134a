"""That the ranks of a tensor group work together, and that a plan leaves the model what it was."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from shoal.hooks import Handle, swapped, wrap_forward
from shoal.structure import is_cache
from shoal.tensor.group import Group
from shoal.tensor.layers import Forward, Local, Rows

_REQUEST = "a pass of the split model"
_ORDER = 1 << 45  # after the reads of weights that one rank may make alone
_REPORT = struct.Struct("<?QQ")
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
        self._check(fingerprint([each for each in tensors if each.is_cpu]))
        self._group.rejoin()
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1
            self._group.rejoin()

    def _check(self, inputs: int = 0) -> None:
        in_backward = torch._C._current_graph_task_id() != -1
        if not (self._depth or in_backward or self._mesh.roll.is_narrowed):
            self._inputs = inputs
            self._mesh.roll.ask(_REQUEST, order=_ORDER)

    def _serve(self, request: Entry, wanted: bool) -> None:
        mesh = self._mesh
        draws = fingerprint(random_state(mesh.device))
        shared = mesh.roll.share(_REPORT.pack(wanted, self._inputs * wanted, draws))
        reports = [_REPORT.unpack(each) for each in shared]
        firsts = [reports[rank - rank % mesh.tensor.size] for rank in range(mesh.size)]
        for rank, (report, first) in enumerate(zip(reports, firsts, strict=True)):
            if report[:2] != first[:2]:
                fault = (
                    "only one of them ran it" if report[0] != first[0] else "their inputs differ"
                )
                raise agreed(
                    MismatchError(
                        f"Ranks {rank - rank % mesh.tensor.size} and {rank} each hold a part of "
                        f"the model, but {fault}. Ranks with one data_rank must run it together, "
                        "on the same batch; or run it inside engine.gathered()."
                    )
                )
        if reports != firsts:  # the parts of the model that are not split need the same dropout
            share_generators(mesh)


def compare_on_first_use(
    owners: dict[nn.Module, str], layers: dict[nn.Module, Local]
) -> list[Handle]:
    """The first module of each make also runs whole, on the first input that it gets."""
    done: set[object] = set()

    def compare(
        owner: nn.Module, make: object, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        inside = [layers[each] for each in owner.modules() if each in layers]
        if make not in done and all(layer.is_live for layer in inside):
            done.add(make)
            try:
                _compare(
                    owner,
                    owners[owner],
                    inside,
                    partial(
                        forward, *map(_inert, args), **{k: _inert(v) for k, v in kwargs.items()}
                    ),
                )
            except BaseException:
                done.remove(make)
                raise
        return forward(*args, **kwargs)

    def make_of(owner: nn.Module) -> object:
        return tuple((type(each), type(layers.get(each))) for each in owner.modules())

    return [wrap_forward(owner, partial(compare, owner, make_of(owner))) for owner in owners]


def _inert(value: Any) -> Any:
    return None if is_cache(value) else value.detach().clone() if torch.is_tensor(value) else value


def _compare(owner: nn.Module, name: str, inside: list[Local], call: Forward) -> None:
    with (
        _watching(owner, inside) as expected,
        swapped([(vars(e), "enabled", False) for e in inside]),
    ):
        expected.append(call())
    try:
        with _watching(owner, inside) as found:
            found.append(call())
    except (RuntimeError, ValueError, IndexError) as error:
        raise _wrong_plan(owner, name, f"fails ({error})") from error
    pairs = zip(*(_floats(each) for each in (found, expected)), strict=True)
    dtypes = [each.dtype for each in (*owner.parameters(), *_floats(expected))]
    tolerance = _TOLERANCES[min(4, *(max(dtype.itemsize, 2) for dtype in dtypes))]
    for ours, theirs in pairs:
        if ours.shape != theirs.shape:
            continue  # such as attention maps, which are of this rank's heads
        if (ours.float() - theirs.float()).norm() > tolerance * theirs.float().norm():
            raise _wrong_plan(owner, name, "gives another result")


@contextmanager
def _watching(owner: nn.Module, inside: list[Local]) -> Iterator[list[Any]]:
    """Collects the sums, in which a fault is not hidden by the residual, and leaves no trace."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        for layer in inside:
            if isinstance(layer, Rows):
                hook = layer.module.register_forward_hook(
                    lambda *call: outputs.append(call[2].clone())
                )
                stack.enter_context(hook)
        stack.enter_context(swapped([(vars(each), "training", False) for each in owner.modules()]))
        stack.enter_context(borrowed_generators(next(owner.parameters()).device))
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.no_grad())
        yield outputs


def _floats(nest: Any) -> list[Tensor]:
    return [
        each for each in tree_leaves(nest) if torch.is_tensor(each) and each.is_floating_point()
    ]


def _wrong_plan(owner: nn.Module, name: str, outcome: str) -> ConfigError:
    return ConfigError(
        f"The {type(owner).__name__} around `{name}` {outcome} when it is split as the tensor plan "
        "says. Each 'colwise' needs a 'rowwise' after it, with nothing between them that mixes the "
        "ranks' parts. Give a fused projection 'packed_colwise:3', and a head count 'divide'."
    )
