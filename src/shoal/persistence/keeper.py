"""`save`, `load` and `export` for one engine. All ranks have agreed to each call made here."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from shoal.checkpoint import export, folder, huggingface
from shoal.checkpoint.files import checksum, raw
from shoal.checkpoint.reader import Checkpoint
from shoal.checkpoint.snapshot import Snapshot, Staging
from shoal.checkpoint.weights_file import weight_files
from shoal.comm.mesh import Mesh
from shoal.comm.roll import Entry, agreed
from shoal.data.position import Positions
from shoal.errors import CheckpointError, by_rank
from shoal.persistence.model import ModelState
from shoal.persistence.optimizers import plan_optimizers, save_optimizers
from shoal.persistence.random_state import random_state, set_random_state
from shoal.persistence.termination import TERMINATION
from shoal.persistence.writing import Saving
from shoal.zero.sharding import Sharding
from shoal.zero.update import Updater


class Keeper:
    def __init__(
        self,
        model: nn.Module,
        sharding: Sharding,
        updater: Updater,
        schedulers: Sequence[LRScheduler],
        positions: Positions,
        mesh: Mesh,
    ) -> None:
        self._model, self._state = model, ModelState(model, sharding, mesh)
        self._optimizers, self._weights = sharding.optimizers, sharding.custody.weights
        self._updater, self._schedulers, self._positions = updater, schedulers, positions
        self._mesh, self._roll = mesh, mesh.roll
        self._staging = Staging()
        self._saving: Saving | None = None
        self._last_words: tuple[Path, Any, int | None] | None = None  # what SIGTERM saves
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

    def save(self, root: Path, extra: Any, keep: int | None) -> Saving:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise CheckpointError(f"keep must be None or a whole number from 1, not {keep!r}.")
        self.finish_saving()
        root = root.resolve()
        saved = self._state.already_saved(root) if self._mesh.rank == 0 else {}
        name, reused = self._from_rank_zero(root, lambda: [self._begin(root).name, list(saved)])
        snapshot = Snapshot(root / name, self._mesh.rank)
        snapshot.fragment["tensors"] |= {f"model/{name}": entry for name, entry in saved.items()}
        self._state.save(snapshot, set(reused))
        self._describe_run(snapshot, extra)
        snapshot.take(self._staging)
        self._roll.meet("the snapshot")  # a rank that could not take one must not be waited for
        note = partial(self._state.note_saved, root, changes=self._state.changes(self._state.slots))
        self._saving = Saving(snapshot, keep, self._mesh.side_line, self._roll.owner, note)
        self._adopt(root, extra, keep)
        return self._saving

    def save_and_stop(self) -> None:
        assert self._last_words is not None
        directory = self.save(*self._last_words).result()
        self._last_words = None
        if self._mesh.rank == 0:
            print(f"shoal: saved {directory} on SIGTERM.", file=sys.stderr, flush=True)
        if TERMINATION.release(self):
            raise SystemExit(128 + signal.SIGTERM)

    def load(self, source: str, missing_ok: bool, weights_only: bool, strict: bool) -> Any:
        self.finish_saving()
        path = Path(source).expanduser().resolve()
        # Rank 0 chooses, so that all read the same one while another job may be saving there.
        found = self._from_rank_zero(path, lambda: str(folder.newest(path) or ""))
        extra = None
        if found:
            extra = self._resume(Checkpoint(Path(found)), weights_only, strict)
        elif files := weight_files(path) or self._from_hub(source, missing_ok):
            names, copies = self._state.copies_from_files(files, strict)
            self._roll.meet("the check of the files")
            self._state.fill(names, copies)
            self._updater.statistics.remember()
            return None
        elif not missing_ok or any(path.glob("*.safetensors")) or any(path.glob("*.bin")):
            raise CheckpointError(f"There is no checkpoint, and no model.safetensors, in {path}.")
        if not weights_only and found != str(path):
            self._adopt(path, extra, None)
        return extra

    def export(self, path: Path, dtype: torch.dtype | None) -> None:
        """Rank 0 writes, and asks the others for one tensor at a time."""
        self._roll.servers["export"] = self._serve_export
        try:
            if self._mesh.rank == 0:
                source = export.Source(self._state.describe(), self._state.form, self._read)
                export.export(source, path, dtype)
            self._roll.meet("the end of export")
        finally:
            self._lent_to_export = None

    def close(self) -> None:
        self._staging, self._last_words = Staging(), None
        TERMINATION.release(self)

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

    def _describe_run(self, snapshot: Snapshot, extra: Any) -> None:
        rank, fragment = self._mesh.rank, snapshot.fragment
        fragment["optimizers"] = save_optimizers(
            self._optimizers, snapshot, self._state.writes, rank == 0
        )
        fragment["random"] = [snapshot.encode(random_state(self._mesh.device), f"random/{rank}")]
        if rank == 0:
            states = [scheduler.state_dict() for scheduler in self._schedulers]
            fragment["schedulers"] = snapshot.encode(states, "scheduler")
            fragment["progress"] = self._updater.progress()
            fragment["data"] = self._positions.state()
            fragment["extra"] = snapshot.encode(extra, "extra")
            fragment["scheduler_classes"] = [type(each).__name__ for each in self._schedulers]

    def _resume(self, checkpoint: Checkpoint, weights_only: bool, strict: bool) -> Any:
        """Everything is checked, on all ranks, before anything changes."""
        manifest = checkpoint.manifest
        names, copies = self._state.copies_from_checkpoint(checkpoint, strict)
        extra_state, extra = checkpoint.decode(
            [manifest["model"]["extra_state"], manifest["extra"]]
        )
        whole_run = bool(self._optimizers.all) and not weights_only
        restore_run = self._plan_run(checkpoint) if whole_run else lambda: None
        self._roll.meet("the check of the checkpoint")
        self._state.fill(names, copies)
        self._state.set_extra_state(extra_state)
        restore_run()
        self._updater.statistics.remember()
        self._state.note_saved(checkpoint.directory.parent, manifest, self._state.changes(names))
        return extra

    def _plan_run(self, checkpoint: Checkpoint) -> Callable[[], None]:
        manifest, rank = checkpoint.manifest, self._mesh.rank
        ours = [type(each).__name__ for each in self._schedulers]
        if ours != manifest["scheduler_classes"]:
            raise CheckpointError(
                f"{checkpoint.directory} has the schedulers {manifest['scheduler_classes']}, not "
                f"{ours}. To load the weights alone, pass weights_only=True."
            )
        restore_optimizers = plan_optimizers(self._optimizers, checkpoint)
        schedules = checkpoint.decode(manifest["schedulers"])
        generators = checkpoint.decode(manifest["random"][rank % len(manifest["random"])])

        def restore() -> None:
            # A rank that the saving job lacked keeps its own seed, if the script gave it one.
            seeded_alike = (
                len(set(self._roll.share(checksum(raw(torch.get_rng_state())).encode()))) == 1
            )
            if rank < len(manifest["random"]) or seeded_alike:
                set_random_state(generators, self._mesh.device)
            restore_optimizers()
            for scheduler, state in zip(self._schedulers, schedules, strict=True):
                scheduler.load_state_dict(state)
            self._updater.resume(manifest["progress"])
            self._positions.resume(manifest["data"])

        return restore

    def _from_hub(self, source: str, missing_ok: bool) -> list[Path]:
        could_be_a_name = not os.path.exists(source) and not source.startswith((".", "/", "~"))
        if missing_ok or not could_be_a_name or huggingface.base_of(self._model) is None:
            return []
        return weight_files(huggingface.download(source))

    def _adopt(self, root: Path, extra: Any, keep: int | None) -> None:
        if self._optimizers.all:
            self._last_words = root, extra, keep
            TERMINATION.defer_for(self)

    def _read(self, name: str) -> Tensor:
        if name not in self._state.slots:
            return self._state.buffers()[name]
        slot = self._state.slots[name]
        self._roll.ask("export", slot.index)
        assert self._lent_to_export is not None
        return slot.record.shaped(self._lent_to_export)

    def _serve_export(self, request: Entry, wanted: bool) -> None:
        self._lent_to_export = None
        self._lent_to_export = self._weights.read(self._weights.slots[request.subject])
