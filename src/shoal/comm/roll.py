"""The roll call: before any exchange, every rank says what it wants.

A *call* (`meet`) goes ahead once every rank is in it, and ranks in different calls get an error.
A *request* (`ask`) is served by all ranks at their next roll call, whatever they came for. So
ranks that take different paths through a model, or run different numbers of batches, still make
the same exchanges in the same order, and that order never depends on timing.
"""

import functools
import json
import operator
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from shoal.comm.transport import Paired
from shoal.errors import (
    OUT_OF_MEMORY,
    CheckpointError,
    CutError,
    MismatchError,
    PeerCheckpointError,
    PeerError,
    PeerLeftError,
    by_rank,
)

_ENTRY = struct.Struct("<bqiid96s")
_FAILURE, _REQUEST, _CALL = range(3)  # in order of precedence
# A rank that fails in the middle of an exchange must not be taken for its part of it.
_ENTRY_TAG = 1
_IF_IT_FINISHED = {
    _CALL: " If that rank simply finished: every rank must make this call.",
    _REQUEST: " If that rank simply finished: keep it in engine.barrier(), or use engine.export().",
}
_FAILURE_PATIENCE = 5.0  # seconds; after that a failing rank reports its error alone


class Entry(NamedTuple):
    kind: int
    order: int  # the lowest is served first, which lets a rank that lags catch up
    owner: int
    subject: int
    value: float
    verb: str


# Takes the request being served, and whether this rank made that very request.
Server = Callable[[Entry, bool], None]


@dataclass
class Register:
    """What the engines of a process have in common, so that they serve each other's requests."""

    rolls: weakref.WeakValueDictionary[int, "Roll"] = field(
        default_factory=weakref.WeakValueDictionary
    )
    opened: int = 0
    waiting: str = ""  # the call or request that this rank has posted
    narrowed: "tuple[Roll, Paired | None] | None" = None  # see `Roll.within`
    broken: str = ""  # why the ranks can no longer be trusted to be in step


class Roll:
    def __init__(self, transport: Paired, register: Register) -> None:
        self.servers: dict[str, Server] = {}
        self.abandon_step = lambda: None
        self._transport, self._register = transport, register
        self.owner = register.opened
        register.opened += 1
        register.rolls[self.owner] = self

    def meet(self, call: str, flags: int = 0) -> int:
        """Wait until every rank is in `call`. Returns the bits that any of them set in `flags`."""
        self._refuse_if_narrowed(call)
        with _plainly():
            entries = self._attend(Entry(_CALL, 0, self.owner, 0, flags, call))
        return functools.reduce(operator.or_, (int(entry.value) for entry in entries))

    def ask(
        self, verb: str, subject: int = 0, order: int = 0, value: float = 0.0, local: bool = False
    ) -> None:
        """Wait until all ranks have served this request. A `local` one concerns one stage only."""
        self._refuse_if_narrowed(verb, local)
        with _plainly():
            self._attend(Entry(_REQUEST, order, self.owner, subject, value, verb))

    def share(self, message: bytes, tag: int = 0) -> list[bytes]:
        """Every rank's message, all of one length. Only for ranks that have just agreed to."""
        if self._register.broken:
            raise PeerError(f"The ranks are out of step after an error: {self._register.broken}")
        transport = self._register.narrowed[1] if self._register.narrowed else self._transport
        try:
            return transport.share(message, tag) if transport else [message]
        except BaseException as error:
            self._register.broken = f"{type(error).__name__}: {error}"
            raise

    @contextmanager
    def within(self, section: Paired | None) -> Iterator[None]:
        """While a pipeline's stages work apart, each holds the roll call among its own ranks."""
        self._register.narrowed = self, section
        try:
            yield
        finally:
            self._register.narrowed = None

    @property
    def is_narrowed(self) -> bool:
        return self._register.narrowed is not None

    def keep_step(self, patient: bool) -> None:
        """Inside `within`, serve the stage's other ranks until they have come this far."""
        if self._register.narrowed and (section := self._register.narrowed[1]):
            with _plainly(), _waiting(section, patient):
                self._attend(Entry(_CALL, 0, self.owner, 0, 0, "a pipeline's action"))

    def close(self) -> None:
        self.servers, self.abandon_step = {}, lambda: None

    def share_any(self, message: bytes) -> list[bytes]:
        lengths = [int.from_bytes(each) for each in self.share(len(message).to_bytes(8))]
        padded = self.share(message.ljust(max(lengths)))
        return [each[:length] for each, length in zip(padded, lengths, strict=True)]

    def share_json(self, value: Any) -> list[Any]:
        return [json.loads(each) for each in self.share_any(json.dumps(value).encode())]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error inside, on any rank, raises on all the others at their next roll call."""
        try:
            yield
        except Exception as error:
            if _is_out_of_memory(error) and OUT_OF_MEMORY not in getattr(error, "__notes__", ()):
                error.add_note(OUT_OF_MEMORY)
            if not getattr(error, "known_to_all_ranks", False):
                self._tell(error)
            raise

    def _refuse_if_narrowed(self, verb: str, local: bool = False) -> None:
        narrowed = self._register.narrowed
        if narrowed and not (local and narrowed[0] is self):
            whose = "" if narrowed[0] is self else ", for another engine's model,"
            raise CutError(
                f"`{verb}`{whose} needs every rank, but inside loss_fn the stages of a pipeline "
                "work apart. Do it outside train_step() and evaluate()."
            )

    def _tell(self, error: Exception) -> None:
        self._abandoning(error)
        patient = isinstance(error, CheckpointError)  # the others may be reading for a long time
        with _waiting(self._transport, patient), suppress(PeerError):
            self.share(_encode(Entry(_FAILURE, 0, self.owner, 0, 0, "")), _ENTRY_TAG)
            self.share_json(f"{type(error).__name__}: {error}"[:2000])

    def _abandoning(self, error: Exception) -> Exception:
        """Wherever each rank hears of an error, all drop the same gradients: all of them."""
        for roll in list(self._register.rolls.values()):
            roll.abandon_step()
        return agreed(error)

    def _attend(self, mine: Entry) -> list[Entry]:
        message = _encode(mine)
        mine = _decode(message)
        while True:
            self._register.waiting = mine.verb
            try:
                messages = self.share(message, _ENTRY_TAG)
            except PeerError as error:
                hint = _IF_IT_FINISHED[mine.kind] if isinstance(error, PeerLeftError) else ""
                raise PeerError(f"{error} This rank was waiting in {mine.verb}.{hint}") from None
            finally:
                self._register.waiting = ""
            # Thousands of ranks say only a few different things.
            decoded = {each: _decode(each) for each in set(messages)}
            entries, first = list(decoded.values()), min(decoded.values())
            if first.kind == _FAILURE:
                rank, cause = next(pair for pair in enumerate(self.share_json("")) if pair[1])
                kind = PeerCheckpointError if cause.startswith("CheckpointError") else PeerError
                raise self._abandoning(kind(f"Rank {rank} failed with {cause}"))
            if first.kind == _REQUEST:
                self._serve(first, first == mine)
                if first == mine:
                    return entries
            elif len({(entry.owner, entry.verb) for entry in entries}) == 1:
                return entries
            else:
                raise self._abandoning(_mismatch([decoded[each] for each in messages]))

    def _serve(self, request: Entry, wanted: bool) -> None:
        roll = self._register.rolls.get(request.owner)
        if roll is None or request.verb not in roll.servers:
            self._register.broken = "Another rank uses an engine that this rank does not hold."
            raise MismatchError(f"{self._register.broken} Build and keep engines on every rank.")
        roll.servers[request.verb](request, wanted)


@contextmanager
def _waiting(transport: Paired, patient: bool) -> Iterator[None]:
    timeout = transport.timeout
    transport.timeout = timeout if patient else min(timeout, _FAILURE_PATIENCE)
    try:
        yield
    finally:
        transport.timeout = timeout


@contextmanager
def _plainly() -> Iterator[None]:
    """Requests are served in the middle of anything, and must not take on its modes."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableFuncTorch(),
        _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext(),
    ):
        yield


def _is_out_of_memory(error: Exception) -> bool:
    kinds = MemoryError | torch.OutOfMemoryError
    return isinstance(error, kinds) or "can't allocate memory" in str(error)


def agreed(error: Exception) -> Exception:
    """Mark an error that every rank is raising, so that `together` does not pass it on."""
    error.known_to_all_ranks = True  # type: ignore[attr-defined]
    return error


def _encode(entry: Entry) -> bytes:
    return _ENTRY.pack(*entry[:-1], entry.verb.encode())


def _decode(message: bytes) -> Entry:
    *numbers, verb = _ENTRY.unpack(message)
    return Entry._make([*numbers, verb.rstrip(b"\0").decode(errors="ignore")])


def _mismatch(entries: list[Entry]) -> MismatchError:
    one_engine = len({entry.owner for entry in entries}) == 1
    calls = (each.verb if one_engine else f"{each.verb} of engine {each.owner}" for each in entries)
    return MismatchError(
        f"The ranks are in different calls ({by_rank(calls)}). Every rank must make this call, "
        "as often as the others: look for an `if rank == 0`, or for unequal numbers of batches."
    )
