"""One forward pass on fake tensors, to count each part's arithmetic, traffic and saved bytes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from shoal.data.batches import count_rows, map_columns
from shoal.data.random_state import borrowed_generators
from shoal.errors import ConfigError, ShoalError
from shoal.hooks import parameter_swaps, swapped
from shoal.kernels import head
from shoal.operations import tensors_in
from shoal.precision import DTYPES
from shoal.state import State
from shoal.structure import Record, blocks_of, is_transformers
from shoal.tensor.plan import Style

# The columns of a part's counts. All but the last two are for one row of the batch.
FLOPS, MOVED, SAVED, LARGEST, SUMMED, DRAWN, OPERATIONS, WEIGHTS = range(8)
# Its rows: what every rank of a tensor group does whole, and what they divide.
WHOLE, SPLIT = range(2)
_RANDOM = ("bernoulli", "dropout", "rand", "uniform", "normal")


class NeedsValues(ConfigError):
    pass


@dataclass
class Part:
    """A call of a block, or of a module outside the blocks, with what runs before the next one."""

    module: nn.Module
    is_block: bool
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, 8)))
    boundary: float = 0.0  # the bytes of its largest input


@dataclass
class Trace:
    parts: list[Part]
    is_transformers: bool
    logits: tuple[float, int, int] | None = None  # for `shoal.losses`: tokens, classes and width


def trace(
    model: nn.Module,
    records: list[Record],
    sample: Any,
    loss_fn: Callable[[Any, Any], Any],
    precision: str,
    on_cpu: bool,
    styles: dict[nn.Module, Style],
) -> Trace:
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def like(tensor: Any, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype)

    with fake:
        weights = {
            id(e.parameter): like(e.parameter, e.compute_dtype).requires_grad_(
                e.parameter.requires_grad
            )
            for e in records
        }
        modules, batch = list(model.modules()), map_columns(like, sample)
        swaps = parameter_swaps(model, weights)
        swaps += [(m._buffers, name, like(b)) for m in modules for name, b in m._buffers.items()]
    counter = _Counter(model, list(weights.values()), count_rows(sample), styles)
    blocks = blocks_of(model)
    inner = {each for block in blocks for each in block.modules()}
    for module in modules:
        is_part = module in blocks or (module not in inner and not any(module.children()))
        if is_part or module in styles:
            call = partial(counter.call, module, module.forward, is_part, module in blocks)
            swaps.append((vars(module), "forward", call))
        swaps.append((vars(module), "training", True))
    with ExitStack() as stack:
        stack.enter_context(swapped(swaps))
        stack.callback(State(modules).restore)  # a cache must not keep a fake tensor
        for context in (
            borrowed_generators(torch.device("cpu")),
            fake,
            counter,
            _Operations(counter, on_cpu),
            torch.enable_grad(),
            torch.autocast("cpu", DTYPES[precision], precision != "fp32", cache_enabled=False),
            torch.autograd.graph.saved_tensors_hooks(counter.save, lambda tensor: tensor),
        ):
            stack.enter_context(context)  # type: ignore[arg-type]
        try:
            loss_fn(model, batch)
        except ShoalError:
            raise
        except Exception as error:
            raise NeedsValues(
                "Cannot run the model on tensors with no values. Its input may be of another "
                f"kind, or its path may depend on the data: {type(error).__name__}: {error}"
            ) from error
    return counter.trace


class _Counter(TorchDispatchMode):
    def __init__(
        self, model: nn.Module, weights: list[Tensor], rows: int, styles: dict[nn.Module, Style]
    ) -> None:
        super().__init__()
        from_there = any(map(is_transformers, model.modules()))
        self.trace, self.rows, self.in_loss = Trace([Part(model, False)], from_there), rows, False
        self.skips_half = False  # of attention's products, as a GPU's causal kernel does
        self._styles, self._side = styles, WHOLE
        self._weights = {_memory(each) for each in weights}
        self._sides: dict[int, tuple[int, Tensor]] = {}  # the tensor keeps the id from being reused
        self._saved: set[int] = set()
        self._seen: dict[object, tuple[Part, Any]] = {}

    def add(self, column: int, amount: float, side: int | None = None) -> None:
        amount = amount / self.rows if column < OPERATIONS else amount
        counts = self.trace.parts[-1].counts[self._side if side is None else side]
        counts[column] = (
            max(counts[column], amount) if column == LARGEST else counts[column] + amount
        )

    def call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        is_part: bool,
        is_block: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not is_part or self.in_loss:
            return self._styled(module, forward, args, kwargs)
        inputs = tensors_in((args, kwargs))
        boundary = max((each.nbytes for each in inputs if each.requires_grad), default=0)
        forms = [(e.shape, e.dtype, e.requires_grad) for e in (*inputs, *module.parameters())]
        key = type(module), tuple(forms), _settings(module, [*args, *kwargs.values()])
        self.trace.parts.append(part := Part(module, is_block, boundary=boundary / self.rows))
        if is_block and key in self._seen:  # a hundred blocks that are alike take one's time
            part.counts, output = self._seen[key][0].counts.copy(), self._seen[key][1]
            return output
        output = self._styled(module, forward, args, kwargs)
        self._seen[key] = Part(module, is_block, part.counts.copy()), output
        return output

    def save(self, tensor: Tensor) -> Tensor:
        memory = _memory(tensor)
        if not (self.in_loss or memory in self._weights or memory in self._saved):
            self._saved.add(memory)
            side = self._sides.setdefault(memory, (WHOLE, tensor))[0]
            self.add(SAVED, tensor.untyped_storage().nbytes(), side)
        return tensor

    def _styled(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if (style := self._styles.get(module)) is None or "wise" not in style.kind:
            return forward(*args, **kwargs)
        self._side = SPLIT
        output = forward(*args, **kwargs)
        if not style.leaves_parts:
            self._side = WHOLE
            joined = tensors_in(output if "rowwise" in style.kind else args)[0]
            self.add(SUMMED, joined.nbytes)
            if "rowwise" in style.kind:
                self._sides[_memory(joined)] = WHOLE, joined
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "_grouped_mm" and args[0].dim() == 2 < args[1].dim():  # the fake one is bf16's
            output = args[0].new_empty(len(args[0]), args[1].shape[-1])
        else:
            output = func(*args, **(kwargs or {}))
        outputs = tensors_in(output)
        if self.in_loss or not outputs:
            return output
        self.add(OPERATIONS, 1, WHOLE)
        if func.is_view or name.startswith(("empty", "_unsafe_view")):
            return output
        inputs = tensors_in(args)
        weights = [each for each in inputs if _memory(each) in self._weights]
        if weights and name == "_to_copy":
            self._weights.add(_memory(output))
            self._sides[_memory(output)] = WHOLE, output
            return output
        if "scaled_dot_product" in name:
            query, key = args[0].shape, args[1].shape
            self.add(FLOPS, (4 - 2 * self.skips_half) * query.numel() * key[-2])
        elif name == "_grouped_mm":
            self.add(FLOPS, 2 * args[0].numel() * args[1].shape[-1])
            self.add(WEIGHTS, sum(each.nbytes for each in weights))
        elif func.overloadpacket in flop_registry:
            self.add(
                FLOPS, flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=output)
            )
            self.add(WEIGHTS, sum(each.nbytes for each in weights))
        others = [each for each in inputs if _memory(each) not in self._weights]
        self.add(MOVED, sum(min(e.nbytes, e.untyped_storage().nbytes()) for e in others + outputs))
        self.add(DRAWN, outputs[0].numel() * any(each in name for each in _RANDOM))
        for each in outputs:
            self._sides.setdefault(_memory(each), (self._side, each))
            self.add(LARGEST, each.nbytes)
        return output


class _Operations(TorchFunctionMode):
    """Where the engine, or a GPU, does otherwise than these fake CPU tensors would."""

    def __init__(self, counter: _Counter, on_cpu: bool) -> None:
        super().__init__()
        self._counter, self._on_cpu = counter, on_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention and not self._on_cpu:
            kwargs.pop("dropout_p", None)  # a GPU's fused kernel does that too
        mask = kwargs.get("attn_mask") if func is F.scaled_dot_product_attention else None
        if mask is not None and not mask.requires_grad and mask.shape[-2] > 1:
            # Transformers spells a causal mask out for tensors with no values, and not otherwise.
            kwargs |= {"attn_mask": None, "is_causal": True}
        self._counter.skips_half = not self._on_cpu and bool(kwargs.get("is_causal"))
        output = func(*args, **kwargs)
        if func is F.linear and head.is_deferred(args[1]):
            classes, width = args[1].shape
            self._counter.trace.logits = (
                output.numel() / classes / self._counter.rows,
                classes,
                width,
            )
            self._counter.trace.parts[-1].counts[:, LARGEST] = 0
            self._counter.in_loss = True
        return output


def _settings(module: nn.Module, arguments: list[Any]) -> str:
    """Such as strides, which tell apart blocks with the same weights; but not a block's number."""
    named = (pair for each in module.modules() for pair in vars(each).items())
    values = [value for name, value in named if not name.endswith(("idx", "index", "_id"))]
    leaves = tree_leaves([each for each in values + arguments if not isinstance(each, dict)])
    return repr([each for each in leaves if isinstance(each, int | float | str)])


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
