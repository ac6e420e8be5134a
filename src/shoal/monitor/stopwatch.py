"""Divides one rank's time among phases. A phase inside another takes its time from that one."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch

PHASES = ("compute", "exchange", "optimizer", "data", "waiting", "other")
_MOST_MARKS = 4096


class Stopwatch:
    """On a GPU it reads the device's clock, by events, so it makes nothing wait until `take`."""

    def __init__(self, device: torch.device) -> None:
        self.labels = False  # for the profiler
        self._device, self._stack = device, ["data"]
        self._stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        self._seconds = Counter[str]()
        self._marks: list[tuple[str, Any]] = []
        self._mark()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        # All that a save or an evaluation does is its own.
        name = "other" if self._stack[-1] == "other" else name
        self._stack.append(name)
        self._mark()
        try:
            with torch.profiler.record_function(name) if self.labels else nullcontext():
                yield
        finally:
            self._stack.pop()
            self._mark()

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        self._mark()
        self._add_up(len(self._marks))
        seconds, self._seconds = self._seconds, Counter[str]()
        return {name: float(seconds[name]) for name in PHASES}

    def _add_up(self, count: int) -> None:
        marks, self._marks = self._marks[:count], self._marks[count - 1 :]
        if self._stream:
            marks[-1][1].synchronize()
        for (name, start), (_, end) in pairwise(marks):
            self._seconds[name] += start.elapsed_time(end) / 1000 if self._stream else end - start

    def _mark(self) -> None:
        moment: Any = time.perf_counter()
        if self._stream:
            moment = torch.Event(self._device, enable_timing=True)
            moment.record(self._stream)
        self._marks.append((self._stack[-1], moment))
        if len(self._marks) > _MOST_MARKS:
            self._add_up(_MOST_MARKS // 2)  # a GPU is long past these
