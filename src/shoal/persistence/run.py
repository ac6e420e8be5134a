"""All of a checkpoint but the model and the user's `extra`: where the run stands."""

import secrets
from collections.abc import Callable, Container, Sequence

import torch
from torch.optim.lr_scheduler import LRScheduler

from shoal.checkpoint.files import checksum, raw
from shoal.checkpoint.reader import Checkpoint
from shoal.checkpoint.snapshot import Snapshot
from shoal.comm.mesh import Mesh
from shoal.data.position import Positions
from shoal.data.random_state import random_state, set_random_state
from shoal.errors import CheckpointError
from shoal.persistence.optimizers import plan_optimizers, save_optimizers
from shoal.persistence.schedulers import schedule_state, set_schedule_state
from shoal.zero.optimizers import Optimizers
from shoal.zero.unit import Slot
from shoal.zero.update import Updater


class RunState:
    def __init__(
        self,
        optimizers: Optimizers,
        schedulers: Sequence[LRScheduler],
        updater: Updater,
        positions: Positions,
        mesh: Mesh,
    ) -> None:
        self._optimizers, self._schedulers = optimizers, schedulers
        self._updater, self._positions, self._mesh = updater, positions, mesh
        self._name = secrets.token_hex(8)  # rank 0's is saved, and a resumed run keeps it
        self._scheduler_classes = [type(each).__name__ for each in schedulers]

    def save(self, snapshot: Snapshot, writes: Callable[[Slot], bool]) -> None:
        rank, fragment = self._mesh.rank, snapshot.fragment
        fragment["optimizers"] = save_optimizers(self._optimizers, snapshot, writes, rank == 0)
        fragment["random"], data_rank = [], self._mesh.data_rank
        if rank == self._mesh.data_twins[data_rank][0]:
            generators = snapshot.encode(random_state(self._mesh.device), f"random/{data_rank}")
            fragment["random"].append({"place": {"data": data_rank}, "state": generators})
        if rank == 0:
            fragment |= {
                "run": self._name,
                "schedulers": snapshot.encode(
                    [*map(schedule_state, self._schedulers)], "scheduler"
                ),
                "scheduler_classes": self._scheduler_classes,
                "progress": self._updater.progress(),
                "data": self._positions.state(),
            }

    def plan(self, checkpoint: Checkpoint, parts: Container[str]) -> Callable[[], None]:
        """Check and verify everything now, and return the function that all ranks then call."""
        manifest, rank = checkpoint.manifest, self._mesh.data_rank
        schedules = checkpoint.decode(manifest["schedulers"]) if "schedulers" in parts else []
        fits = self._scheduler_classes == manifest["scheduler_classes"]
        if "imported_from" in manifest:  # it names no classes
            keys = [each.state_dict().keys() for each in self._schedulers]
            fits = not keys or (len(keys) == len(schedules) == 1 and bool(keys[0] & schedules[0]))
        if "schedulers" in parts and not fits:
            raise CheckpointError(
                f"{checkpoint.directory} has the schedulers {manifest['scheduler_classes']}, not "
                f"{self._scheduler_classes}. To load the weights alone, pass weights_only=True."
            )
        restore_optimizers = "optimizers" in parts and plan_optimizers(self._optimizers, checkpoint)
        saving_ranks = len(saved := manifest["random"])
        generators = saved and checkpoint.decode(saved[rank % saving_ranks]["state"])

        def restore() -> None:
            # A rank that the saving job lacked keeps its own seed, if the script gave it one.
            seeds = self._mesh.roll.share(checksum(raw(torch.get_rng_state())).encode())
            if generators and (rank < saving_ranks or len(set(seeds)) == 1):
                set_random_state(generators, self._mesh.device)
            if restore_optimizers:
                restore_optimizers()
            for scheduler, state in zip(self._schedulers, schedules, strict=False):
                set_schedule_state(scheduler, state)
            self._updater.resume(manifest["progress"])
            self._positions.resume(manifest["data"])
            self._name = manifest["run"]

        return restore
