"""One step through each interface that users call: a script, Trainer and Lightning."""

import ctypes
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shoal
from benchmarks import contenders
from benchmarks.contenders import Contender, Setting, Step
from benchmarks.workloads import loss_of

_M_ARENA_MAX = -8
Loop = Callable[[Callable[[], Tensor]], None]


def _stepping(model: nn.Module, loop: Loop) -> Step:
    """A framework runs its own loop, so it gets a thread, and waits in it for each batch.

    It asks for a batch as it needs the loss, so a step spans all else that the loop does.
    """
    batches, results, losses = queue.SimpleQueue(), queue.SimpleQueue(), [torch.zeros(())]

    def next_loss() -> Tensor:
        results.put(losses.pop())
        losses.append((loss := loss_of(model, batches.get())).detach())
        return loss

    def run() -> None:
        try:
            loop(next_loss)
        except BaseException as error:
            results.put(error)

    def step(batch: Tensor | None) -> Tensor:
        if batch is not None:
            batches.put(batch)
        if isinstance(result := results.get(), BaseException):
            raise result
        return result

    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # the main thread's heap, as in real use
    threading.Thread(target=run, daemon=True).start()
    step(None)
    return step


def _by_hand(model: nn.Module, setting: Setting, stage: int) -> Step:
    config = shoal.Config(zero=stage, precision=setting.precision, clip_norm=setting.clip_norm)
    engine = shoal.Engine(model, contenders.adamw(model), config)

    def step(batch: Tensor) -> Tensor:
        engine.backward(loss_of(model, batch))
        return engine.step().loss

    return step


def trainer_for(
    model: nn.Module, setting: Setting, stage: int, rows: list[Any], **options: Any
) -> Any:
    from transformers import TrainingArguments

    from shoal.integrations.transformers import Trainer

    options |= {"max_grad_norm": setting.clip_norm or 0, "bf16": setting.precision == "bf16"}
    options |= {"use_cpu": setting.device.type == "cpu", "remove_unused_columns": False}
    args = TrainingArguments(learning_rate=1e-4, save_strategy="no", disable_tqdm=True, **options)
    return Trainer(model, args, train_dataset=rows, shoal_config=shoal.Config(zero=stage))


def lightning_module(model: nn.Module, next_loss: Callable[[], Tensor]) -> Any:
    import lightning

    class Fed(lightning.LightningModule):
        def training_step(self, _: Any) -> Tensor:
            return next_loss()

        validation_step = training_step

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return contenders.adamw(self)

        def train_dataloader(self) -> Iterator[int]:
            return iter(range(10**6))

        def val_dataloader(self) -> list[int]:
            return []

    (module := Fed()).model = model
    return module


def lightning_trainer(setting: Setting, stage: int, **options: Any) -> Any:
    import lightning

    from shoal.integrations.lightning import ShoalStrategy

    config = shoal.Config(zero=stage, precision=setting.precision, clip_norm=setting.clip_norm)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    options |= {"devices": devices, "num_nodes": dist.get_world_size() // devices}
    options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return lightning.Trainer(strategy=ShoalStrategy(config), max_epochs=1, **options)


def _trainer(model: nn.Module, setting: Setting, stage: int) -> Step:
    def loop(next_loss: Callable[[], Tensor]) -> None:
        rows, folder = [{"input_ids": [0]}] * 10**5, tempfile.gettempdir()
        trainer = trainer_for(model, setting, stage, rows, output_dir=folder, max_steps=10**6)
        trainer.compute_loss = lambda *_, **__: next_loss()
        trainer.train()

    return _stepping(model, loop)


def _lightning(model: nn.Module, setting: Setting, stage: int) -> Step:
    def loop(next_loss: Callable[[], Tensor]) -> None:
        lightning_trainer(setting, stage).fit(lightning_module(model, next_loss))

    return _stepping(model, loop)


_WAYS = {
    "by-hand": _by_hand,
    "script": partial(contenders.deepspeed_step, package="shoal.deepspeed"),
    "trainer": _trainer,
    "lightning": _lightning,
}
CONTENDERS = {}
for _stage in (2, 3):
    for _name in (f"deepspeed-{_stage}", f"shoal-{_stage}"):
        CONTENDERS[_name] = contenders.CONTENDERS[_name]
    for _name, _way in _WAYS.items():
        CONTENDERS[f"shoal-{_stage}-{_name}"] = Contender(partial(_way, stage=_stage), f"{_stage}")
