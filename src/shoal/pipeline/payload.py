"""A layer's output as JSON, with its tensors set aside. No pickle crosses between ranks."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.errors import CutError


class Payloads:
    """Every rank meets the model's own classes in its dry run, so their names are enough."""

    def __init__(self) -> None:
        self._classes: dict[str, type] = {_name(kind): kind for kind in (dict, list, tuple)}

    def encode(
        self, value: Any, arguments: Sequence[Any], store: Callable[[Tensor], Any], layer: str
    ) -> Any:
        def encode(value: Any) -> Any:
            if type(value) in (type(None), bool, int, float, str):
                return value
            if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
                return ["tensor", store(value)]
            if isinstance(value, dict) and not isinstance(value, defaultdict):
                items = [list(item) for item in value.items()]
            elif dataclasses.is_dataclass(value):
                items = [[f.name, getattr(value, f.name)] for f in dataclasses.fields(value)]
            elif isinstance(value, list | tuple):
                items = list(value)
            elif passed := [at for at, each in enumerate(arguments) if each is value]:
                return ["argument", passed[0]]  # such as a cache, of which each stage has its own
            else:
                raise CutError(
                    f"`{layer}` returns a {type(value).__name__}, which cannot be sent to the next "
                    "stage. Return dense tensors, numbers and None, in tuples, dicts or "
                    "dataclasses."
                )
            name = _name(type(value))
            self._classes[name] = type(value)
            return [name, [encode(item) for item in items]]

        return encode(value)

    def decode(self, value: Any, arguments: Sequence[Any], fetch: Callable[[Any], Tensor]) -> Any:
        if not isinstance(value, list):
            return value
        name, content = value
        if name == "tensor":
            return fetch(content)
        if name == "argument":
            return arguments[content]
        items = [self.decode(item, arguments, fetch) for item in content]
        kind: Any = self._classes[name]
        if issubclass(kind, dict):
            return kind(**dict(items)) if hasattr(kind, "__dataclass_fields__") else kind(items)
        if dataclasses.is_dataclass(kind):
            record = object.__new__(kind)  # type: ignore[arg-type]
            for field, item in items:
                object.__setattr__(record, field, item)
            return record
        return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
