"""bf16 attention over short sequences as batched products, where torch's fused kernel is slow.

The precision is the fused kernel's: scores and their gradient in fp32, the rest in bf16.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LONGEST = 512  # beyond it the fused kernel is as fast, and needs less memory
_LONGEST_KEPT = 256  # up to it, the probabilities are small beside a layer's activations
_PIECE = 1 << 18  # scores made at a time, so that they stay in the cache


@functools.lru_cache(maxsize=8)
def _bias(queries: int, keys: int, causal: bool) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((queries, keys), -torch.inf if causal else 0.0, device="cpu").triu(1)


def _probabilities(query: Tensor, key: Tensor, causal: bool, scale: float) -> Tensor:
    bias = _bias(query.shape[1], key.shape[1], causal)
    return torch.baddbmm(bias, query.float(), key.float().mT, alpha=scale).softmax(-1)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few heads at a time. The queries and the keys come first."""
    heads = max(_PIECE // (tensors[0].shape[1] * tensors[1].shape[1]), 1)
    return zip(*(each.split(heads) for each in tensors), strict=True)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float
    ) -> Tensor:
        ctx.options = causal, scale
        result = value.new_empty(*query.shape[:2], value.shape[2])
        kept = []
        for q, k, v, out in _pieces(query, key, value, result):
            weights = _probabilities(q, k, causal, scale)
            torch.bmm(weights.to(v.dtype), v, out=out)
            if key.shape[1] <= _LONGEST_KEPT:
                kept.append(weights)
        ctx.save_for_backward(query, key, value, *kept)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # under a checkpoint, they can be read only once
        operands, kept = saved[:3], list(saved[3:])
        results = [torch.empty_like(each) for each in operands]
        scale = ctx.options[1]
        with torch.autocast("cpu", enabled=False):
            for q, k, v, g, dq, dk, dv in _pieces(*operands, gradient, *results):
                weights = kept.pop(0) if kept else _probabilities(q, k, *ctx.options)
                torch.bmm(weights.to(v.dtype).mT, g, out=dv)
                of_weights = torch.bmm(g.float(), v.float().mT)
                of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
                of_scores = of_scores.mul_(scale).to(q.dtype)
                torch.bmm(of_scores, k, out=dq)
                torch.bmm(of_scores.mT, q, out=dk)
        return *results, None, None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    operands = query, key, value
    if attn_mask is not None or dropout_p or not query.requires_grad:
        return None
    if not all(type(each) is Tensor and each.is_cpu and not each.is_nested for each in operands):
        return None
    if {(each.dtype, each.dim()) for each in operands} != {(torch.bfloat16, 4)}:
        return None
    if not (query.numel() and key.numel()) or max(query.shape[2], key.shape[2]) > _LONGEST:
        return None
    if enable_gqa and (group := query.shape[1] // key.shape[1]) > 1:
        operands = query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if {each.shape[:2] for each in operands} != {query.shape[:2]}:
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with torch.autocast("cpu", enabled=False):
        flat = (each.flatten(0, 1).contiguous() for each in operands)
        return _Attention.apply(*flat, is_causal, scale).unflatten(0, query.shape[:2])


def _hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


class FastAttention(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._hooks = _hooks()

    def _may_be_rerun(self) -> bool:
        """A `checkpoint` inside runs its block again outside this mode, and expects the same."""
        return _hooks() != self._hooks or torch._C._are_functorch_transforms_active()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        attends = func is F.scaled_dot_product_attention and not torch.compiler.is_compiling()
        if (
            attends
            and not self._may_be_rerun()
            and (result := _attend(*args, **kwargs)) is not None
        ):
            return result
        return func(*args, **kwargs)
