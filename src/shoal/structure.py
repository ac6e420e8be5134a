"""What a model is made of: its logical parameters, and the blocks they are used in."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shoal.errors import ConfigError
from shoal.geometry import Split

T = TypeVar("T")

ROOT = 0  # the block of all that is small, tied or otherwise needed throughout a pass
_MERGE_BELOW = 1 << 20  # elements; for less, an exchange is all latency


@dataclass(eq=False)
class Record:
    """One logical parameter, however many names it has and however it is sharded."""

    names: list[str]
    parameter: nn.Parameter
    shape: torch.Size
    stride: tuple[int, ...]  # dense, in the parameter's own memory order
    dtype: torch.dtype  # as the model came
    device: torch.device  # likewise
    compute_dtype: torch.dtype
    widens_inputs: bool = False  # operations on it run in fp32, whatever autocast says
    block: int = ROOT
    holders: tuple[int, ...] = (0,)  # the pipeline ranks that have it
    split: Split | None = None  # over the tensor group
    part: "Record" = field(init=False, repr=False)  # what this rank computes with
    partly_used: bool = False  # it is not split, yet each rank has only a share of its gradient

    def __post_init__(self) -> None:
        self.part = self

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return self.shape.numel()

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride)


def describe(model: nn.Module) -> list[Record]:
    records: dict[int, Record] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) not in records:
            _check_plain(name, parameter)
            stride = torch.empty_like(parameter, device="meta").stride()
            dtype = parameter.dtype
            records[id(parameter)] = Record(
                [], parameter, parameter.shape, stride, dtype, parameter.device, dtype
            )
        records[id(parameter)].names.append(name)
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and any(True for _ in module.parameters()):
            raise ConfigError(f"`{name or 'model'}` is a TorchScript module; pass the original.")
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ConfigError(f"Pass the model itself, not a {type(module).__name__} around it.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ConfigError(
                f"`{name}` has max_norm, which rewrites different rows on each rank. Remove it, "
                "and renormalise the weight after each step."
            )
    return list(records.values())


def _check_plain(name: str, parameter: nn.Parameter) -> None:
    if type(parameter).__module__.startswith("shoal."):
        raise ConfigError(f"`{name}` belongs to another engine; call that engine's close() first.")
    if isinstance(parameter, nn.UninitializedParameter):
        raise ConfigError(f"`{name}` is lazy and has no shape yet; run one forward pass first.")
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        raise ConfigError(
            f"`{name}` is a {type(parameter).__name__} with layout {parameter.layout}; Shoal needs "
            "dense nn.Parameter objects. Pass the model unwrapped and unquantised."
        )
    if parameter.is_complex():
        raise ConfigError(f"`{name}` is complex; store it with torch.view_as_real.")


def named_persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".removeprefix("."), buffer


def persistent_buffers(model: nn.Module) -> list[Tensor]:
    return list({id(each): each for _, each in named_persistent_buffers(model)}.values())


def buffers_by(model: nn.Module, key: Callable[[nn.Module], int]) -> dict[int, list[Tensor]]:
    """The persistent buffers, grouped by what `key` says of their modules."""
    groups: dict[int, list[Tensor]] = {}
    for name, buffer in {id(b): (n, b) for n, b in named_persistent_buffers(model)}.values():
        groups.setdefault(key(model.get_submodule(name.rpartition(".")[0])), []).append(buffer)
    return groups


def plain_name(name: str) -> str:
    """Without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def is_transformers(module: nn.Module) -> bool:
    return hasattr(type(module), "initialize_weights") and hasattr(type(module), "_init_weights")


def is_held(parameter: Tensor | None) -> bool:
    """By an engine: it is neither lent back by `gathered`, nor a dry run's stand-in."""
    return hasattr(parameter, "_slot")


def is_cache(value: object) -> bool:
    """Of keys and values, as Transformers' blocks are given one to add to."""
    return hasattr(type(value), "get_seq_length")


def has_cached(block: nn.Module, value: Any) -> bool:
    """Whether it is a cache that may hold something of this block's."""
    if not is_cache(value):
        return False
    indices = (getattr(module, "layer_idx", None) for module in block.modules())
    index = next((each for each in indices if each is not None), None)
    return index is None or value.get_seq_length(index) > 0


def select(model: nn.Module, selectors: Sequence[str | type], option: str) -> list[list[Tensor]]:
    """The parameters of each module or parameter that a name pattern or a class picks."""
    members: list[tuple[str, nn.Module | Tensor]] = [
        *model.named_modules(remove_duplicate=False),
        *model.named_parameters(remove_duplicate=False),
    ]
    for selector in selectors:
        if not any(_picks(selector, *member) for member in members):
            raise ConfigError(f"{option}=...: {selector!r} matches nothing in the model.")
    return [
        list(member.parameters()) if isinstance(member, nn.Module) else [member]
        for name, member in members
        if any(_picks(selector, name, member) for selector in selectors)
    ]


def _picks(selector: str | type, name: str, member: object) -> bool:
    if isinstance(selector, type):
        return isinstance(member, selector)
    return fnmatchcase(name, selector) or selector == type(member).__name__


def assign_blocks(
    model: nn.Module, records: list[Record], units: int | Sequence[str | type] | None
) -> None:
    """Number the groups of parameters that are gathered and reduced together, in model order."""
    free = {id(record.parameter): record for record in records if len(record.names) == 1}
    if units is None:
        size = min(_MERGE_BELOW, sum(record.numel for record in records) // 8)
        groups = _pack(_atoms(model, blocks_of(model)), size, free)
    elif isinstance(units, int):
        groups = _pack(_atoms(model, set()), units, free)
    else:
        groups = select(model, units, "units")
    for block, group in enumerate(groups, start=ROOT + 1):
        for parameter in group:
            if record := free.pop(id(parameter), None):
                record.block = block


def blocks_of(model: nn.Module) -> set[nn.Module]:
    """The outermost modules that are repeated in a list, or that `_no_split_modules` names."""
    lists = (getattr(module, "_no_split_modules", None) or () for module in model.modules())
    hints = {name for names in lists for name in names}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        repeats = Counter(type(child) for child in module.children())
        is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        for child in module.children():
            repeated = is_list and repeats[type(child)] > 1 and not isinstance(child, nn.ModuleList)
            yield from [child] if _is_block(child, repeated, hints) else within(child)

    return set(within(model))


def _atoms(module: nn.Module, blocks: set[nn.Module]) -> Iterator[tuple[bool, list[Tensor]]]:
    """Whether it is a block, and the parameters, for each part that stays together."""
    if own := list(module.parameters(recurse=False)):
        yield False, list(own)
    for child in module.children():
        if child not in blocks:
            yield from _atoms(child, blocks)
        elif parameters := list(child.parameters()):
            yield True, list(parameters)


def _is_block(module: nn.Module, repeated: bool, hints: set[str]) -> bool:
    if type(module).__name__ in hints:
        return True
    return repeated and not any(type(inner).__name__ in hints for inner in module.modules())


def _pack(
    atoms: Iterator[tuple[bool, list[Tensor]]], size: int, free: Container[int]
) -> list[list[Tensor]]:
    """Join neighbours up to `size`. Small leftovers between blocks stay in the root."""
    groups: list[list[Tensor]] = []
    group: list[Tensor] = []
    filled, in_blocks = 0, False
    for is_block, parameters in atoms:
        if is_block != in_blocks:
            if in_blocks and group:
                groups.append(group)
            group, filled, in_blocks = [], 0, is_block
        group += parameters
        filled += sum(parameter.numel() for parameter in parameters if id(parameter) in free)
        if filled >= size:
            groups.append(group)
            group, filled = [], 0
    return [*groups, group] if in_blocks and group else groups


def group_settings(group: dict[str, Any]) -> dict[str, Any]:
    """The options of an optimizer's parameter group that ranks can compare."""
    settings = {key: value for key, value in group.items() if _is_plain(value)}
    return settings | {"lr": float(group.get("lr") or 0.0), "parameters": len(group["params"])}


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def listed(value: T | Sequence[T] | None) -> list[T]:
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]
