"""What is saved beside the weights: tensors such as masks, and the state of attached objects."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shoal.checkpoint.reader import Checkpoint, Copy
from shoal.checkpoint.snapshot import Snapshot
from shoal.errors import CheckpointError, ConfigError, listing
from shoal.structure import plain_name
from shoal.zero.unit import MASK, Slot

_PREFIX = "beside"


def save_extras(slots: Iterable[Slot], snapshot: Snapshot) -> None:
    for slot in slots:
        for kind, values in slot.extras.items():
            name = f"{_PREFIX}/{kind}/{plain_name(slot.record.name)}"
            snapshot.add(name, (values.dtype, slot.record.shape), slot.boxes(values))


def plan_extras(
    slots: list[Slot], checkpoint: Checkpoint, device: torch.device, masks_only: bool
) -> Callable[[], None]:
    """Check and verify everything now, and return the function that gives these slots theirs."""
    by_name = {plain_name(slot.record.name): slot for slot in slots}
    extras: dict[Slot, dict[str, torch.Tensor]] = {slot: {} for slot in slots}
    copies: list[Copy] = []
    for name in (each for each in checkpoint.manifest["tensors"] if each.startswith(f"{_PREFIX}/")):
        _, kind, owner = name.split("/", 2)
        if (slot := by_name.get(owner)) and (kind == MASK or not masks_only):
            values = torch.empty(slot.own_numel, dtype=checkpoint.form(name)[0], device=device)
            extras[slot][kind] = values
            for start, box in slot.boxes(values):
                copies += checkpoint.copies(name, start, box)

    def apply() -> None:
        for destination, values in copies:
            destination.copy_(values)
        for slot, loaded in extras.items():
            if not masks_only:
                slot.extras.clear()
            slot.extras.update(loaded)

    return apply


class Attached(dict[str, Any]):
    def add(self, name: str, companion: object) -> None:
        if name in self:
            raise ConfigError(f"Something is attached as {name!r} already.")
        self[name] = companion

    def tell(self, method: str, *args: object) -> None:
        for companion in [each for each in self.values() if hasattr(each, method)]:
            getattr(companion, method)(*args)


def stateful(attached: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in attached.items() if hasattr(each, "state_dict")}


def plan_attached(attached: dict[str, Any], checkpoint: Checkpoint) -> Callable[[], None]:
    saved, here = checkpoint.decode(checkpoint.manifest.get("attached", {})), stateful(attached)
    if odd := saved.keys() ^ here.keys():
        raise CheckpointError(
            f"{checkpoint.directory} and this engine differ in what is attached: {listing(odd)}. "
            "Attach the same things before load(), or pass weights_only=True."
        )

    def apply() -> None:
        for name, each in here.items():
            each.load_state_dict(saved[name])

    return apply
