from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shoal
from shoal.verification.trial import run_trial
from shoal.zero.gradients import Gradients
from shoal.zero.update import Updater
from tests.reference import config_of, mlp, regression, sgd, squared_error, tokens

BATCHES = [regression(step) for step in range(3)]


def adam(model):
    return torch.optim.AdamW(model.parameters())


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=29, n_embd=16, n_layer=2, n_head=2))


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 2], "num_labels": 6}
    return ResNetForImageClassification(ResNetConfig(**sizes))


def trial(pool, *arguments, **options):
    return pool.run(lambda: run_trial(*arguments, config_of(**options)))[0]


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3, "clip_norm": 0.5},
        {"pipeline": 2, "micro_batches": 2},
        {"tensor": 2},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_gpt2_passes_with_its_dropout_off(pools, options):
    batches = [tokens(step) for step in range(3)]
    found = trial(pools(2), gpt2, adam, batches, shoal.losses.causal_lm, **options)
    assert found.passed and "Dropout is off" in str(found), str(found)
    assert len(found.differences) == 2 + 2 * len(list(gpt2().parameters()))


@pytest.mark.parametrize("synced", [False, True])
def test_resnet_passes(pools, synced):
    batches = [(torch.randn(6, 3, 16, 16, generator=torch.manual_seed(0)), torch.arange(6))] * 2
    found = trial(
        pools(2),
        resnet,
        sgd,
        batches,
        shoal.losses.classification,
        zero=3,
        sync_batch_norm=synced,
    )
    assert found.passed, str(found)
    assert ("running statistics" in str(found)) != synced


def test_a_loss_that_mixes_rows_fails_and_is_explained(capsys):
    def contrastive(model, batch):
        return F.cross_entropy(model(batch[0]) @ batch[1].T, torch.arange(len(batch[0])))

    found = shoal.verify(mlp, sgd, BATCHES, contrastive, shoal.Config(device="cpu"), 2)
    assert not found and found.differences[0].step == 1
    shown = capsys.readouterr().out
    assert "FAILED" in shown and "! the loss differs" in shown and "mixes rows" in shown


def test_planted_faults_are_found_in_their_places(pools):
    def one_ranks_gradient_is_doubled(self, slot, gradient, add=Gradients._add):
        add(self, slot, gradient * (1 + (slot.record.name == "3.bias" and dist.get_rank())))

    def an_update_is_lost(self, used, divisor, update=Updater._update):
        update(self, [e for e in used if e.record.name != "0.weight" or not self.steps], divisor)

    def body():
        found = []
        for place in (
            (Gradients, "_add", one_ranks_gradient_is_doubled),
            (Updater, "_update", an_update_is_lost),
        ):
            with mock.patch.object(*place):
                found.append(run_trial(mlp, adam, BATCHES, squared_error, config_of()))
        return found

    failures = [
        [(each.kind, each.name, each.step) for each in found.differences if each.excess > 1]
        for found in pools(2).run(body)[0]
    ]
    assert failures == [[("gradient", "3.bias", 1)], [("weight", "0.weight", 2)]]


def test_randomness_that_stays_on_is_named(pools):
    class Noisy(nn.Linear):
        def forward(self, inputs):
            return super().forward(F.dropout(inputs, 0.5))

    found = trial(pools(2), lambda: Noisy(5, 3), sgd, BATCHES, squared_error)
    assert not found and "draws random numbers" in str(found)


def failures_of(found):
    return {(each.kind, each.name) for each in found.differences if each.excess > 1}


def test_wrong_skips_norms_and_idle_gradients_are_found(pools):
    def sums(factor, self, used, summed=Updater._sum_over_ranks):
        return summed(self, used) * torch.tensor([factor if self.steps else 1, 1])

    def with_idle():
        (model := mlp()).register_parameter("idle", nn.Parameter(torch.ones(2)))
        return model

    def all_used(self, weight, settle=Gradients.settle):
        self._add(self._slots[0], torch.zeros(2))
        return settle(self, weight)

    def body():
        found = []
        for place in (
            (Updater, "_sum_over_ranks", lambda *args: sums(torch.nan, *args)),
            (Updater, "_sum_over_ranks", lambda *args: sums(100, *args)),
            (Gradients, "settle", all_used),
        ):
            with mock.patch.object(*place):
                config = config_of(clip_norm=0.1)
                found.append(
                    failures_of(run_trial(with_idle, adam, BATCHES, squared_error, config))
                )
        return found

    skipped, scaled, idle = pools(1).run(body)[0]
    assert skipped == {("gradient", "")} and ("norm", "") in scaled and ("gradient", "idle") in idle


def test_a_buffer_that_counts_passes_is_named(pools):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, inputs):
            self.calls += 1
            self.kept = super().forward(inputs)  # so that it cannot be deep-copied
            return self.kept

    assert trial(pools(2), Counting, sgd, BATCHES, squared_error)
    found = trial(pools(2), Counting, sgd, BATCHES, squared_error, micro_batches=2)
    assert failures_of(found) == {("buffer", "calls")}


def test_hooks_a_settling_scale_and_a_narrow_model_pass(pools):
    def hooked(model):
        def halve(*_):
            model[0].weight.grad.mul_(0.5)

        optimizer = sgd(model)
        optimizer.register_step_pre_hook(halve)
        return optimizer

    scale = shoal.LossScaling(initial=2.0**24)
    for make, optimizer, options in (
        (mlp, hooked, {"clip_norm": 0.1}),
        (mlp, sgd, {"precision": "fp16", "loss_scale": scale}),
        (lambda: mlp().bfloat16(), sgd, {"precision": "bf16"}),
    ):
        found = trial(pools(2), make, optimizer, BATCHES, squared_error, **options)
        assert found, str(found)
