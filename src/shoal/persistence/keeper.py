"""`save`, `load` and `export` for one engine. All ranks have agreed to each call made here."""

import inspect
import os
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from shoal.checkpoint import deepspeed, export, folder, huggingface
from shoal.checkpoint.reader import Checkpoint
from shoal.checkpoint.snapshot import Snapshot, Staging
from shoal.checkpoint.weights_file import weight_files
from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry, agreed
from shoal.data.position import Positions
from shoal.errors import CheckpointError, by_rank, listing
from shoal.persistence.extras import Attached, plan_attached, plan_extras, save_extras, stateful
from shoal.persistence.model import ModelState
from shoal.persistence.optimizers import group_members
from shoal.persistence.run import RunState
from shoal.persistence.termination import TERMINATION
from shoal.persistence.writing import Saving
from shoal.zero.sharding import Sharding
from shoal.zero.update import Updater


@dataclass(frozen=True)
class Order:
    """What to save, and where."""

    root: Path
    extra: Any
    keep: int | None = None
    frozen: bool = True
    as_of: int | None = None  # the step that `extra` is from, if that is not the saved one


@dataclass(frozen=True)
class Wanted:
    """What to load, beside the weights."""

    parts: frozenset[str]
    strict: bool

    @classmethod
    def of(cls, weights_only: bool, without: Collection[str], strict: bool) -> "Wanted":
        if isinstance(without, str) or not {*without} <= {"optimizers", "schedulers"}:
            raise CheckpointError(f'without lists "optimizers" or "schedulers", not {without!r}.')
        parts = frozenset({"progress", "optimizers", "schedulers"}).difference(without)
        return cls(frozenset() if weights_only else parts, strict)


class Keeper:
    _made: ClassVar[int] = 0
    # For each folder that was saved to: the keepers that existed then, less those that carry on it.
    _strangers: ClassVar[dict[Path, set[int]]] = {}

    def __init__(
        self,
        model: nn.Module,
        sharding: Sharding,
        updater: Updater,
        schedulers: Sequence[LRScheduler],
        positions: Positions,
        mesh: Mesh,
        keeper_of: Callable[[nn.Module], int],
    ) -> None:
        self._model, self._state = model, ModelState(model, sharding, mesh, keeper_of)
        self._optimizers, self._weights = sharding.optimizers, sharding.custody.weights
        self._updater = updater
        self._run = RunState(sharding.optimizers, schedulers, updater, positions, mesh)
        self._mesh, self._roll = mesh, mesh.roll
        self.attached = Attached()
        self._staging = Staging()
        self._saving: Saving | None = None
        self._last_words: Order | None = None  # SIGTERM's save
        self._stopping = False
        self._passed_over: set[Path] = set()
        self._number, Keeper._made = Keeper._made, Keeper._made + 1
        self._lent_to_export: Tensor | None = None

    @property
    def failed_unseen(self) -> bool:
        return self._saving is not None and self._saving.failed_unseen

    @property
    def told_to_stop(self) -> bool:
        return self._last_words is not None and TERMINATION.requested

    def finish_saving(self) -> None:
        """Wait for the save under way. If it failed and some rank has not seen that, all raise."""
        saving, self._saving = self._saving, None
        if saving is not None:
            wait([saving])
            unseen = b"\1" in self._roll.share(bytes([saving.failed_unseen]))
            if (error := saving.exception()) and unseen:
                raise agreed(CheckpointError(str(error)))

    def save(self, order: Order, on_sigterm: bool) -> Saving:
        root, keep = order.root, order.keep
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise CheckpointError(f"keep must be None or a whole number from 1, not {keep!r}.")
        self.finish_saving()
        self._claim(root)
        saved = self._state.already_saved(root) if self._mesh.rank == 0 and order.frozen else {}
        choice, reused = self._from_rank_zero(root, lambda: [self._begin(root).name, list(saved)])
        snapshot = Snapshot(root / choice, self._mesh.rank)
        snapshot.fragment["tensors"] |= {f"model/{name}": entry for name, entry in saved.items()}
        self._state.save(snapshot, set(reused), order.frozen)
        self._run.save(snapshot, self._state.writes)
        save_extras(filter(self._state.writes, self._weights.slots), snapshot)
        self._save_extra(snapshot, order.extra, order.as_of)
        # There may be no room for a copy of offloaded state, so training waits for its writing.
        store = self._weights.store
        snapshot.take(self._staging, leave=store.holds if store else lambda _: False)
        self._roll.meet("the snapshot")  # a rank that could not take one must not be waited for
        changes = self._state.changes(self._state.slots)

        def published(manifest: folder.Manifest) -> None:
            self._state.note_saved(root, manifest, changes)
            folder.tidy(root / choice, keep, self._passed_over)

        self._saving = Saving(snapshot, self._mesh.side_line, self._roll.owner, published)
        if on_sigterm:
            self._adopt(order)
        wait([self._saving] if store else [])
        return self._saving

    def save_and_stop(self) -> None:
        """Other engines get one step of this one in which to reach their own boundaries."""
        assert self._last_words is not None
        directory = self.save(self._last_words, True).result()
        if self._mesh.rank == 0:
            print(f"shoal: saved {directory} on SIGTERM.", file=sys.stderr, flush=True)
        if self._roll.meet("the exit", TERMINATION.release(self) or self._stopping):
            raise SystemExit(128 + signal.SIGTERM)
        self._stopping = True

    def load(self, source: str, missing_ok: bool, wanted: Wanted, on_sigterm: bool) -> Any:
        self.finish_saving()
        path = Path(source).expanduser().resolve()
        path = path.parent if path.name == folder.MANIFEST else path
        # Rank 0 chooses, so that all read the same one while another job may be saving there.
        found, foreign = self._from_rank_zero(
            path, lambda: [str(find(path) or "") for find in (folder.newest, deepspeed.find)]
        )
        extra = None
        if found:
            extra = self._resume(Checkpoint(Path(found)), wanted)
        elif foreign:
            groups = group_members(self._optimizers) or None
            with_state = bool(groups) and "optimizers" in wanted.parts
            extra = self._resume(deepspeed.Imported(Path(foreign), groups, not with_state), wanted)
        elif files := weight_files(path) or self._from_hub(source, missing_ok):
            names, copies = self._state.copies_from_files(files, wanted.strict)
            self._roll.meet("the check of the files")
            self._state.fill(names, copies)
            self._updater.statistics.remember()
            return None
        elif others := sorted(path.glob(f"*/{folder.MANIFEST}")):
            names_of = listing(each.parent for each in others)
            raise CheckpointError(f"{path} has only renamed checkpoints; name one: {names_of}.")
        elif (path / "adapter_config.json").exists():
            raise CheckpointError(f"{path} is an adapter; load it with PeftModel.from_pretrained.")
        elif (
            not missing_ok
            or folder.CHECKPOINT.fullmatch(path.name)
            or any(path.glob("*.safetensors"))
            or any(path.glob("*.bin"))
        ):
            raise CheckpointError(f"There is no checkpoint, and no model.safetensors, in {path}.")
        if on_sigterm and wanted.parts and str(path) not in (found, foreign):
            self._adopt(Order(path, extra))
        return extra

    def export(self, path: Path, dtype: torch.dtype | None) -> None:
        """Rank 0 writes, and asks the others for one tensor at a time."""
        if lost := self._state.with_extra_state():
            warnings.warn(
                f"An export leaves out {listing(f'{n}_extra_state' for n in lost)}.", stacklevel=3
            )
        self._roll.servers["export"] = self._serve_export
        try:
            if self._mesh.rank == 0:
                forms, read = self._state.forms(), partial(self._read, self._state.buffers())
                source = export.Source(self._state.describe(), forms.__getitem__, read)
                export.export(source, path, dtype)
            self._roll.meet("the end of export")
        finally:
            self._lent_to_export = None

    def close(self) -> None:
        self._staging, self._last_words, self.attached = Staging(), None, Attached()
        TERMINATION.release(self)

    def _claim(self, root: Path) -> None:
        """Engines that work side by side would prune and resume each other's checkpoints."""
        if self._number in self._strangers.get(root, ()):
            raise CheckpointError(f"Another engine has saved to {root}; give each its own folder.")
        self._strangers[root] = set(range(Keeper._made)) - {self._number}

    def _begin(self, root: Path) -> Path:
        try:
            return folder.begin(root, self._updater.steps)
        except OSError as error:
            raise CheckpointError(f"Cannot save in {root}: {error}") from None

    def _from_rank_zero(self, path: Path, choose: Callable[[], Any]) -> Any:
        choice = choose() if self._mesh.rank == 0 else None
        self._roll.meet("the choice of a checkpoint")
        paths, choices = zip(*self._roll.share_json([str(path), choice]), strict=True)
        if len(set(paths)) > 1:
            raise agreed(
                CheckpointError(f"All ranks must name one shared folder ({by_rank(paths)}).")
            )
        return choices[0]

    def _save_extra(self, snapshot: Snapshot, extra: Any, as_of: int | None) -> None:
        if inspect.isroutine(extra):
            extra = extra()  # on every rank, since it may be collective
        states = {name: each.state_dict() for name, each in stateful(self.attached).items()}
        if self._mesh.rank == 0:
            snapshot.fragment["attached"] = snapshot.encode(states, "attached")
            snapshot.fragment["extra"] = snapshot.encode(extra, "extra")
            snapshot.fragment["extra_step"] = self._updater.steps if as_of is None else as_of

    def _resume(self, checkpoint: Checkpoint, wanted: Wanted) -> Any:
        """Everything is checked, on all ranks, before anything changes."""
        manifest = checkpoint.manifest
        names, copies = self._state.copies_from_checkpoint(checkpoint, wanted.strict)
        extra_state, extra = checkpoint.decode(
            [manifest["model"]["extra_state"], manifest["extra"]]
        )
        whole_run = bool(self._optimizers.all) and bool(wanted.parts)
        slots = [self._state.slots[name] for name in names if name in self._state.slots]
        restore_extras = plan_extras(
            slots, checkpoint, self._mesh.device, masks_only=not wanted.parts
        )
        rest = (
            [self._run.plan(checkpoint, wanted.parts), plan_attached(self.attached, checkpoint)]
            if whole_run
            else []
        )
        self._roll.meet("the check of the checkpoint")
        self._state.fill(names, copies, restore_extras)
        self._state.set_extra_state(extra_state)
        for restore in rest:
            restore()
        if whole_run and extra is not None and manifest["extra_step"] != self._updater.steps:
            warnings.warn(
                f"SIGTERM saved step {self._updater.steps} with the `extra` of step "
                f"{manifest['extra_step']}. Give save() a function as `extra` to keep it current.",
                stacklevel=2,
            )
        root = checkpoint.directory.parent
        self._strangers.get(root, set()).discard(self._number)
        self._passed_over = set(
            takewhile(checkpoint.directory.__ne__, folder.checkpoints(root)[::-1])
        )
        self._updater.statistics.remember()
        self._state.note_saved(root, manifest, self._state.changes(names))
        return extra

    def _from_hub(self, source: str, missing_ok: bool) -> list[Path]:
        could_be_a_name = not os.path.exists(source) and not source.startswith((".", "/", "~"))
        if missing_ok or not could_be_a_name or huggingface.base_of(self._model) is None:
            return []
        return weight_files(huggingface.download(source))

    def _adopt(self, order: Order) -> None:
        if self._optimizers.all:
            as_of = None if inspect.isroutine(order.extra) else self._updater.steps
            self._last_words = replace(order, as_of=as_of)
            TERMINATION.defer_for(self)

    def _read(self, buffers: dict[str, Tensor], name: str) -> Tensor:
        if name in buffers:
            return buffers[name]
        slot = self._state.slots[name]
        self._roll.ask("export", slot.index)
        assert self._lent_to_export is not None
        return slot.record.shaped(self._lent_to_export)

    def _serve_export(self, request: Entry, wanted: bool) -> None:
        self._lent_to_export = None
        self._lent_to_export = self._weights.read(self._weights.slots[request.subject])
