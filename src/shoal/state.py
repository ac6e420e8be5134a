"""What a forward pass writes on the model: attributes, buffers, and the contents of containers."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_TORCHS_OWN = set(vars(nn.Module()))
_MISSING = object()


@dataclass(frozen=True)
class Note:
    """An attribute or buffer that forward writes."""

    module: nn.Module
    name: str

    @property
    def table(self) -> dict[str, Any]:
        return self.module._buffers if self.name in self.module._buffers else vars(self.module)


def own_copy(value: Any) -> Any:
    if type(value) is Tensor:
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list | set) else []


def is_same(now: Any, then: Any) -> bool:
    return now is then or (
        type(now) in (int, float, str) and type(then) is type(now) and now == then
    )


class State:
    """Until `restore`, the modules have copies of their tensors. Containers stay the same objects,
    since other code may hold them too."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        tables = [vars(module) for module in self._modules]
        values = (each for table in tables for each in table.values())
        containers = [*tables, *(each for each in values if isinstance(each, dict | list | set))]
        self._saved = {id(each): (each, copy.copy(each)) for each in containers}
        self._originals: dict[int, Tensor] = {}  # by the id of the copy
        copies: dict[int, Tensor] = {}
        for note, value in self._notes(self._modules):
            if type(value) is Tensor and value.layout == torch.strided:
                note.table[note.name] = clone = copies.setdefault(id(value), own_copy(value))
                self._originals[id(clone)] = value
        self._first = dict(self._notes(self._modules))

    def written(self, modules: Iterable[nn.Module]) -> Iterator[Note]:
        return (note for note, value in self._notes(modules) if self._differs(note, value))

    def restore(self) -> None:
        for container, saved in self._saved.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)

    def _differs(self, note: Note, value: Any) -> bool:
        if not is_same(value, self._first.get(note, _MISSING)):
            return True
        if (original := self._originals.get(id(value))) is not None:
            return type(value) is not Tensor or not torch.equal(value, original)
        now, then = _contents(value), _contents(self._saved.get(id(value), (None, None))[1])
        return len(now) != len(then) or not all(map(is_same, now, then))

    @staticmethod
    def _notes(modules: Iterable[nn.Module]) -> list[tuple[Note, Any]]:
        return [
            (Note(module, name), value)
            for module in modules
            for name, value in (vars(module) | module._buffers).items()
            if name not in _TORCHS_OWN
        ]
