"""Letters between the ranks of a pipeline: a note in JSON, and tensors of any shape.

Sending never waits for the receiver, and a thread takes letters in as they come. So any order of
work that respects the model's own dependencies is free of deadlock.
"""

import json
import queue
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.lane import Wait
from shoal.comm.transport import Paired
from shoal.geometry import round_up

_ALIGNMENT = 64
_LENGTH = 8  # bytes, before the header


class Letter(NamedTuple):
    note: Any
    tensors: list[Tensor]


class _Arrival(NamedTuple):
    key: str
    letter: Letter
    confirmed: int  # how many of this rank's letters the sender had by then
    waits: list[dist.Work]


class Post:
    """On GPUs the tensors go by `groups`, each from one rank to one, so that none waits in line."""

    def __init__(
        self,
        line: Paired,
        groups: Mapping[tuple[int, int], dist.ProcessGroup],
        device: torch.device,
    ) -> None:
        self._line, self._groups, self._device = line, groups, device
        self._arrivals: dict[int, queue.SimpleQueue[_Arrival | Exception]] = {}
        self._early: dict[str, _Arrival] = {}
        self._unconfirmed: dict[int, deque[Wait]] = defaultdict(deque)  # they keep their buffers
        self._confirmed: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        for pair in groups:  # NCCL's first send blocks until it is received, so it is made here
            self._move(*pair, torch.zeros(1, device=device)).wait()

    def expect(self, counts: Mapping[int, int]) -> None:
        """Take in exactly this many letters from each rank."""
        for peer, count in counts.items():
            if peer != self._line.rank:
                self._arrivals[peer] = queue.SimpleQueue()
                threading.Thread(target=self._take_in, args=(peer, count), daemon=True).start()

    def send(self, peer: int, key: str, letter: Letter) -> None:
        tensors = [tensor.detach() for tensor in letter.tensors]
        if peer == self._line.rank:
            self._early[key] = _Arrival(key, Letter(letter.note, tensors), 0, [])
            return
        forms = [_form(tensor) for tensor in tensors]
        header = json.dumps([key, letter.note, self._received[peer], forms]).encode()
        header = len(header).to_bytes(_LENGTH) + header
        apart = [self._goes_apart(form) for form in forms]
        starts = _starts(len(header), forms, apart)
        body = self._line.scratch(starts[-1], torch.uint8)
        body[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        works = []
        for tensor, form, start, is_apart in zip(tensors, forms, starts, apart, strict=False):
            room = self._room(form) if is_apart else body[start:]
            _shaped(room, form).copy_(tensor)
            if is_apart:
                works.append(self._move(self._line.rank, peer, room))
        sent = self._line.send(peer, body)

        def wait() -> None:
            sent()
            for work in works:
                work.wait()

        self._unconfirmed[peer].append(wait)

    def receive(self, peer: int, key: str) -> Letter:
        while key not in self._early:
            if isinstance(arrival := self._arrivals[peer].get(), Exception):
                raise arrival
            self._early[arrival.key] = arrival
            self._received[peer] += 1
            self._confirm(peer, arrival.confirmed - self._confirmed[peer])
        arrival = self._early.pop(key)
        for work in arrival.waits:
            work.wait()
        return arrival.letter

    def settle(self) -> None:
        """Let go of all buffers. Every rank must be known to have had its letters."""
        for peer, waits in self._unconfirmed.items():
            self._confirm(peer, len(waits))

    def _confirm(self, peer: int, count: int) -> None:
        for _ in range(count):
            self._unconfirmed[peer].popleft()()
            self._confirmed[peer] += 1

    def _take_in(self, peer: int, count: int) -> None:
        arrivals = self._arrivals[peer]
        try:
            for _ in range(count):
                arrivals.put(self._open(peer, self._line.receive(peer)))
        except Exception as error:
            arrivals.put(error)

    def _open(self, peer: int, body: Tensor) -> _Arrival:
        end = _LENGTH + int.from_bytes(body[:_LENGTH].numpy().tobytes())
        key, note, confirmed, forms = json.loads(body[_LENGTH:end].numpy().tobytes())
        apart = [self._goes_apart(form) for form in forms]
        tensors, works = [], []
        for form, start, is_apart in zip(forms, _starts(end, forms, apart), apart, strict=False):
            if is_apart:
                room = self._room(form)
                works.append(self._move(peer, self._line.rank, room))
                tensors.append(_shaped(room, form))
            else:
                device = self._device if form[3] == self._device.type else "cpu"
                tensors.append(_shaped(body[start:], form).to(device, copy=True))
        return _Arrival(key, Letter(note, tensors), confirmed, works)

    def _goes_apart(self, form: list[Any]) -> bool:
        return bool(self._groups and form[3] == self._device.type and _bytes(form))

    def _room(self, form: list[Any]) -> Tensor:
        return torch.empty(_bytes(form), dtype=torch.uint8, device=self._device)

    def _move(self, sender: int, receiver: int, tensor: Tensor) -> dist.Work:
        group = self._groups[sender, receiver]
        return (group.send if sender == self._line.rank else group.recv)(
            [tensor], 1 - group.rank(), 0
        )


def _form(tensor: Tensor) -> list[Any]:
    stride = torch.empty_like(tensor, device="meta").stride()  # dense, in the same memory order
    return [str(tensor.dtype).removeprefix("torch."), tensor.shape, stride, tensor.device.type]


def _bytes(form: list[Any]) -> int:
    return torch.Size(form[1]).numel() * getattr(torch, form[0]).itemsize


def _starts(header: int, forms: list[list[Any]], apart: list[bool]) -> list[int]:
    sizes = [0 if is_apart else _bytes(form) for form, is_apart in zip(forms, apart, strict=True)]
    return list(accumulate(round_up(size, _ALIGNMENT) for size in (header, *sizes)))


def _shaped(room: Tensor, form: list[Any]) -> Tensor:
    return room[: _bytes(form)].view(getattr(torch, form[0])).as_strided(form[1], form[2])
