"""DeepSpeed's engine: its counting of micro-batches and its names, around `shoal.Engine`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from shoal.checkpoint import deepspeed
from shoal.checkpoint.folder import latest_in, newest, tagged
from shoal.config import Config
from shoal.deepspeed.comm import get_local_rank
from shoal.deepspeed.config import Settings
from shoal.deepspeed.names import Unsupported
from shoal.deepspeed.saving import Folder, save_state, save_tag
from shoal.engine import Engine, StepResult
from shoal.errors import ShoalError
from shoal.hooks import wrap_method
from shoal.precision import DTYPES

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class DeepSpeedEngine(nn.Module):
    """`shoal` is the engine beneath. Unknown attributes are the model's."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
        settings: Settings,
        config: Config,
        collate_fn: Callable[[list[Any]], Any] | None,
    ) -> None:
        super().__init__()
        self._batch = settings.batch(config.data_place(0, dist.get_world_size())[1])
        self.shoal = engine = Engine(model, optimizer, config, lr_scheduler)
        self.module, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.config, self.collate_fn, self._settings = settings.given, collate_fn, settings
        self.device, self.local_rank = engine.device, get_local_rank()
        self.global_rank, self.world_size = engine.rank, dist.get_world_size()
        self.dp_world_size = engine.data_size
        self.training_dataloader: Any = None
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self._boundary: bool | None = None
        self._result: StepResult | None = None
        self._applied = self._is_accumulating = False
        if optimizer is not None:
            vars(optimizer).update(optimizer=optimizer)  # as DeepSpeed's wrapper has
            self._show_scale(overflow=False)
            # From stage 2 on, DeepSpeed's sums are out of reach of a script's zero_grad().
            for owner in (model, optimizer) if config.zero >= 2 else ():
                wrap_method(owner, "zero_grad", self._unless_accumulating)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "module" not in vars(self).get("_modules", ()):
                raise
            if not hasattr(self.module, name):
                raise Unsupported(f"engine.{name}", "`engine.shoal`, a shoal.Engine") from None
            return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        if retain_graph:
            raise ShoalError("Shoal lacks retain_graph; add the losses, and call backward once.")
        steps = self._batch.accumulation
        self.shoal.backward(loss, 1 if scale_wrt_gas else steps, out_of=steps)
        self._is_accumulating = True
        return loss / steps if scale_wrt_gas else loss

    def step(self) -> None:
        self._applied = False
        if self.is_gradient_accumulation_boundary():
            self._note(self.shoal.step())
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def no_sync(self) -> AbstractContextManager[None]:
        """Below stage 2, Shoal exchanges gradients once a step anyway."""
        return nullcontext()

    def is_gradient_accumulation_boundary(self) -> bool:
        counted = (self.micro_steps + 1) % self._batch.accumulation == 0
        return counted if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        steps, rest = divmod(train_batch_size, self._batch.micro * self.dp_world_size)
        if rest or steps < 1:
            raise ShoalError("The batch must be a multiple of the micro-batch x the data ranks.")
        self._batch = self._batch._replace(total=train_batch_size, accumulation=steps)

    def deepspeed_io(
        self, dataset: Any, batch_size: int | None = None, **options: Any
    ) -> DataLoader[Any]:
        """As in DeepSpeed, every epoch has one order unless `data_sampler.set_epoch` is called."""
        sampler = options.get("data_sampler") or self._sampler(dataset, shuffle=True)
        loader = DataLoader(
            dataset,
            batch_size or self._batch.micro,
            sampler=sampler,
            collate_fn=options.get("collate_fn") or self.collate_fn,
            num_workers=options.get("num_local_io_workers") or 2 * (self.device.type != "cpu"),
            pin_memory=self.device.type != "cpu",
            drop_last=self._settings.get("dataloader_drop_last", False),
        )
        vars(loader)["data_sampler"] = sampler
        return loader

    def take_training_data(self, dataset: Any) -> None:
        self.training_dataloader = self.deepspeed_io(dataset)

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        extra = {name: getattr(self, name) for name in _COUNTERS} | dict(client_state or {})
        save_tag(self.shoal, save_dir, tag, extra, save_latest, not exclude_frozen_parameters)
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Shoal's or DeepSpeed's. (None, None) if no tag is given and there is none."""
        root = Path(load_dir).expanduser()
        directory = latest_in(root) if tag is None else tagged(root, str(tag))
        if (directory := directory or newest(root) or deepspeed.find(root)) is None:
            warnings.warn(f"{root} has no `latest` checkpoint, so none is loaded.", stacklevel=2)
            return None, None
        wanted = {"optimizers": load_optimizer_states, "schedulers": load_lr_scheduler_states}
        without = [part for part, is_wanted in wanted.items() if not is_wanted]
        # Shoal can resume only what fits in full, so a loose load is one of weights alone.
        strict = load_module_strict or not (load_module_only or len(without) == len(wanted))
        extra = self.shoal.load(
            directory,
            weights_only=load_module_only,
            strict=strict,
            without=without,
            on_sigterm=False,
        )
        for name in () if load_module_only else _COUNTERS:
            setattr(self, name, (extra or {}).get(name, 0))
        self.micro_steps = self.global_steps * self._batch.accumulation
        self._is_accumulating = False
        self._show_scale(overflow=False)
        return str(directory), extra or {}

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if state := self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters):
            save_state(state, Path(save_dir, save_filename).expanduser())
        self.shoal.barrier()
        return True

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Tensor] | None:
        """On rank 0, and None elsewhere. One weight is gathered at a time."""
        dtype, state = DTYPES[self.shoal.config.precision], self.module.state_dict(keep_vars=True)
        self.shoal.barrier()  # rank 0 gets the buffers of a pipeline's other stages
        copies: dict[int, Tensor] = {}
        for name, value in list(state.items()):
            if not isinstance(value, nn.Parameter):
                continue
            if exclude_frozen_parameters and not value.requires_grad:
                del state[name]
                continue
            if id(value) not in copies:
                with self.shoal.shards([value]) as (shard,):
                    whole = shard.whole(shard.values)
                narrow = dtype if whole.is_floating_point() else None
                copies[id(value)] = whole.to("cpu", narrow) if self.global_rank == 0 else value
            state[name] = copies[id(value)]
        return state if self.global_rank == 0 else None

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> Tensor | None:
        return self._result.grad_norm if self._result else None

    def was_step_applied(self) -> bool:
        return self._applied

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def gradient_clipping(self) -> float:
        return self.shoal.config.clip_norm or 0.0

    def zero_optimization_stage(self) -> int:
        return self.shoal.config.zero

    def zero_optimization(self) -> bool:
        return self.shoal.config.zero > 0

    def zero_optimization_partition_weights(self) -> bool:
        return self.shoal.config.zero == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def fp16_enabled(self) -> bool:
        return self.shoal.config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self.shoal.config.precision == "bf16"

    def steps_per_print(self) -> Any:
        return self.config.get("steps_per_print")

    def destroy(self) -> None:
        self.shoal.close()

    def _sampler(self, dataset: Any, shuffle: bool) -> DistributedSampler[Any]:
        return DistributedSampler(dataset, self.dp_world_size, self.shoal.data_rank, shuffle)

    def _note(self, result: StepResult) -> None:
        self._result, self._applied, self._is_accumulating = result, not result.skipped, False
        self.global_steps += 1
        self.global_samples += self._batch.total
        self.skipped_steps += result.skipped
        self._show_scale(result.skipped)

    def _show_scale(self, overflow: bool) -> None:
        if self.optimizer is not None:
            scale = self.shoal.loss_scale
            vars(self.optimizer).update(overflow=overflow, cur_scale=scale, loss_scale=scale)

    def _unless_accumulating(
        self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        if not self._is_accumulating:
            zero_grad(*args, **kwargs)
