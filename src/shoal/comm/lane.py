"""Where exchanges and transfers run: in line, or beside the computation."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

Wait = Callable[[], None]


class Lane:
    """Runs jobs in order. The caller leaves a job's buffers alone until it has waited."""

    overlaps = False

    def run(self, job: Callable[[], None]) -> Wait:
        job()
        return lambda: None


class StreamLane(Lane):
    """A side stream. Waiting orders the current stream after the job; the host goes on."""

    overlaps = True

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device.type)
        self._stream = self._module.Stream(device, priority=-1)

    def run(self, job: Callable[[], None]) -> Wait:
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            job()
        done = self._stream.record_event()

        def wait(job: object = job) -> None:  # the job keeps its buffers from being used again
            self._module.current_stream().wait_event(done)

        return wait


class ThreadLane(Lane):
    """For a disk's transfers."""

    overlaps = True

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "shoal-disk")

    def run(self, job: Callable[[], None]) -> Wait:
        return self._thread.submit(job).result


def lane_for(device: torch.device) -> Lane:
    return Lane() if device.type == "cpu" else StreamLane(device)


def read_later(tensor: torch.Tensor) -> Callable[[], Any]:
    """Its values as numbers. Reading waits for these alone, while the device works on."""
    if tensor.is_cpu:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
    copied.record()

    def read() -> Any:
        copied.synchronize()
        return copy.tolist()

    return read
