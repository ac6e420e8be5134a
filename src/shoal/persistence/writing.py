"""The background half of a save: every rank writes, then rank 0 publishes the manifest."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint import folder
from shoal.checkpoint.snapshot import Snapshot, merge
from shoal.collector import full_collections_put_off
from shoal.comm.transport import Paired
from shoal.errors import CheckpointError


class Saving(Future[Path]):
    """Gives the checkpoint's directory once it is durable. A failure never passes unseen."""

    def __init__(
        self,
        snapshot: Snapshot,
        line: Paired,
        tag: int,
        on_published: Callable[[folder.Manifest], None],
    ) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._seen = False
        self._snapshot, self._line, self._tag = snapshot, line, tag
        self._on_published = on_published
        atexit.register(self._fail_exit)
        threading.Thread(target=self._run, name="shoal-save").start()  # Python waits for it at exit

    @property
    def failed_unseen(self) -> bool:
        return self.done() and not self._seen and super().exception() is not None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen = True
        atexit.unregister(self._fail_exit)
        return error

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def _fail_exit(self) -> None:
        if self.failed_unseen:
            print(f"shoal.errors.CheckpointError: {self.exception()}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # an exit handler has no other way to set the status

    def _run(self) -> None:
        directory = self._snapshot.directory
        try:
            cause = self._write_everywhere()
        except Exception as error:
            cause = str(error) or repr(error)
        del self._snapshot, self._on_published
        if cause:
            self.set_exception(
                CheckpointError(
                    f"Saving {directory} failed; earlier checkpoints are whole. {cause}"
                )
            )
        else:
            atexit.unregister(self._fail_exit)
            self.set_result(directory)

    def _write_everywhere(self) -> str:
        """The cause of a failure, the same on every rank, or nothing."""
        line, snapshot = self._line, self._snapshot
        try:
            snapshot.write()
            report = json.dumps(snapshot.fragment)
        except Exception as error:
            report = json.dumps({"failure": f"Rank {line.rank}: {error}"})
        reports = line.collect(report.encode(), self._tag, at=[0])
        with full_collections_put_off():
            cause = self._publish([*map(json.loads, reports)]) if line.rank == 0 else ""
        causes = line.collect(cause.encode(errors="replace"), self._tag, at=range(line.size))
        return causes[0].decode()

    def _publish(self, reports: list[folder.Manifest]) -> str:
        directory = self._snapshot.directory
        try:
            if failures := [each["failure"] for each in reports if "failure" in each]:
                raise CheckpointError(failures[0])
            folder.publish(directory, manifest := merge(reports))
        except Exception as error:
            with suppress(OSError):  # on a full disk, the next try needs this room
                folder.abandon(directory)
            return str(error) or repr(error)
        with suppress(OSError):  # the checkpoint is safe, and the next save tidies again
            self._on_published(manifest)
        return ""
