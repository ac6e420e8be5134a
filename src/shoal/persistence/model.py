"""The model's part of a checkpoint: its masters and buffers, under its own names."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.checkpoint import folder, huggingface
from shoal.checkpoint.files import Form
from shoal.checkpoint.reader import Checkpoint, Copy
from shoal.checkpoint.snapshot import Snapshot
from shoal.checkpoint.weights_file import WeightsFile
from shoal.comm.mesh import Mesh
from shoal.errors import CheckpointError, listing
from shoal.structure import named_persistent_buffers, plain_name
from shoal.zero.sharding import Sharding
from shoal.zero.unit import AVERAGE, Slot


class ModelState:
    def __init__(
        self,
        model: nn.Module,
        sharding: Sharding,
        mesh: Mesh,
        keeper_of: Callable[[nn.Module], int],
    ) -> None:
        """`keeper_of` gives the rank whose state of a module is the true one."""
        self._model, self._sharding, self._mesh, self._keeper_of = model, sharding, mesh, keeper_of
        self.slots = {plain_name(slot.record.name): slot for slot in sharding.custody.weights.slots}
        # Where each frozen weight already lies on disk, and its count of changes at that time.
        self._on_disk: dict[str, tuple[int, dict[str, Any]]] = {}
        self._stamps: dict[Path, object] = {}  # of those files

    def buffers(self) -> dict[str, Tensor]:
        return {plain_name(name): each for name, each in named_persistent_buffers(self._model)}

    def describe(self) -> dict[str, Any]:
        """The manifest's "model": each tensor's other names, and what an exported folder needs."""
        parameters = {n: [*map(plain_name, s.record.names[1:])] for n, s in self.slots.items()}
        first_names: dict[int, str] = {}
        buffers: dict[str, list[str]] = {}
        for name, buffer in self.buffers().items():
            first = first_names.setdefault(id(buffer), name)
            buffers.setdefault(first, []).extend([name] * (name != first))
        model: dict[str, Any] = {"parameters": parameters, "buffers": buffers}
        flags = {name: vars(s.record.parameter).get("exported") for name, s in self.slots.items()}
        model["not_exported"] = [name for name, flag in flags.items() if flag is False]
        return model | {
            "folder": huggingface.folder_plan(self._model, folder.exported_names(model))
        }

    def forms(self) -> dict[str, Form]:
        of_slots = {n: (s.unit.master.dtype, tuple(s.record.shape)) for n, s in self.slots.items()}
        return {**of_slots, **{n: (b.dtype, tuple(b.shape)) for n, b in self.buffers().items()}}

    def writes(self, slot: Slot) -> bool:
        """Replicas hold the same values, so they take turns."""
        replicas = self._mesh.replicas
        return slot.unit.is_first_copy(self._mesh) and slot.index % replicas.size == replicas.rank

    def already_saved(self, root: Path) -> dict[str, Any]:
        """The manifest's entries for the frozen weights that this folder has, unchanged."""
        intact = {path for path, stamp in self._stamps.items() if folder.stamp(path) == stamp}
        return {
            name: entry
            for name, (changes, entry) in self._on_disk.items()
            if changes == self.slots[name].changes
            and {root / file for file in folder.files_of([entry])} <= intact
        }

    def changes(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.slots[name].changes for name in names if name in self.slots}

    def note_saved(self, root: Path, manifest: folder.Manifest, changes: dict[str, int]) -> None:
        entries = {name: manifest["tensors"].get(f"model/{name}") for name in changes}
        self._on_disk = {
            name: (changes[name], entry)
            for name, entry in entries.items()
            if entry and entry["pieces"] and "/" in entry["pieces"][0]["file"]
        }
        files = folder.files_of(entry for _, entry in self._on_disk.values())
        self._stamps = {root / file: folder.stamp(root / file) for file in files}

    def save(self, snapshot: Snapshot, saved: Container[str], with_frozen: bool) -> None:
        trained, forms = self._sharding.optimizers.pieces, self.forms()
        left_out = []
        for name, slot in self.slots.items():
            frozen = not (slot.record.parameter.requires_grad and slot in trained)
            if frozen and not with_frozen:
                left_out.append(name)
            elif name not in saved and self.writes(slot):
                boxes = slot.boxes(slot.of_shard(slot.unit.master))
                snapshot.add(f"model/{name}", forms[name], boxes, frozen)
        if self._mesh.rank == 0:
            model, buffers = self.describe(), self.buffers()
            for name in model["buffers"]:
                snapshot.add_whole(f"model/{name}", buffers[name])
            model["left_out"] = {name: model["parameters"].pop(name) for name in left_out}
            snapshot.fragment["model"] = model
        extras = {
            name: snapshot.encode(module.get_extra_state(), f"extra_state/{name}")
            for name, module in self.with_extra_state().items()
            if self._keeper_of(module) == self._mesh.rank
        }
        snapshot.fragment.setdefault("model", {})["extra_state"] = extras

    def copies_from_checkpoint(
        self, checkpoint: Checkpoint, strict: bool
    ) -> tuple[list[str], list[Copy]]:
        """The names that the checkpoint fills, and the verified copies that do it."""
        names = folder.stored_names(checkpoint.manifest["model"])
        saved_as = {alias: f"model/{name}" for alias, name in names.items()}
        shapes = {alias: checkpoint.form(name)[1] for alias, name in saved_as.items()}
        left_out = checkpoint.left_out(
            name for name, s in self.slots.items() if not s.record.parameter.requires_grad
        )
        found = self._match(shapes, checkpoint.directory, strict, left_out)
        for slot in self.slots.values():
            if len({saved_as.get(plain_name(name)) for name in slot.record.names} - {None}) > 1:
                raise CheckpointError(f"{listing(slot.record.names)} are tied here, but were not.")
        self._sharding.optimizers.widen_masters(
            slot.unit
            for name, slot in self.slots.items()
            if name in found and checkpoint.form(saved_as[found[name]])[0] != slot.unit.master.dtype
        )
        boxes = self._boxes()
        return list(found), [
            copy
            for name, alias in found.items()
            for start, box in boxes[name]
            for copy in checkpoint.copies(saved_as[alias], start, box)
        ]

    def copies_from_files(
        self, paths: list[Path], strict: bool
    ) -> tuple[list[str], Iterable[Copy]]:
        stored = WeightsFile(
            paths, self._model, [a for each in self._aliases().values() for a in each]
        )
        found, boxes = (
            self._match(stored.shapes, paths[0], strict, stored.not_needed),
            self._boxes(),
        )
        shapes = self._shapes()
        copies = (stored.copies(alias, shapes[name], boxes[name]) for name, alias in found.items())
        return list(found), (copy for each in copies for copy in each)

    @torch.no_grad()
    def fill(
        self,
        names: list[str],
        copies: Iterable[Copy],
        restore_extras: Callable[[], None] = lambda: None,
    ) -> None:
        self._sharding.custody.weights.stand_still()
        for destination, values in copies:
            destination.copy_(values)
        slots = [self.slots[name] for name in names if name in self.slots]
        for slot in slots:
            slot.extras.pop(AVERAGE, None)  # it was of other weights
        restore_extras()
        self._sharding.loaded(slots, names)

    def set_extra_state(self, extras: dict[str, Any]) -> None:
        for name, module in self.with_extra_state().items():
            if name in extras:
                module.set_extra_state(extras[name])

    def with_extra_state(self) -> dict[str, nn.Module]:
        return {
            plain_name(f"{name}."): module
            for name, module in self._model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def _aliases(self) -> dict[str, list[str]]:
        of_slots = {n: [*map(plain_name, slot.record.names)] for n, slot in self.slots.items()}
        return of_slots | {name: [name] for name in self.buffers()}

    def _shapes(self) -> dict[str, Sequence[int]]:
        return {name: shape for name, (_, shape) in self.forms().items()}

    def _boxes(self) -> dict[str, list[tuple[Any, Tensor]]]:
        of_slots = {n: s.boxes(s.of_shard(s.unit.master)) for n, s in self.slots.items()}
        return of_slots | {name: [([0] * b.dim(), b)] for name, b in self.buffers().items()}

    def _match(
        self, stored: Mapping[str, Any], where: Path, strict: bool, not_needed: Container[str] = ()
    ) -> dict[str, str]:
        """For each of the model's tensors, the name that it has among the stored shapes."""
        aliases, shapes = self._aliases(), self._shapes()
        found = {name: a for name, each in aliases.items() for a in reversed(each) if a in stored}
        problems = {
            "of another shape": [
                f"{name} ({stored[alias]} there, {shapes[name]} here)"
                for name, alias in found.items()
                if stored[alias] not in (None, shapes[name])
            ]
        }
        if not strict:  # a tensor of another shape, such as a resized head, keeps its values
            found = {n: alias for n, alias in found.items() if stored[alias] in (None, shapes[n])}
            problems = {} if found else problems
        if strict or not found:
            known = {alias for each in aliases.values() for alias in each}
            problems["missing"] = [n for n in aliases if n not in found and n not in not_needed]
            problems["not in the model"] = [name for name in stored if name not in known]
        if told := [f"{kind}: {listing(names)}" for kind, names in problems.items() if names]:
            raise CheckpointError(f"{where} does not fit the model. Tensors {'; '.join(told)}.")
        return found
