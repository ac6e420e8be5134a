"""Gives the masters and buffers their first values: rank 0's, or an initialiser's."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor, nn

from shoal.comm.mesh import Mesh
from shoal.comm.roll import agreed
from shoal.errors import ConfigError, listing
from shoal.structure import is_transformers, named_persistent_buffers, plain_name
from shoal.zero.parameter import user_attributes
from shoal.zero.unit import Slot
from shoal.zero.weights import Weights

Initialiser = Callable[[nn.Module], object]

_BATCH = 1 << 18  # elements


class Filler:
    def __init__(self, model: nn.Module, weights: Weights, mesh: Mesh) -> None:
        self._model, self._weights, self._mesh = model, weights, mesh
        on_meta = [slot.index for slot in weights.slots if slot.record.parameter.is_meta]
        buffers = [name for name, buffer in model.named_buffers() if buffer.is_meta]
        on_meta, self._empty_buffers = mesh.roll.share_json([on_meta, buffers])[0]
        # How often the constructor wrote each parameter that rank 0 has no values for.
        self._empty = {
            weights.slots[i]: weights.slots[i].record.parameter._version for i in on_meta
        }

    @torch.no_grad()
    def take_values(self) -> None:
        """Move the parameters into their units, a few at a time, and the buffers to the device."""
        device = self._mesh.device
        for (dtype, is_empty), alike in groupby(
            self._weights.slots, lambda slot: (slot.unit.master_dtype, slot in self._empty)
        ):
            for slots in _in_batches(alike):
                self._take(slots, dtype, is_empty)
        self._weights.changed()
        moved: dict[int, tuple[Tensor, Tensor]] = {}
        for module in self._model.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and id(buffer) not in moved:
                    empty = buffer.is_meta
                    new = (
                        _unset(torch.empty_like(buffer, device=device))
                        if empty
                        else buffer.to(device)
                    )
                    moved[id(buffer)] = buffer, new
                module._buffers[name] = buffer if buffer is None else moved[id(buffer)][1]

    def _take(self, slots: list[Slot], dtype: torch.dtype, is_empty: bool) -> None:
        sizes = [slot.record.numel for slot in slots]
        flat = torch.empty(sum(sizes), dtype=dtype, device=self._mesh.device)
        pairs = list(zip(slots, flat.split(sizes), strict=True))
        if is_empty:
            _unset(flat)
        else:
            for slot, values in pairs if self._mesh.rank == 0 else ():
                slot.record.shaped(values).copy_(slot.record.parameter)
            self._mesh.world.broadcast(flat)
        for slot, values in pairs:
            self._weights.set(slot, values)
            slot.record.parameter.grad = None
            replace_data(slot.record.parameter, values.data)  # with a version counter of its own
            self._weights.attach(slot)

    @torch.no_grad()
    def initialise(self, init: Initialiser | None) -> dict[str, str]:
        """Each write to a held parameter is an edit, so only one is ever whole at a time.

        Returns the tensors that still wait for a checkpoint's values, each with the cause.
        """
        versions = {slot: slot.version for slot in self._empty}
        fresh = {name: self._model.get_buffer(name) for name in self._empty_buffers}
        fresh_versions = {name: buffer._version for name, buffer in fresh.items()}
        replayed = init is None and not any(map(is_transformers, self._model.modules()))
        if init is not None:
            init(self._model)
        elif self._empty or self._empty_buffers:
            self._run_own_initialisers()
        unset = [s.record.name for s in self._empty if _is_unset(self._weights.own(s), s)]
        for name, buffer in fresh.items():
            now = self._model.get_buffer(name)
            untouched = now is buffer and now._version == fresh_versions[name]
            if now.isnan().any() if now.is_floating_point() else untouched and now.numel():
                unset.append(name)
        lost = [s for s, writes in self._empty.items() if writes > s.version - versions[s]]
        causes = {
            s.record.name: "Only the model's constructor initialises" for s in lost if replayed
        }
        causes |= dict.fromkeys(unset, "No initialiser sets")
        causes = {k: v for each in self._mesh.roll.share_json(causes) for k, v in each.items()}
        loadable = dict(named_persistent_buffers(self._model))
        refuse_unset({k: v for k, v in causes.items() if k in fresh and k not in loadable})
        share_buffers(self._model.buffers(), self._mesh)
        return {plain_name(name): cause for name, cause in causes.items()}

    def _run_own_initialisers(self) -> None:
        pending = {id(slot.record.parameter) for slot in self._empty}
        pending |= {id(self._model.get_buffer(name)) for name in self._empty_buffers}
        with self._shielding(self._model.modules(), pending):
            self._reset(self._model, set(pending), set())

    def _reset(self, module: nn.Module, pending: set[int], seen: set[nn.Module]) -> None:
        """Children first, as constructors run."""
        if module in seen:
            return
        seen.add(module)
        if is_transformers(module):
            for each in (*module.modules(), *module.parameters(), *module.buffers()):
                vars(each).pop("_is_hf_initialized", None)
            module.initialize_weights()  # type: ignore[operator]
            for layer in module.modules():
                _reset_adapters(layer)
            return
        for child in module.children():
            self._reset(child, pending, seen)
        # A tied weight keeps what its first module gave it.
        with self._shielding([module], pending):
            for method in ("reset_parameters", "_reset_parameters"):
                if hasattr(type(module), method):
                    getattr(module, method)()
                    break
        pending -= {id(each) for each in module._parameters.values()}
        _reset_adapters(module)
        if hasattr(type(module), "init_weights"):
            module.init_weights()  # type: ignore[operator]
        elif hasattr(type(module), "_init_weights"):
            module.apply(module._init_weights)  # type: ignore[arg-type]

    @contextmanager
    def _shielding(self, modules: Iterable[nn.Module], pending: set[int]) -> Iterator[None]:
        """Initialisers write to stand-ins for the tensors that have their values already."""
        swapped = [
            (table, name, tensor)
            for module in modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None and id(tensor) not in pending and not tensor.is_meta
        ]
        for table, name, tensor in swapped:
            table[name] = torch.empty_like(tensor, device="meta")  # type: ignore[assignment]
        try:
            yield
        finally:
            for table, name, tensor in swapped:
                table[name] = tensor  # type: ignore[assignment]


def _in_batches(slots: Iterable[Slot]) -> Iterator[list[Slot]]:
    """So that small tensors share one exchange."""
    batch: list[Slot] = []
    size = 0
    for slot in slots:
        if batch and size + slot.record.numel > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(slot)
        size += slot.record.numel
    yield batch


def refuse_unset(causes: dict[str, str]) -> None:
    if causes:
        cause = next(iter(causes.values()))
        raise agreed(
            ConfigError(
                f"{cause} {listing(name for name in causes if causes[name] == cause)}, and the "
                "meta device kept no values. Pass Engine(..., init=function), set them in a "
                "reset_parameters() method, or, if a state dict holds them, call engine.load()."
            )
        )


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """`parameter.data = data`, which torch refuses to and from the meta device."""
    if parameter.is_meta == data.is_meta:
        parameter.data = data
        return
    replacement = nn.Parameter(data, parameter.requires_grad)
    vars(replacement).update(user_attributes(parameter))
    torch.utils.swap_tensors(parameter, replacement)


@contextmanager
def swapping(model: nn.Module) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, which forbid `replace_data`."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    yield
    for layer in layers:
        layer._flat_weight_refs = [w if w is None else weakref.ref(w) for w in layer._flat_weights]


def share_buffers(buffers: Iterable[Tensor], mesh: Mesh, source: int = 0) -> None:
    """Give every rank one rank's values. All ranks must have agreed to this."""
    dense = [buffer for buffer in buffers if buffer.layout == torch.strided]
    for dtype in dict.fromkeys(buffer.dtype for buffer in dense if mesh.size > 1):
        alike = [buffer for buffer in dense if buffer.dtype == dtype]
        flat = torch.cat([buffer.detach().reshape(-1) for buffer in alike])
        mesh.world.broadcast(flat.view(torch.uint8), source)
        for buffer, values in zip(alike, flat.split([b.numel() for b in alike]), strict=True):
            # Most never differ, and an expanded one cannot be written.
            if not torch.equal(buffer, values.view(buffer.shape)):
                buffer.data.copy_(values.view(buffer.shape))


def _reset_adapters(layer: nn.Module) -> None:
    """LoRA's B matrix is a plain Linear, but must start at zero."""
    if hasattr(type(layer), "reset_lora_parameters"):
        for adapter in layer.r:  # type: ignore[union-attr]
            layer.reset_lora_parameters(adapter, True)  # type: ignore[operator]


def _unset(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def _is_unset(shard: Tensor, slot: Slot) -> bool:
    if shard.is_floating_point():
        return bool(shard.isnan().any())
    return slot.version == 0 and slot.record.numel > 0
