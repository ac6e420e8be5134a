"""Recomputing, partitioning and offloading change memory and nothing else."""

import gc
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shoal
from shoal.comm import parts
from shoal.demo.model import GPT
from shoal.losses import causal_lm
from tests.comm.test_lane import LateLane
from tests.reference import Twins, config_of, gpt, sgd, tokens
from tests.tensor.test_tensor import GPT_PLAN, lively
from tests.test_transformers import build, padded, with_lora

MODES = [True, 2, "selective"]


def gradients(make, config, data=padded, loss_fn=causal_lm):
    torch.manual_seed(0)
    random.seed(0)
    model = make()
    with shoal.Engine(model, sgd(model), config) as engine:
        engine.backward(*loss_fn(model, data(engine.data_rank)))
        found = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
        assert all(each.any() for name, each in found.items() if "weight" in name)
        return found, dict(model.named_buffers()), torch.rand(3), random.random()


def assert_identical(first, second):
    assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("own_checkpointing", [False, True])
def test_gradients_are_identical_with_lora_frozen_embeddings_and_dropout(
    pools, precision, own_checkpointing
):
    def make(own=own_checkpointing):
        model = lively(lambda: with_lora(build("llama"), lora_dropout=0.5))().train()
        if own:
            model.gradient_checkpointing_enable()
        return model

    def body():
        for tensor in (1, 2):
            base = {"tensor": tensor, "zero": 3, "transport": "collective", "precision": precision}
            expected = gradients(lambda: make(own=False), config_of(**base))
            for mode in MODES if not own_checkpointing else [True]:
                config = config_of(recompute=mode, partition_activations=mode != 2, **base)
                assert_identical(gradients(make, config), expected)

    pools(2).run(body)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gradients_are_identical_with_shoals_own_kernels(pools, mode, precision):
    onednn = torch.backends.mkldnn.is_available()

    def run(**options):
        config = config_of(precision=precision, **options)
        return gradients(lambda: GPT(29, 8, width=256, depth=2, heads=2), config, tokens)

    def body():
        with mock.patch("shoal.kernels.mkl_is_slow", return_value=onednn):
            assert_identical(run(recompute=mode), run())

    pools(2).run(body)


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.norm, self.more = nn.BatchNorm1d(5), nn.Linear(5, 5)

    def forward(self, *, hidden, scale):
        hidden = self.more(self.norm(self.mix(hidden)) * scale).relu_()
        return nn.functional.dropout(hidden, 0.2) * (1 + random.random())


class Keyworded(nn.Module):
    def __init__(self, depth=3, uses=1):
        super().__init__()
        self.blocks, self.uses = nn.ModuleList(Moody() for _ in range(depth)), uses

    def forward(self, hidden):
        scale = hidden.abs()
        for block in [*self.blocks] * self.uses:
            hidden = hidden + block(hidden=hidden, scale=scale)
        return hidden


@pytest.mark.parametrize("mode", MODES)
def test_keyword_inputs_reuse_two_forwards_and_statistics(pools, mode):
    def loss_fn(model, batch):
        return (model(batch) * model(batch + 1)).mean(), 1

    def body():
        def run(**options):
            config = config_of(zero=3, transport="collective", **options)
            return gradients(
                lambda: Keyworded(2, uses=3), config, lambda _: torch.randn(9, 5), loss_fn
            )

        found = run(recompute=mode)
        assert_identical(found, run())
        assert found[1]["blocks.0.norm.num_batches_tracked"] == 6

    pools(2).run(body)


@pytest.mark.parametrize("mode", MODES)
def test_training_equals_one_process(some_layout, mode):
    some_layout.run(
        lambda config: Twins(config, gpt).train(3, tokens, causal_lm) and 0, recompute=mode
    )


class Dense(nn.Linear):
    def forward(self, earlier):
        return super().forward(sum(earlier)).tanh()


class Growing(nn.ModuleList):
    def forward(self, inputs):
        earlier = [inputs]
        for block in self:
            earlier.append(block(earlier))
        return earlier[-1][:, :3]


def test_a_list_that_grows_is_used_as_it_was(pools):
    def body():
        Twins(config_of(recompute=True), lambda: Growing(Dense(5, 5) for _ in range(3))).train()

    pools(2).run(body)


def test_a_cache_from_an_earlier_pass_is_used_as_it_was(pools):
    def loss_fn(model, ids):
        cache = model(ids[:, :4], use_cache=True).past_key_values
        return model(ids[:, 4:], past_key_values=cache).logits.square().mean()

    def body():
        Twins(config_of(recompute=True), lively(lambda: build("llama"))).train(2, tokens, loss_fn)

    pools(2).run(body)


class Watch(TorchDispatchMode):
    """Notes every storage that an operation makes, and counts the operations by name."""

    def __init__(self):
        super().__init__()
        self.storages, self.names = {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func._opname)
        if not any(each.alias_info for each in func._schema.returns):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                storage = tensor.untyped_storage()
                self.storages[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def alive(self):
        gc.collect()
        return sum(size for storage, size in self.storages.items() if not storage.expired())


def through_blocks(**options):
    """Hidden states' worth of bytes kept after forward, the operations, and the gathers."""
    model, hidden = gpt(), torch.randn(64, 8, 12, generator=torch.Generator().manual_seed(0))
    engine = shoal.Engine(model, sgd(model), config_of(**options))
    blocks = nn.Sequential(*model.blocks)
    engine.backward(blocks(hidden).sum())
    with mock.patch.object(parts, "join", wraps=parts.join) as join:
        with Watch() as forward:
            loss = blocks(hidden + 1).sum()
        kept = forward.alive() / hidden.nbytes
        with Watch() as backward:
            engine.backward(loss)
    return kept, forward.names + backward.names, join.call_count


def test_partitioning_halves_the_saved_inputs(pools):
    def body():
        options = {"tensor": 2, "tensor_plan": GPT_PLAN, "recompute": True}
        whole, halved = (through_blocks(partition_activations=p, **options) for p in (False, True))
        assert (whole[0], whole[2]) == (pytest.approx(3, abs=0.01), 0)
        assert (halved[0], halved[2]) == (pytest.approx(1.5, abs=0.01), 3)

    pools(2).run(body)


def test_partitioning_over_one_rank_neither_copies_nor_exchanges(pools):
    def body():
        plain, asked = (
            through_blocks(recompute=True, partition_activations=p) for p in (False, True)
        )
        assert asked == plain and asked[2] == 0

    pools(2).run(body)


def test_each_mode_keeps_and_redoes_what_it_says(pools):
    def body():
        runs = {mode: through_blocks(recompute=mode) for mode in (False, *MODES)}
        kept = {mode: round(run[0]) for mode, run in runs.items()}
        assert kept[True] == 3 < kept[2] < kept["selective"] < kept[False]
        products = {mode: run[1].count("addmm") for mode, run in runs.items()}
        assert products[False] == products["selective"] < products[2] < products[True]

    pools(2).run(body)


def test_at_stage_3_recomputation_gathers_nothing_more(pools):
    def gathers(**options):
        model = build("llama", depth=5)
        config = config_of(zero=3, transport="collective", units="*.layers.?", **options)
        engine = shoal.Engine(model, sgd(model), config)
        shards = engine._mesh.shards
        with mock.patch.object(shards, "gather", wraps=shards.gather) as gather:
            engine.train_step(tokens(0), causal_lm)
        return gather.call_count

    pools(2).run(lambda: assert_close(gathers(recompute=True), gathers()))


@pytest.mark.parametrize(
    "options",
    [{}, {"recompute": True}, {"recompute": True, "tensor": 2, "partition_activations": True}],
    ids=str,
)
def test_offloaded_activations_leave_and_return_in_time(pools, options):
    def body():
        from shoal.activations.offload import Offload

        real_empty, fetched_late = torch.empty_like, []

        def poisoned(tensor, **options):
            result = real_empty(tensor, **options)
            return result.fill_(255) if result.dtype == torch.uint8 else result  # NaN

        def get(self, shelf, moved, *view, real=Offload._get):
            fetched_late.append(moved.on_device is None)
            return real(self, shelf, moved, *view)

        def fetch(self, moved, real=Offload._fetch):
            returns.append(moved.on_device is None)
            return real(self, moved)

        returns = []
        with (
            mock.patch("shoal.comm.lane.lane_for", side_effect=lambda _: LateLane()),
            mock.patch("shoal.activations.offload._SMALLEST", 0),
            mock.patch("torch.empty_like", poisoned),
            mock.patch.multiple(Offload, _get=get, _fetch=fetch),
        ):
            config = config_of(offload_activations=True, zero=0, **options)
            Twins(config, lively(lambda: build("gpt2", depth=5))).train(
                2, lambda s: tokens(s, 8), causal_lm
            )
        assert any(returns) and not any(fetched_late)

    pools(2).run(body)


def test_offloaded_activations_free_their_memory(pools):
    def body():
        model = GPT(29, 8, width=12, depth=8, heads=2)
        with mock.patch("shoal.comm.lane.lane_for", side_effect=lambda _: LateLane()):
            engine = shoal.Engine(model, sgd(model), config_of(offload_activations=True))
        saved = []
        for block in model.blocks:
            block.up.register_forward_hook(
                lambda *call: saved.append(StorageWeakRef(call[2].untyped_storage()))
            )
        loss = causal_lm(model, tokens(0, 64))
        assert [each.expired() for each in saved] == [True] * 6 + [False] * 2
        engine.backward(*loss)

    pools(1).run(body)


def test_a_model_without_blocks_is_told():
    with pytest.raises(shoal.ShoalError, match="has none"):
        shoal.Engine(nn.Linear(2, 2), None, config_of(recompute=True))
