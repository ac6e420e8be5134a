"""Where exchanges run: beside the computation on a GPU, and in line on the CPU."""

from collections.abc import Callable

import torch

Wait = Callable[[], None]


class Lane:
    """Runs jobs in order. The caller keeps a job's buffers alive and unchanged until it waits."""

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
        return lambda: self._module.current_stream().wait_event(done)


def lane_for(device: torch.device) -> Lane:
    return Lane() if device.type == "cpu" else StreamLane(device)
