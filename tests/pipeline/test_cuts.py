"""Models that are awkward to cut train as in one process, or are refused with the reason."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import shoal
from shoal.demo.model import GPT
from shoal.errors import ConfigError, PeerError
from shoal.pipeline.cut import cut_model
from shoal.structure import describe
from tests.reference import Twins, config_of, gpt, regression, sgd, squared_error, tokens
from tests.test_transformers import build, own_loss


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    penalty: torch.Tensor


class Block(nn.Linear):
    penalty = 0.0

    def forward(self, hidden, with_penalty=False):
        hidden = super().forward(hidden).tanh()
        self.penalty = hidden.square().mean()
        return Output(hidden, self.penalty) if with_penalty else hidden


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))
        self.first = nn.Linear(5, 6)
        self.blocks = nn.ModuleList(Block(6, 6) for _ in range(4))
        self.last = nn.Linear(6, 3)
        self.middle = middle

    def forward(self, inputs):
        return self.last(self.middle(self, self.first(inputs)))


def chain(net, hidden, call=lambda block, hidden: block(hidden)):
    for block in net.blocks:
        hidden = call(block, hidden)
    return hidden


def with_returned_penalties(net, hidden):
    total = 0
    for block in net.blocks:
        output = block(hidden, with_penalty=True)
        hidden, total = output.hidden, total + output.hidden.square().mean(1, keepdim=True)
    return hidden + total


def in_place(block, hidden):
    output = block(hidden).clone()
    output += hidden
    return output.relu_()


def branching(net, hidden):
    hidden = net.blocks[0](hidden)
    factor = 2 if hidden.abs().max().item() < 5 else 3
    return net.blocks[3](hidden * factor)


def hooked(block, hidden):
    if (hidden := block(hidden)).requires_grad:
        hidden.register_hook(lambda gradient: -0.5 * gradient)
    return hidden


def carrying(net, hidden):
    hidden = chain(net, hidden + getattr(net, "carried", 0))
    net.carried = hidden.detach().mean()
    return hidden


class Meddling(nn.Linear):
    def forward(self, inputs, notes):
        if "in place" in notes:
            inputs.mul_(2)
        if "count" in notes:
            notes["count"] += 1
        notes["mask"] = inputs[:, :1] > 0
        self.largest = (outputs := super().forward(inputs)).max().item()
        return outputs


class Meddled(Net):
    def __init__(self, notes, use):
        super().__init__(chain)
        self.first, self.notes, self.use = Meddling(5, 6), notes, use

    def forward(self, inputs):
        notes = dict(self.notes)
        return self.last(chain(self, self.first(inputs, notes))) * self.use(self, inputs, notes)


WORKS = {
    "gradient hooks": lambda net, hidden: chain(net, hidden, hooked),
    "long skip": lambda net, hidden: chain(net, hidden) + hidden * net.scale,
    "residuals outside": lambda net, hidden: chain(net, hidden, lambda b, h: h + b(h * net.scale)),
    "returned penalties": with_returned_penalties,
    "in place": lambda net, hidden: chain(net, hidden.mul_(2), in_place),
    "a value decides": branching,
    "repeats": lambda net, hidden: chain(net, hidden, lambda b, h: b(b(h))),
    "checkpoint": lambda net, hidden: chain(
        net, hidden, lambda b, h: checkpoint(b, h, use_reentrant=False)
    ),
    "idle stage": lambda net, hidden: hidden,
}
REFUSED = {
    "makes but does not return": lambda net, hidden: chain(net, hidden) + net.blocks[0].penalty,
    r"every_stage=\['first.weight'\]": lambda net, h: chain(net, h) * net.first.weight.sum(),
    "runs again": lambda net, hidden: chain(net, chain(net, hidden)),
    r"layer_order=\['first', 'blocks.3', 'blocks.0', 'last'\]": lambda net, hidden: net.blocks[0](
        net.blocks[3](hidden)
    ),
    "weight_decay": lambda net, h: chain(net, h + sum(p.norm() for p in net.parameters())),
    "cannot carry state": carrying,
    "use_reentrant=False": lambda net, h: checkpoint(net.blocks[0], h, use_reentrant=True),
    "spans a cut": lambda net, hidden: checkpoint(chain, net, hidden, use_reentrant=False),
    "Gradients cannot be taken": lambda net, h: torch.autograd.grad(chain(net, h).sum(), h)[0],
}


def three_stages(**options):
    return config_of(**({"pipeline": 3, "micro_batches": 2} | options))


@pytest.mark.parametrize("case", WORKS)
def test_these_equal_one_process(pools, case):
    def body():
        for schedule in ("1f1b", "zb-v"):
            Twins(three_stages(schedule=schedule), lambda: Net(WORKS[case])).train()

    pools(3).run(body)


@pytest.mark.parametrize("reason", REFUSED)
def test_these_are_refused_before_any_update(pools, reason):
    def body():
        twins = Twins(three_stages(schedule="1f1b"), lambda: Net(REFUSED[reason]))
        with pytest.raises((ConfigError, PeerError), match=reason):
            twins.train(1)
        twins.check()

    pools(3).run(body)


def test_the_remedy_works(pools):
    def body():
        make = lambda: Net(lambda net, hidden: chain(net, hidden) * net.first.weight.sum())  # noqa: E731
        Twins(three_stages(every_stage=["first.weight"], schedule="1f1b"), make).train()
        backwards = lambda: Net(lambda net, h: nn.Sequential(*net.blocks[::-1])(h))  # noqa: E731
        order = ["first", *(f"blocks.{index}" for index in (3, 2, 1, 0))]
        Twins(three_stages(layer_order=order), backwards).train()

    pools(3).run(body)


@pytest.mark.parametrize(
    ("notes", "use"),
    [
        ({}, lambda net, inputs, notes: notes.get("mask", 1)),
        ({}, lambda net, inputs, notes: getattr(net.first, "largest", 1)),
        ({"in place": True}, lambda net, inputs, notes: inputs[:, :3]),
        ({"count": 0}, lambda net, inputs, notes: notes["count"]),
    ],
)
def test_what_a_layer_leaves_beside_its_output_cannot_cross(pools, notes, use):
    def body():
        for schedule in ("1f1b", "zb-v"):
            with pytest.raises(shoal.ShoalError, match="`first` makes but does not return"):
                Twins(three_stages(schedule=schedule), lambda: Meddled(notes, use)).train(1)

    pools(3).run(body)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_state_between_layers_moves_once_for_each_micro_batch(pools, schedule):
    class Stateful(Net):
        def __init__(self):
            super().__init__(chain)
            self.norm = nn.BatchNorm1d(6, affine=False)
            self.register_buffer("centre", torch.zeros(5))
            self.calls, self.cache = 0, {}

        def forward(self, inputs):
            self.calls += 1
            self.centre.lerp_(inputs.mean(0), 0.5)
            scale = self.cache.setdefault("scale", self.scale.detach().sum() / 6)
            hidden = self.norm(chain(self, self.first(inputs - self.centre)))
            return self.last(hidden) * scale / self.calls + self.centre[:3]

    def body():
        config = three_stages(schedule=schedule, layer_order=["first", "blocks", "norm"])
        twins = Twins(config, Stateful)
        for step in range(2):
            parts = [regression(2 * step), regression(2 * step + 1)]
            result = twins.engine.train_step(iter(parts), squared_error)
            twins.follow(result, sum(squared_error(twins.plain, part) for part in parts) / 2)
        twins.check()

    pools(3).run(body)


def test_a_generator_of_the_losss_own_is_refused(pools):
    def body():
        twins, dice = Twins(three_stages(), lambda: Net(chain)), random.SystemRandom()
        with pytest.raises(shoal.ShoalError, match="other inputs"):
            twins.train(1, loss_fn=lambda model, batch: model(batch[0] + dice.random()).mean())

    pools(3).run(body)


def test_a_compiled_model(pools):
    def body():
        Twins(
            three_stages(), lambda: Net(chain), prepare=lambda m: m.compile(backend="eager")
        ).train()

    pools(3).run(body)


def test_a_hidden_loss_that_begins_later_is_refused_then(pools):
    def body():
        twins = Twins(three_stages(), lambda: Net(chain))

        def loss_fn(model, batch):
            loss = squared_error(model, batch)
            return loss + model.blocks[0].penalty if twins.engine.steps == 2 else loss

        twins.engine.train_step(regression(0), loss_fn)
        twins.engine.train_step(regression(1), loss_fn)
        with pytest.raises(shoal.ShoalError, match=r"`blocks\.0` makes but does not return"):
            twins.engine.train_step(regression(2), loss_fn)

    pools(3).run(body)


def test_layers_that_are_dropped_at_random(pools):
    def dropping(net, hidden):
        net.path = []
        for index, block in enumerate(net.blocks):
            if random.random() < 0.8 and torch.rand(()) < 0.7:
                hidden = hidden + block(hidden)
                net.path.append(index)
        return hidden

    def body():
        torch.manual_seed(0)
        model, paths = Net(dropping), set()
        engine = shoal.Engine(model, sgd(model), three_stages(micro_batches=1, schedule="1f1b"))
        for _ in range(12):
            plain = Net(lambda net, h: chain(net, h, lambda b, h: h + b(h) if b in taken else h))  # noqa: B023
            plain.load_state_dict(engine.full_state_dict())
            loss = engine.train_step(regression(0), squared_error).loss
            if engine.rank == 2:
                taken = [plain.blocks[at] for at in model.path]
                assert_close(loss, squared_error(plain, regression(0)).detach())
                paths.add(tuple(model.path))
        return len(paths)

    assert pools(3).run(body)[2] > 4


def test_a_checkpoint_over_several_layers_redraws_the_same_dropout(pools):
    class Segments(nn.Module):
        def __init__(self, checkpointed):
            super().__init__()
            layers = [each for _ in range(3) for each in (nn.Linear(5, 5), nn.Dropout(0.5))]
            self.body, self.head = nn.Sequential(*layers), nn.Linear(5, 3)
            self.checkpointed = checkpointed

        def forward(self, inputs):
            if self.checkpointed:
                return self.head(checkpoint_sequential(self.body, 2, inputs, use_reentrant=False))
            return self.head(self.body(inputs))

    def trained(checkpointed):
        torch.manual_seed(0)
        model = Segments(checkpointed)
        engine = shoal.Engine(model, sgd(model), config_of(pipeline=2, cuts=["head"]))
        engine.train_step(regression(0), squared_error)
        return engine.full_state_dict()

    pools(2).run(lambda: assert_close(trained(True), trained(False), rtol=0, atol=0))


@pytest.mark.parametrize("family", ["t5", "mixtral"])
def test_an_encoder_decoder_and_experts(pools, family):
    pools(3).run(
        lambda: Twins(three_stages(), lambda: build(family)).train(3, tokens, own_loss) and 0
    )


def test_a_routers_auxiliary_loss_is_refused(pools):
    def body():
        twins = Twins(three_stages(), lambda: build("mixtral"))
        twins.model.config.output_router_logits = True
        with pytest.raises(shoal.ShoalError, match="auxiliary loss"):
            twins.engine.train_step(tokens(0), own_loss)

    pools(3).run(body)


def test_a_frozen_teacher_runs_beside_a_pipeline_unless_it_needs_all_ranks(pools):
    def body():
        twins, teacher = Twins(three_stages(), lambda: Net(chain)), Net(chain).requires_grad_(False)

        def loss_fn(model, batch):
            return F.mse_loss(model(batch[0]), teacher(batch[0]))

        with shoal.Engine(teacher, None, config_of(zero=3)):
            twins.train(2, loss_fn=loss_fn)
        with (
            shoal.Engine(teacher, None, config_of(zero=3, transport="collective")),
            pytest.raises(shoal.ShoalError, match="another engine's model"),
        ):
            twins.train(1, loss_fn=loss_fn)

    pools(3).run(body)


def stages_of(model, **options):
    return cut_model(model, describe(model), shoal.Config(**options)).names()


def test_the_head_counts_and_an_embedding_computes_nothing():
    with torch.device("meta"):
        model = GPT(vocabulary=24 * 64 * 2, context=8, width=64, depth=10, heads=2)
    assert [len(names) for names in stages_of(model, pipeline=2, schedule="1f1b")] == [9, 4]


def test_early_convolutions_count_for_their_positions():
    layers = [nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, stride=3)]
    model = nn.Sequential(*layers, *(nn.Conv2d(8, 8, 3) for _ in range(3)))
    assert stages_of(model, pipeline=2, schedule="1f1b")[0] == ["0"]


def test_users_give_the_cuts():
    stages = stages_of(gpt(), pipeline=2, cuts=["blocks", "blocks.1", "blocks.2.up"])
    assert [names[0] for names in stages] == ["tokens", "blocks.0", "blocks.1", "blocks.2.up"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": ["block.1"]}, "'block.1' has no layer.*blocks.0"),
        ({"cuts": ["tokens"]}, "leaves a stage empty"),
        ({"cuts": ["head", "blocks.1"], "pipeline": 3}, "leaves a stage empty"),
        ({"cuts": ["blocks.1", "head"]}, "has 2 names.*takes 1, 3, and so on"),
        ({"cuts": ["head"], "schedule": "zb-v"}, "takes 3"),
        ({"pipeline": 7}, "needs 7 layers"),
        ({"every_stage": "hed"}, "matches nothing"),
    ],
)
def test_cuts_that_cannot_work_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        stages_of(gpt(), **({"pipeline": 2} | options))


def test_a_pipeline_needs_its_ranks(pools):
    def body():
        with pytest.raises(ConfigError, match=r"pipeline=2\) does not divide the 3 ranks"):
            Twins(config_of(pipeline=2))

    pools(3).run(body)
