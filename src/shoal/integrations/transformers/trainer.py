"""Trainer's own loop runs, and hands the engine its backward passes, updates and files."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from shoal.checkpoint import deepspeed, folder, huggingface
from shoal.config import Config
from shoal.deepspeed.config import Settings, Source
from shoal.deepspeed.factories import make_optimizer, make_scheduler
from shoal.engine import Engine
from shoal.errors import ConfigError
from shoal.integrations.transformers import arguments
from shoal.integrations.transformers.accelerator import EngineAccelerator, EngineOptimizer

_STATE = "shoal"  # in each of Trainer's checkpoints


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`shoal_config` is a `Config`, or a DeepSpeed config. `engine` is there from the first use."""

    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, shoal_config: Config | Source | None = None, **kwargs: Any
    ) -> None:
        self.engine: Engine | None = None
        self._given = Config() if shoal_config is None else shoal_config
        self._settings = None if isinstance(self._given, Config) else Settings(self._given)
        self._window: list[Any] = []
        self._stock_state: Path | None = None
        self._stock_rates: list[float] = []
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        if isinstance(self._given, Config):
            self._layout = arguments.from_config(self._given, self.args)
        elif self._settings:
            self._layout = arguments.from_deepspeed(self._settings, self.args)
        if self.args.eval_use_gather_object and self._layout.pipeline * self._layout.tensor > 1:
            raise ConfigError("eval_use_gather_object does not work with a pipeline or tensor.")
        super().create_accelerator_and_postprocess()
        EngineAccelerator.adopt(self.accelerator, self._layout, self._engine_for)
        if self._settings and self.args.process_index == 0:
            self._settings.list_hints()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """As under DeepSpeed, the config's optimizer decays every parameter."""
        if self.optimizer is None and self._settings:
            trained = [each for each in self.model.parameters() if each.requires_grad]
            self.optimizer = make_optimizer(self._settings, trained)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._settings:
            settings = Settings(self._settings.given)  # the steps may differ from the last run's
            arguments.from_deepspeed(settings, self.args)
            arguments.fill_steps(settings, self.args, num_training_steps)
            self.lr_scheduler = make_scheduler(settings, optimizer or self.optimizer)
            self._created_lr_scheduler = self.lr_scheduler is not None
        return super().create_scheduler(num_training_steps, optimizer)

    def get_total_train_batch_size(self, args: Any) -> int:
        ranks = self.accelerator.num_processes
        return self._train_batch_size * args.gradient_accumulation_steps * ranks

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """A pipeline needs all of a step's micro-batches, so it runs with the last."""
        if self._layout.pipeline == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        self._window.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        window, self._window = self._window, []
        counts_items = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        is_a_share = getattr(self, "loss_is_scaled_for_ga", None)
        is_a_share = (counts_items or self.compute_loss_func) if is_a_share is None else is_a_share

        def loss_fn(model: nn.Module, inputs: Any) -> tuple[Tensor, float]:
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            return loss * (len(window) if is_a_share else 1), 1.0

        model.train()
        self.optimizer.train()
        self.optimizer.taken = self.optimizer.engine.train_step(iter(window), loss_fn)
        return self.optimizer.taken.loss.to(self.args.device)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._engine_now().barrier()
        return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """A rank that has finished generating still has weights that the others need."""
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        self._engine_now().barrier()
        return loss, tree_map_only(Tensor, _wide, logits), labels

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls it. The weights have the dtype that the model came in."""
        directory = Path(output_dir or self.args.output_dir)
        self._engine_now().export(directory, self._dtype)
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(directory)
            torch.save(self.args, directory / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _engine_for(self, optimizer: torch.optim.Optimizer | None) -> Engine:
        for engine in filter(None, (self.engine, self._holder())):
            engine.close()
        if optimizer is not None and self._stock_state:
            optimizer.load_state_dict(torch.load(self._stock_state, "cpu", weights_only=True))
            self._stock_rates = [group["lr"] for group in optimizer.param_groups]
        self._dtype = getattr(self.model, "dtype", None)
        self.engine, self._stock_state = Engine(self.model, optimizer, self._layout), None
        if self.engine.data_size != self.accelerator.num_processes:
            raise ConfigError("Trainer sees other ranks than Shoal; on CPUs, set use_cpu=True.")
        return self.engine

    def _engine_now(self) -> Engine:
        """Before training, one with no optimizer."""
        is_current = self.engine is not None and self.engine is self._holder()
        return self.engine if self.engine and is_current else self._engine_for(None)

    def _holder(self) -> Engine | None:
        return Engine.holding(next(self.model.parameters()))

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine moves each rank's part."""

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The engine clips as it steps."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self.optimizer.grad_norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        frozen = not huggingface.is_peft(self.model)
        path = Path(output_dir, _STATE)
        self._engine_now().save(path, keep=1, frozen=frozen, on_sigterm=False).result()
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The engine's own state, or DeepSpeed's, waits until there is an engine."""
        if _state_in(resume_from_checkpoint) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            if (state := Path(resume_from_checkpoint, OPTIMIZER_NAME)).is_file():
                self._stock_state = state
                if isinstance(self.optimizer, EngineOptimizer):
                    raise ConfigError("Resume a stock Trainer's run with a new Trainer.")

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if state := _state_in(checkpoint):
            extra = self._engine_now().load(state, without=["schedulers"], on_sigterm=False)
        for group, rate in zip(self.optimizer.param_groups, self._stock_rates, strict=False):
            group["lr"] = rate  # making the scheduler has set it back to the first step's
        if (path := Path(checkpoint, SCHEDULER_NAME)).is_file():
            self.lr_scheduler.load_state_dict(torch.load(path, weights_only=True))
        elif state and extra.get("lr_scheduler"):
            self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        self._stock_rates = []

    def _load_best_model(self) -> None:
        engine = self._engine_now()
        engine.barrier()
        if state := _state_in(self.state.best_model_checkpoint):
            engine.load(state, weights_only=True)
        else:
            super()._load_best_model()


def _state_in(checkpoint: str) -> Path | None:
    return folder.newest(Path(checkpoint, _STATE)) or deepspeed.find(Path(checkpoint))


def _wide(tensor: Tensor) -> Tensor:
    """NumPy has no bf16."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
