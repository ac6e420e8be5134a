"""A Lightning strategy: `Trainer(strategy=ShoalStrategy(shoal.Config(zero=3)))`."""

import io
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from shoal.checkpoint.reader import Checkpoint
from shoal.config import Config
from shoal.engine import Engine
from shoal.errors import CheckpointError, ConfigError

_PRECISIONS = {"32": "fp32", "bf16": "bf16", "16": "fp16"}


class _Stepping(Precision):  # type: ignore[misc]
    engine: Engine

    def __init__(self, precision: str) -> None:
        self.precision, self._has_loss = precision, False

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Lightning has already divided it by `accumulate_grad_batches`."""
        if args or any(kwargs.values()):
            raise ConfigError("Under Shoal, manual_backward takes the loss alone.")
        self.engine.backward(tensor, 1, out_of=1)
        self._has_loss = True

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any]) -> Any:
        result = self._wrap_closure(model, optimizer, closure)
        if self._has_loss:  # training_step may return None
            self.engine.step()
        self._has_loss = False
        return result

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if clip_val != self.engine.config.clip_norm:
            super().clip_grad_by_norm(optimizer, clip_val)


class _Calling(nn.Module):
    """Lightning sends each step through a wrapper, and so through the engine's hooks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class ShoalStrategy(DDPStrategy):  # type: ignore[misc]
    """`options` are DDPStrategy's, for starting ranks. `engine` holds the model from then on."""

    strategy_name = "shoal"
    precision_plugin: Any
    optimizers: list[Optimizer]

    def __init__(self, config: Config | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.config = config or Config()
        self.engine: Engine | None = None
        self._resuming: Path | None = None
        self._stock_state: Mapping[str, Any] | None = None
        self._has_weights = False  # in Lightning's own part of the checkpoint that is loading
        if self._ddp_kwargs:
            raise ConfigError(f"ShoalStrategy does not take {', '.join(self._ddp_kwargs)}.")
        if self.config.pipeline > 1:
            raise ConfigError("Lightning runs one micro-batch at a time, so it cannot pipeline.")
        if self.config.micro_batches > 1:
            raise ConfigError("Under Lightning, set accumulate_grad_batches, not micro_batches.")
        if self._start_method != "popen":
            raise ConfigError("Shoal's ranks keep the model, so start_method must be 'popen'.")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        rank, size = self.config.data_place(self.global_rank, self.world_size)
        return {"num_replicas": size, "rank": rank}

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        model, fitting = self.lightning_module, trainer.state.fn == "fit"
        holder = Engine.holding(next(model.parameters()))
        if fitting or holder is None or holder is not self.engine:
            if holder is not None:
                holder.close()
            self.engine = self._build(trainer, fitting)
        # What `to` would do, beside moving weights and buffers.
        _update_properties(model, device=self.root_device)
        for metric in (each for each in model.modules() if isinstance(each, Metric)):
            metric.to(self.root_device)
        self.precision_plugin = _Stepping(self.precision_plugin.precision)
        self.precision_plugin.engine, self.model = self.engine, _Calling(model)
        self._resume(weights_only=not fitting)

    def teardown(self) -> None:
        self.model = self.lightning_module
        self.accelerator.teardown()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._served(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._served(super().test_step(*args, **kwargs))

    def on_validation_start(self) -> None:
        assert self.engine is not None
        self.engine.barrier()

    on_test_start = on_predict_start = on_predict_end = on_validation_start

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The engine saves the weights, but a hook may read or replace them."""
        assert self.engine is not None
        hooked = [self.lightning_module, *self.lightning_module.trainer.callbacks]
        hooks = ("on_save_checkpoint", "on_load_checkpoint")
        wanted = any(is_overridden(hook, each) for each in hooked for hook in hooks)
        return self.engine.full_state_dict() if wanted else {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, **_: Any) -> None:
        """A folder, with Lightning's own part as its `extra`, so that the two never differ."""
        assert self.engine is not None
        torch.save(checkpoint, content := io.BytesIO())
        extra = {"lightning": torch.frombuffer(content.getbuffer(), dtype=torch.uint8)}
        path = Path(self.broadcast(str(filepath)))
        self.engine.save(path, extra, keep=1, on_sigterm=False).result()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and Path(filepath).is_dir():
            shutil.rmtree(filepath)
        else:
            super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """One of Shoal's folders, or a file that another strategy saved."""
        if not Path(checkpoint_path).is_dir():
            self._stock_state = super().load_checkpoint(checkpoint_path, weights_only)
            return self._stock_state
        saved = Checkpoint.newest_in(Path(checkpoint_path))
        self._resuming, extra = saved.directory, saved.decode(saved.manifest["extra"])
        if not isinstance(extra, dict) or "lightning" not in extra:
            raise CheckpointError(f"{checkpoint_path} was not saved through Lightning.")
        content = io.BytesIO(extra["lightning"].numpy().data)
        return torch.load(content, "cpu", weights_only=weights_only is not False)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._has_weights = bool(checkpoint["state_dict"])
        if self._has_weights:
            super().load_model_state_dict(checkpoint, strict)
        if isinstance(self.model, _Calling):  # in mid-run, as after a search for the rate
            self._resume(weights_only=not self.optimizers)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """`_build` or `_resume` has done it."""

    def _resume(self, weights_only: bool) -> None:
        assert self.engine is not None
        if self._resuming:
            from_hooks = self.engine.full_state_dict() if self._has_weights else None
            self.engine.load(self._resuming, weights_only=weights_only, on_sigterm=False)
            if from_hooks:
                self.lightning_module.load_state_dict(from_hooks)
        self._resuming = self._stock_state = None

    def _build(self, trainer: Any, fitting: bool) -> Engine:
        self.optimizers = []
        if is_overridden("backward", self.lightning_module):
            raise ConfigError("Shoal runs backward itself; use on_before_backward instead.")
        if fitting and any(isinstance(each, BaseFinetuning) for each in trainer.callbacks):
            raise ConfigError(
                "BaseFinetuning needs whole parameters in the optimizer's groups. Give the "
                "optimizer all of them, and unfreeze with `requires_grad_` in a hook."
            )
        if fitting:
            self.setup_optimizers(trainer)
        if len(self.optimizers) > 1:
            raise ConfigError("ShoalStrategy steps one optimizer; for more, use shoal.Engine.")
        if self._stock_state and "optimizer_states" in self._stock_state:
            super().load_optimizer_state_dict(self._stock_state)
        return Engine(self.lightning_module, self.optimizers, self._layout(trainer))

    def _layout(self, trainer: Any) -> Config:
        config, named = self.config, self.precision_plugin.precision
        precision = _PRECISIONS.get(named.partition("-")[0])
        if precision is None or "fp32" != precision != config.precision != "fp32":
            raise ConfigError(f"Trainer's precision {named!r} does not fit {config.precision!r}.")
        # A module's own way of clipping goes through `.grad`, which is right but slow.
        is_stock = not is_overridden("configure_gradient_clipping", self.lightning_module)
        by_norm = is_stock and trainer.gradient_clip_algorithm in (None, "norm")
        return replace(
            config,
            precision=config.precision if precision == "fp32" else precision,  # type: ignore[arg-type]
            clip_norm=config.clip_norm or (by_norm and trainer.gradient_clip_val) or None,
            sync_batch_norm=config.sync_batch_norm or self._layer_sync is not None,
            device=self.root_device.type,
        )

    def _served(self, result: Any) -> Any:
        """Before Lightning's own collectives, in which a rank would serve no weights."""
        assert self.engine is not None
        if self.config.zero == 3:
            self.engine.barrier()
        return result
