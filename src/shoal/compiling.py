"""`torch.compile`, block by block. Blocks of one class share their code, and so one compilation."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.config import Config
from shoal.hooks import Handle, swapped, wrap_forward
from shoal.structure import is_cache, is_held, is_transformers

# A block's weights times its tokens. Below it, an H100 is done before the next kernel is launched.
_LAUNCH_BOUND = 3e10

Forward = Callable[..., Any]


class Compiling:
    """Inside `ordinary(block)`, its weights are present, and are parameters like any others."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        config: Config,
        device: torch.device,
        ordinary: Callable[[nn.Module], AbstractContextManager[object]],
    ) -> None:
        self._model, self._ordinary = model, ordinary
        self._blocks = blocks if config.compile else []
        self._compiled: dict[tuple[nn.Module, bool], Forward] = {}
        # A CUDA graph needs weights that stay in place, and one backward pass for each forward.
        layout = config.pipeline, config.tensor, config.recompute, config.offload_activations
        self._may_record = device.type == "cuda" and config.zero < 3 and layout == (1, 1, 0, 0)
        self._may_record &= config.kernels == "auto"

    def install(self) -> list[Handle]:
        handles = [wrap_forward(block, partial(self._call, block)) for block in self._blocks]
        for module in self._model.modules() if self._blocks else ():
            if is_transformers(module) and getattr(module.config, "use_cache", False):
                handles.append(wrap_forward(module, partial(_without_cache, module)))
        return handles

    @torch._disable_dynamo
    def _call(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        with self._ordinary(block):
            # A cache's index and length would make each call a compilation of its own.
            if not is_held(next(block.parameters())) or any(map(is_cache, arguments)):
                return forward(*args, **kwargs)
            key = block, self._may_record and _suits_a_graph(block, arguments)
            if key not in self._compiled:
                mode = "reduce-overhead" if key[1] else None
                self._compiled[key] = torch.compile(forward, mode=mode)
            with torch.compiler.set_stance("default"):
                return self._compiled[key](*args, **kwargs)


def _suits_a_graph(block: nn.Module, arguments: list[Any]) -> bool:
    hidden = next((each for each in arguments if isinstance(each, Tensor)), None)
    # Without a backward pass to wait for, each graph would overwrite the last one's output.
    if hidden is None or not (hidden.requires_grad and torch.is_grad_enabled()):
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks or getattr(block, "gradient_checkpointing", False):  # it will run again in backward
        return False
    weights = sum(parameter.numel() for parameter in block.parameters())
    return weights * hidden.shape[:-1].numel() < _LAUNCH_BOUND


def _without_cache(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Transformers makes a cache by default, even in training. One that is asked for is made."""
    given = any(map(is_cache, [*args, *kwargs.values()]))
    with swapped(
        [(vars(module.config), "use_cache", False)] * (torch.is_grad_enabled() and not given)
    ):
        return forward(*args, **kwargs)
