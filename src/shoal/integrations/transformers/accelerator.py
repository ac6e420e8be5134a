"""Accelerate's objects as Trainer uses them, with the engine in the place of DDP."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from shoal.config import Config
from shoal.engine import Engine, StepResult


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, device_placement=False)
        self.engine, self.taken = engine, None
        self.grad_norm = torch.zeros(())  # Trainer asks for it before the step, and reads it after

    taken: StepResult | None  # by a pipeline, which updates as it finishes its passes

    def step(self, closure: None = None) -> None:
        result, self.taken = self.taken or self.engine.step(), None
        self.grad_norm.copy_(result.grad_norm)
        self._is_overflow = result.skipped


class EngineAccelerator(Accelerator):  # type: ignore[misc]
    """Its processes are the data ranks, so that loaders and gathers see each sample once."""

    layout: Config
    engine_for: Callable[[torch.optim.Optimizer | None], Engine]

    @classmethod
    def adopt(cls, accelerator: Any, layout: Config, engine_for: Callable[..., Engine]) -> None:
        accelerator.__class__, accelerator.layout = cls, layout
        accelerator.engine_for = engine_for
        if accelerator.num_processes < accelerator.state.num_processes:
            accelerator.dataloader_config.dispatch_batches = False  # it would deal to every rank

    @property
    def num_processes(self) -> int:
        return self.layout.data_place(0, self.state.num_processes)[1]

    @property
    def process_index(self) -> int:
        return self.layout.data_place(self.state.process_index, self.state.num_processes)[0]

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if "rank" in getattr(data_loader.worker_init_fn, "keywords", ()):
            data_loader.worker_init_fn = partial(
                data_loader.worker_init_fn, rank=self.process_index
            )
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_model(
        self, model: nn.Module, *_: Any, evaluation_mode: bool = False, **__: Any
    ) -> Any:
        return model

    def prepare_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> EngineOptimizer:
        if not isinstance(optimizer, EngineOptimizer):
            optimizer = EngineOptimizer(optimizer, self.engine_for(optimizer))
        self._optimizers[:] = [optimizer]
        return optimizer

    def backward(self, loss: Tensor, **_: Any) -> None:
        """Trainer has already divided it by what the whole step counts."""
        self._optimizers[0].engine.backward(loss, 1, out_of=1)

    def gather(self, tensor: Any) -> Any:
        def first_copies(rows: Tensor) -> Tensor:
            grid = rows.unflatten(
                0, (self.layout.pipeline, self.num_processes, self.layout.tensor, -1)
            )
            return grid[0, :, 0].flatten(0, 1)

        gathered = super().gather(tensor)
        has_copies = self.num_processes < self.state.num_processes
        return recursively_apply(first_copies, gathered) if has_copies else gathered
