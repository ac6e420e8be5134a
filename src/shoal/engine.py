"""The engine: assembly, and the public methods."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal import precision, structure
from shoal.agreement import check_ranks_agree
from shoal.averaging import Average
from shoal.collector import full_collections_put_off
from shoal.comm.mesh import Mesh
from shoal.comm.world import choose_device, join_world
from shoal.config import Config
from shoal.data.batches import check_weight, split, to_device
from shoal.data.loader import Loader, Share
from shoal.data.position import Positions
from shoal.data.random_state import share_generators
from shoal.errors import ConfigError, ShoalError
from shoal.evaluation import Tally, evaluating
from shoal.kernels import allocator
from shoal.meetings import Meetings
from shoal.persistence.keeper import Keeper, Order, Wanted
from shoal.pipeline.cut import cut_model
from shoal.pipeline.runner import BatchFunction, Runner
from shoal.wrapping import Wrapping
from shoal.zero import whole
from shoal.zero.classes import check_schedulers, owners_of
from shoal.zero.fill import Initialiser, refuse_unset, share_buffers
from shoal.zero.memory import Memory, measure_memory
from shoal.zero.sharding import Sharding
from shoal.zero.shards import Shard, lend_shards
from shoal.zero.update import StepResult, Updater

__all__ = ["Engine", "Shard", "StepResult"]

_NEED_LIVE_WEIGHTS = {"train_step", "backward", "step", "save", "load", "close"}


class Engine:
    """Trains `model` on all ranks to the result that one process would reach.

    Every rank builds the same engine. The model and the optimizers stay the objects they were,
    and all ranks start from rank 0's weights. `init(model)` sets a meta-device model's weights
    in place of its own initialisers.
    """

    _open: ClassVar[WeakSet["Engine"]] = WeakSet()

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        config: Config | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        *,
        init: Initialiser | None = None,
    ) -> None:
        config = Config() if config is None else config
        for value, kind in ((model, nn.Module), (config, Config)):
            if not isinstance(value, kind):
                raise ConfigError(f"Expected a {kind.__name__}, not a {type(value).__name__}.")
        self.model, self.config = model, config
        self.device = choose_device(config.device)
        join_world(self.device, config.timeout)
        self._mesh = mesh = Mesh(config, self.device)
        optimizers, schedulers = structure.listed(optimizer), structure.listed(scheduler)
        with mesh.roll.together(), full_collections_put_off():
            records = structure.describe(model)
            structure.assign_blocks(model, records, config.units)
            precision.assign_dtypes(model, records, config, self.device)
            owners = owners_of(optimizers, records)
            check_schedulers(schedulers, optimizers)
            mesh.roll.meet("Engine()")
            check_ranks_agree(mesh.roll, config, model, records, optimizers)
            mesh.divide()
            cut = cut_model(model, records, config)
            self._wrapping = Wrapping(model, records, cut, mesh, config)
            self._sharding = Sharding(
                model, records, optimizers, owners, mesh, config, init, cut.schedule.defers
            )
        self.rank, self.data_rank, self.data_size = mesh.rank, mesh.data_rank, mesh.data_size
        self.stages = cut.names()
        self._keeper_of = keeper_of = lambda module: mesh.first_of(cut.home_of(module))
        share_generators(mesh)
        self._custody = self._sharding.custody
        self._updater = Updater(
            model, self._custody, self._sharding.optimizers, schedulers, mesh, config
        )
        self._wrapping.install(self._sharding)
        accumulation, keep_weights = self._custody.accumulation, self._custody.weights.keep
        self._runner = Runner(model, records, cut, mesh, self._run, accumulation, keep_weights)
        self._positions = Positions()
        self._keeper = Keeper(
            model, self._sharding, self._updater, schedulers, self._positions, mesh, keeper_of
        )
        self._meetings = Meetings(mesh.roll, self._sharding, self._keeper, self._positions)
        self._open.add(self)
        self._average = Average(model, config.average, self.shards) if config.average else None
        if self._average:
            self.attach("average", self._average)
        allocator.return_freed_memory()
        if self.device.type == "cpu":
            allocator.keep_freed_memory()

    @classmethod
    def holding(cls, parameter: Tensor) -> "Engine | None":
        """The engine that a parameter belongs to."""
        return next((each for each in cls._open if each._custody.slot_of(parameter)), None)

    @property
    def loss_scale(self) -> float:
        return self._custody.accumulation.scale.value if self._custody.accumulation.scale else 1.0

    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._updater.steps

    def train_step(self, batch: Any, loss_fn: BatchFunction) -> StepResult:
        """One optimizer step on this rank's share of a batch, or on an iterator of micro-batches.

        `loss_fn(model, micro_batch)` returns a mean loss, or (mean loss, weight).
        """
        with self._training("train_step"):
            if isinstance(loss_fn, nn.modules.loss._Loss):
                raise ShoalError("loss_fn is called with (model, batch); call the criterion in it.")
            self._meetings.meet("train_step")
            self._wrapping.splitting.before_step()
            self._runner.train(split(batch, self.config.micro_batches), loss_fn)
            return self._step(by_hand=False)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, *, out_of: float | None = None
    ) -> None:
        """Add a mean loss to the next step's weighted mean.

        By default each call counts once, and ranks count by their shares of the loader's batch.
        `out_of` stands for the sum of this rank's weights, so with 1 its losses add up.
        """
        with self._training("backward"):
            share = self._positions.take_share()
            weight = share if weight is None else check_weight(weight)
            accumulation = self._custody.accumulation
            root = accumulation.count(loss, weight)
            if out_of is not None:
                accumulation.take_over(check_weight(out_of))
            accumulation.backward([root], [None], weight)

    def step(self) -> StepResult:
        """Update the weights from all ranks' `backward` calls since the last step."""
        with self._training("step"):
            return self._step(by_hand=True)

    def evaluate(self, batches: Iterable[Any], metric_fn: BatchFunction) -> Any:
        """Weighted means, and gathered predictions, over all ranks' batches.

        `metric_fn(model, micro_batch)` returns a mean or a dict of means, or (either, weight).
        Tensors with rows are predictions, and come back joined in the data's order.
        """
        with self._collective("evaluate"), evaluating(self.model):
            passed = batches.every_sample() if isinstance(batches, Loader) else batches
            tally = Tally()
            micro_batches = tally.deal(passed, self.config.micro_batches)
            for number, micro_batch, result in self._runner.evaluate(micro_batches, metric_fn):
                if self._mesh.tensor.rank == 0:
                    tally.add(result, micro_batch, number)
            self._mesh.roll.meet("the end of evaluate")
            return tally.combine(self._mesh.roll)

    def loader(
        self,
        dataset: Any,
        batch_size: int,
        *,
        epochs: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Loader:
        """This rank's share of each global batch of `batch_size`. `options` go to DataLoader.

        It goes on from where the last loader on this data set stopped, for one epoch or until
        `epochs` are done. Data sets with an index are shuffled unless `shuffle` is False.
        """
        share = Share(self.data_rank, self.data_size)
        position = self._positions.of(dataset, shuffle is not False, seed)
        options |= {"epochs": epochs, "shuffle": shuffle, "seed": seed}
        return Loader(dataset, batch_size, share, position, **options)

    def save(
        self,
        folder: str | PathLike[str],
        extra: Any = None,
        *,
        keep: int | None = None,
        frozen: bool = True,
        on_sigterm: bool = True,
    ) -> Future[Path]:
        """Add a checkpoint to `folder`, in the background. `.result()` waits until it is durable.

        Once it is, all but the newest `keep` go. `extra`, or what it returns if it is a
        function, is rank 0's, and `load` returns it. Without `frozen`, frozen weights are left
        out. With `on_sigterm`, that signal saves here too.
        """
        with self._collective("save"), full_collections_put_off():
            self._updater.check_model()
            order = Order(Path(folder).expanduser().resolve(), extra, keep, frozen)
            return self._keeper.save(order, on_sigterm)

    def load(
        self,
        folder: str | PathLike[str],
        missing_ok: bool = False,
        *,
        weights_only: bool = False,
        strict: bool = True,
        without: Collection[str] = (),
        on_sigterm: bool = True,
    ) -> Any:
        """Resume from the newest checkpoint in `folder`, or from one, and return its `extra`.

        It may be DeepSpeed's. A safetensors file, or a Hugging Face folder or name, gives weights
        only. `without` may name "optimizers" and "schedulers", which then stay as they are.
        """
        with self._collective("load"), full_collections_put_off():
            self._updater.check_model()
            wanted = Wanted.of(weights_only or not strict, without, strict)
            return self._keeper.load(fspath(folder), missing_ok, wanted, on_sigterm)

    def export(self, path: str | PathLike[str], dtype: torch.dtype | None = None) -> None:
        """Write the weights to a `.safetensors` file, or a folder that `from_pretrained` loads."""
        with self._collective("export"):
            self._updater.check_model()
            self._keeper.export(Path(path).expanduser(), dtype)

    def full_state_dict(self) -> dict[str, Tensor]:
        """A copy of the model's state dict on the CPU, with whole fp32 weights, on every rank."""
        all_lent = self._custody.weights.all_lent
        with nullcontext() if all_lent else self._collective("full_state_dict"):
            return whole.full_state_dict(self.model, self._custody)

    @contextmanager
    def gathered(
        self, parameters: Iterable[Tensor] | None = None, *, editor: int | None = None
    ) -> Iterator[nn.Module]:
        """Inside, the model is an ordinary one with whole fp32 weights, or has these as such.

        Edits persist: those of rank `editor`, or of the first rank that made any.
        """
        lent = self._custody.weights.lent
        slots = [each for each in self._custody.slots_of(parameters) if each not in lent]
        if not slots:
            yield self.model
            return
        with (
            self._collective("gathered"),
            self._wrapping.compute.paused() if parameters is None else nullcontext(),
            whole.lend(self.model, self._custody, self._mesh, slots, editor),
        ):
            yield self.model

    def present(self, parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
        """Inside, these weights stay gathered, so that one rank can read them unaided."""
        return self._custody.weights.pinned(self._custody.slots_of(parameters))

    def barrier(self) -> None:
        """Wait for all ranks. Unlike torch's, it serves those that still need weights."""
        with self._collective("barrier"):
            pass

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the model has the moving average of its weights, to evaluate or export."""
        if self._average is None:
            raise ShoalError("averaged() needs a decay, as in Config(average=0.999).")
        return self._average.swapped_in()

    @contextmanager
    def shards(self, parameters: Iterable[Tensor]) -> Iterator[list[Shard]]:
        """This rank's own elements of each parameter, to read, set or mask."""
        self._check_usable("shards")
        with self._mesh.roll.together():
            self._meetings.meet("shards")
            with lend_shards(parameters, self._sharding, self._mesh) as shards:
                yield shards

    def attach(self, name: str, companion: object) -> None:
        """Its `after_step(result)` follows each step, and checkpoints hold its `state_dict()`."""
        self._keeper.attached.add(name, companion)

    def detach(self, name: str) -> None:
        self._keeper.attached.pop(name, None)

    def share(self, value: Any, call: str = "share") -> list[Any]:
        """Every rank's value, which JSON must be able to hold. `call` names it in errors."""
        self._mesh.roll.meet(call)
        return self._mesh.roll.share_json(value)

    def collect(self, value: Any) -> list[Any]:
        """Like `share`, for large values: on rank 0, and nothing on the others."""
        self._mesh.roll.meet("collect")
        return [*map(json.loads, self._mesh.line.collect(json.dumps(value).encode(), 0, at=[0]))]

    def calls_by_phase(self) -> dict[str, list[tuple[object, str]]]:
        """The methods that a step's time is spent in, for a monitor to wrap."""
        post = self._runner.post
        return {
            "compute": [(self, "train_step"), (self, "backward")],
            "optimizer": [(self._updater, "step")],
            "exchange": [*self._mesh.exchanges(), *[(post, "send")] * bool(post)],
            "waiting": [*self._mesh.waits(), *[(post, "receive")] * bool(post)],
            "other": [(self, name) for name in ("save", "load", "export", "evaluate")],
        }

    def memory(self) -> Memory:
        """This rank's bytes of weights, gradients and optimizer state, and the unsharded total."""
        with self._collective("memory"):
            units, optimizers = self._custody.weights.units, self._sharding.optimizers
            return measure_memory(units, optimizers, self._mesh, self.config.zero)

    def close(self) -> None:
        """Free all that the engine holds, and give the model back as an ordinary one.

        It has the trained weights, on the device and in the dtype that it came with. So a model
        that came on the meta device returns there.
        """
        if self in self._open:
            with self._collective("close"):
                self._keeper.finish_saving()
                self._keeper.attached.tell("close")
                self._keeper.close()
                self._open.remove(self)
                self._wrapping.remove()
                self._updater.close()
                self._sharding.close()
            self._mesh.close()
            self._positions.clear()
            allocator.return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error the other ranks may be anywhere, and waiting for them would hide it.
        if kind is None or self._mesh.size == 1:
            self.close()

    def _step(self, by_hand: bool) -> StepResult:
        self._updater.check_model()
        told_to_stop = self._meetings.before_step(by_hand)
        result = self._updater.step()
        self._positions.stepped()
        self._keeper.attached.tell("after_step", result)
        if told_to_stop:
            self._keeper.save_and_stop()
        return result

    def _run(self, function: BatchFunction, micro_batch: Any) -> Any:
        with self._wrapping.compute():
            return function(self.model, to_device(micro_batch, self.device))

    def _check_usable(self, call: str) -> None:
        if call not in ("load", "close"):
            refuse_unset(self._sharding.unset)
        if self._updater.is_torn and call not in ("load", "close"):
            raise ShoalError(f"{call}() follows an update that was cut short; load a checkpoint.")
        if self not in self._open:
            raise ShoalError(f"{call}() was called on a closed engine.")
        if self._custody.weights.lent and call not in ("gathered", "barrier"):
            raise ShoalError(f"{call}() cannot be called inside gathered().")
        if self._average and self._average.in_place and call in _NEED_LIVE_WEIGHTS:
            raise ShoalError(f"{call}() cannot be called inside averaged().")

    @contextmanager
    def _training(self, call: str) -> Iterator[None]:
        """After an error nothing is left of the step, and the next one starts afresh."""
        self._check_usable(call)
        if not self._sharding.optimizers.all:
            raise ShoalError(f"{call}() needs an optimizer; pass one when building the engine.")
        if call != "train_step" and self.config.pipeline > 1:
            raise ShoalError(f"A pipeline runs its own passes; use train_step(), not {call}().")
        try:
            with self._mesh.roll.together():
                yield
        except BaseException:
            self._mesh.roll.abandon_step()
            raise

    @contextmanager
    def _collective(self, call: str) -> Iterator[None]:
        """A call that all ranks make, and in which all have the first data rank's buffers."""
        self._check_usable(call)
        try:
            with self._mesh.roll.together():
                self._meetings.meet(call)
                for source, buffers in structure.buffers_by(self.model, self._keeper_of).items():
                    share_buffers(buffers, self._mesh, source)
                yield
        finally:
            self._custody.weights.release_all()
