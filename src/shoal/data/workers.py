"""What a loader's worker processes need for a job to stop and resume exactly."""

import os
import random
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


class Seeded(list[int]):
    """A batch's indices. Arriving in a worker, they seed it.

    Augmentations then depend on the batch alone, not on what that worker has read before.
    """

    def __init__(self, indices: list[int], origin: tuple[int, ...]) -> None:
        super().__init__(indices)
        self._origin = origin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _arrive, (list(self), self._origin)


def _arrive(indices: list[int], origin: tuple[int, ...]) -> list[int]:
    if torch.utils.data.get_worker_info() is not None:
        for_torch, for_python, for_numpy = np.random.SeedSequence(origin).generate_state(3).tolist()
        torch.default_generator.manual_seed(for_torch)
        random.seed(for_python)
        np.random.seed(for_numpy)
    return indices


def start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    """Schedulers send SIGTERM to every process, and a dead worker would end the last step."""
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()
    if users is not None:
        users(worker)


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
