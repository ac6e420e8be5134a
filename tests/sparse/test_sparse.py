"""Masks and searches give one result on any layout, and that of the plain algorithms."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import shoal
from shoal import sparse
from shoal.checkpoint.export import export_checkpoint
from shoal.checkpoint.reader import Checkpoint
from shoal.errors import CheckpointError, ConfigError
from shoal.losses import causal_lm
from shoal.sparse.masks import keep_largest, smart_ratio
from tests.reference import (
    FP32,
    Twins,
    adamw,
    config_of,
    gpt,
    mlp,
    regression,
    share_of,
    squared_error,
    tokens,
)
from tests.tensor.test_tensor import GPT_PLAN, by_shape
from tests.zero.test_offload import offloading

SEARCHES = {
    "gem-miner": lambda model: sparse.GemMiner(model, 0.3, 6, rounds=3),
    "flagged": lambda model: sparse.GemMiner(model, 0.6, 6, rounds=2, unflag=False),
    "inverted": lambda model: sparse.GemMiner(model, 0.3, 6, rounds=3, invert=True),
    "shuffled": lambda model: sparse.GemMiner(model, 0.3, 6, rounds=3),
    "layerwise": lambda model: sparse.EdgePopup(model, 0.3, 6),
    "global": lambda model: sparse.EdgePopup(model, 0.3, 6, "global"),
    "gradual": lambda model: sparse.EdgePopup(model, 0.3, 6, "gradual", rounds=3),
}
OTHERS = {
    "magnitude": {6: lambda masks: masks.prune_by_magnitude(0.3)},
    "imp": {
        1: sparse.Masks.remember,
        3: lambda masks: (masks.prune_by_magnitude(0.6), masks.rewind()),
        6: lambda masks: (masks.prune_by_magnitude(0.3), masks.rewind()),
    },
    "random": {1: lambda masks: masks.prune_at_random(0.3)},
    "smart-ratio": {1: lambda masks: masks.prune_by_smart_ratio(0.3)},
    "reinitialised": {2: lambda masks: (masks.prune_by_magnitude(0.3), masks.reinitialise())},
}


def network():
    layers = [
        nn.Conv2d(2, 5, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(20, 9),
        nn.Tanh(),
        nn.Linear(9, 5),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def run(method, config, folder=None, stop=9):
    """One data rank has each whole batch, so that no sum over ranks rounds anything."""
    torch.manual_seed(0)
    model = network()
    sparse.signed_constant_(model)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)]
    if search := SEARCHES.get(method, lambda _: None)(model):
        optimizers.append(torch.optim.SGD(search.scores, 30.0 if "miner" in method else 1.0, 0.9))
    with shoal.Engine(model, optimizers, config) as engine:
        masks = search.attach(engine) if search else sparse.Masks(engine)
        if folder:
            engine.load(folder, missing_ok=True)
        while engine.steps < stop:
            dice = torch.Generator().manual_seed(engine.steps)
            batch = torch.randn(8, 2, 4, 4, generator=dice), torch.randn(8, 5, generator=dice)
            mine = engine.steps % engine.data_size == engine.data_rank
            engine.train_step(batch if mine else None, squared_error)
            OTHERS.get(method, {}).get(engine.steps, lambda _: None)(masks)
            if search and engine.steps == 6:
                search.finish(shuffle=method == "shuffled")
        if folder:
            engine.save(folder)
        return masks.whole(), engine.full_state_dict(), masks.density()


@pytest.mark.parametrize("method", [*SEARCHES, *OTHERS])
def test_each_method_has_one_result_on_any_layout_and_resumes_exactly(pools, tmp_path, method):
    def layout(zero):
        return config_of(zero=zero, transport="collective")

    [expected] = pools(1).run(lambda: run(method, layout(0)))
    for ranks, zero in (1, 3), (2, 0), (2, 3), (3, 0), (3, 3):
        for found in pools(ranks).run(lambda: run(method, layout(zero))):  # noqa: B023
            assert_close(found, expected, rtol=0, atol=0)
    for ranks, stop in (3, 5), (1, 7), (2, 9):
        found = pools(ranks).run(lambda: run(method, layout(3), tmp_path, stop))[0]  # noqa: B023
    assert_close(found, expected, rtol=0, atol=0)
    masks, weights, density = expected
    assert method == "flagged" or density == pytest.approx(0.3, abs=0.004)
    assert all(torch.equal(weights[f"{name}.weight"] != 0, mask) for name, mask in masks.items())


def test_a_search_has_the_same_result_with_the_faster_kernels(pools):
    def scores(kernels):
        torch.manual_seed(0)
        layers = nn.Conv2d(88, 88, 3, bias=False), nn.Flatten(), nn.Linear(88, 800)
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        search, pixels = sparse.GemMiner(model, 0.5, steps=9, rounds=1), torch.randn(9, 88, 3, 3)
        config = config_of(zero=3, transport="collective", kernels=kernels)
        with shoal.Engine(model, torch.optim.SGD(search.scores, 30.0), config) as engine:
            search.attach(engine)
            used = str(model[0](pixels).grad_fn) + str(model(pixels).grad_fn.next_functions)
            assert ("_Convolution" in used and "_Linear" in used) == (kernels == "auto")
            engine.train_step((pixels, torch.randn(9, 800)), squared_error)
            return engine.full_state_dict()

    pools(2).run(lambda: assert_close(scores("auto"), scores("stock")))


@pytest.mark.parametrize(
    "layout", [{"zero": 3, "transport": "collective"}, {"pipeline": 2}], ids=str
)
def test_gem_miner_is_the_published_algorithm(pools, layout, tmp_path):
    def body():
        torch.manual_seed(0)
        model = mlp(16)
        plain, search = copy.deepcopy(model), sparse.GemMiner(model, 0.25, steps=4, rounds=2)
        optimizer = torch.optim.SGD(search.scores, 2.0, weight_decay=2 * 1e-3)
        engine = shoal.Engine(
            model, [optimizer, adamw(nn.ParameterList(search.weights))], config_of(**layout)
        )
        masks, state = search.attach(engine), engine.full_state_dict()
        scores = {f"{n}.weight": state[f"{n}.scores"].requires_grad_() for n in masks.densities()}
        alive = {name: torch.ones_like(each) for name, each in scores.items()}
        for step in range(4):
            rounded = {n: s + ((s > 0.5).float() - s).detach() for n, s in scores.items()}
            weights = {n: plain.get_parameter(n).detach() * rounded[n] * alive[n] for n in scores}
            loss = squared_error(partial(functional_call, plain, weights), regression(step))
            penalty = 1e-3 * sum(each.square().sum() for each in scores.values())
            gradients = torch.autograd.grad(loss + penalty, list(scores.values()))
            batch = share_of(regression(step), engine.data_rank, engine.data_size)
            assert_close(engine.train_step(batch, squared_error).loss, loss.detach(), **FP32)
            with torch.no_grad():
                for each, gradient in zip(scores.values(), gradients, strict=True):
                    each.sub_(2.0 * gradient).clamp_(0, 1)
                if step % 2:
                    pooled = torch.cat([(scores[n] * alive[n]).flatten() for n in scores])
                    least = pooled.topk(round(len(pooled) * 0.25 ** ((step + 1) / 4))).values[-1]
                    alive = {n: alive[n] * (scores[n] >= least) for n in scores}
        search.finish()
        assert_close(
            {f"{name}.weight": mask.float() for name, mask in masks.whole().items()}, alive
        )
        assert engine.full_state_dict().keys() == plain.state_dict().keys()
        model.load_state_dict(engine.full_state_dict())
        engine.train_step(batch, squared_error)
        engine.export(tmp_path / "a.safetensors")
        saved = engine.save(tmp_path).result()
        export_checkpoint(Checkpoint(saved), tmp_path / f"{dist.get_rank()}.safetensors", None)
        for name in ("a", dist.get_rank()):
            plain.load_state_dict(load_file(tmp_path / f"{name}.safetensors"))  # no scores
            assert all(torch.equal(plain.get_parameter(n) != 0, alive[n] == 1) for n in alive)

    pools(2).run(body)


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 3, "transport": "collective"},
        {"zero": 3, "offload": "all"},
        {"tensor": 2, "tensor_plan": GPT_PLAN},
        {"pipeline": 2, "schedule": "1f1b"},
    ],
    ids="-".join,
)
@pytest.mark.parametrize("optimizer", [adamw, by_shape])
def test_magnitude_pruning_equals_one_process_and_pruned_weights_stay_zero(
    pools, options, optimizer, tmp_path
):
    def body():
        with offloading():
            twins = Twins(config_of(clip_norm=0.1, **options), gpt, optimizer).train(
                1, tokens, causal_lm
            )
            masks, plain = sparse.Masks(twins.engine), sparse.prunable(twins.plain)
            masks.prune_by_magnitude(0.5)
            middle = torch.cat([each.weight.abs().flatten() for each in plain.values()]).median()
            expected = {name: layer.weight.abs() > middle for name, layer in plain.items()}
            assert_close(masks.whole(), expected)
            for name, layer in plain.items():
                layer.weight.register_hook(expected[name].mul)

            def prune(*_):
                for name, layer in plain.items():
                    layer.weight.data *= expected[name]

            prune()
            twins.plain_optimizers[-1].register_step_post_hook(prune)
            twins.train(2, tokens, causal_lm).engine.save(tmp_path).result()
        engine = Twins(config_of(precision="bf16"), gpt, optimizer).engine
        engine.load(tmp_path)
        engine.train_step(tokens(0), causal_lm)
        engine.model.blocks[0].up.weight.data.add_(1)
        engine.export(tmp_path / "gpt.safetensors")
        for state in (load_file(tmp_path / "gpt.safetensors"), engine.model.state_dict()):
            assert_close({name: state[f"{name}.weight"] != 0 for name in plain}, expected)

    pools(2).run(body)


def test_the_cutoff_is_exact_and_ties_are_broken_evenly(pools):
    def body():
        model = nn.Sequential(nn.Linear(40, 50), nn.Linear(50, 41))
        engine = shoal.Engine(model, None, config_of(zero=3))
        dice = torch.Generator().manual_seed(0)
        special = torch.tensor([-torch.inf, -1.5, -0.0, 0.0, 1e-42, 0.5, 1.0, torch.inf])
        with engine.shards([model[0].weight, model[1].weight]) as shards:
            for count in (0, 1, 500, 2025, 4049, 4050):
                wholes = [special[torch.randint(8, s.shape, generator=dice)] for s in shards]
                wholes = [w + torch.randn(w.shape, generator=dice) * (count % 2) for w in wholes]
                kept = keep_largest(shards, [*map(type(shards[0]).of, shards, wholes)], count, 0)
                found = torch.cat(
                    [w[s.whole(k)] for s, k, w in zip(shards, kept, wholes, strict=True)]
                )
                everything = torch.cat([each.flatten() for each in wholes])
                assert torch.equal(found.sort().values, everything.topk(count).values.flip(0))
            kept = keep_largest(shards, [torch.ones_like(s.values) for s in shards], 405, 0)
            halves = [h for s, k in zip(shards, kept, strict=True) for h in s.whole(k).chunk(2)]
            assert all(0.07 < half.float().mean() < 0.13 for half in halves)

    pools(3).run(body)


def test_a_mask_that_empties_a_layer_or_grows_is_refused(pools):
    def body():
        twins = Twins(config_of())
        masks = sparse.Masks(twins.engine)
        for model in (twins.model, twins.plain):
            model[3].weight.data.mul_(1e-6)
        with pytest.raises(shoal.ShoalError, match=r"leave nothing of 3\.weight"):
            masks.prune_by_magnitude(0.5)
        twins.check()
        masks.prune_at_random(0.5)
        with pytest.raises(ConfigError, match=r"cannot make it 0\.7"):
            masks.prune_at_random(0.7)

    pools(2).run(body)


def test_masks_hold_against_an_optimizers_edit_come_with_the_weights_and_shuffle(pools, tmp_path):
    def body():
        twins = Twins(config_of())
        (masks := sparse.Masks(twins.engine)).prune_at_random(0.5)
        expected, counts = masks.whole(), masks.densities()
        for piece in twins.optimizers[0].param_groups[0]["params"]:
            piece.data.add_(1)
        twins.engine.save(tmp_path).result()
        assert torch.equal(twins.model[3].weight != 0, expected["3"])
        (other := Twins(config_of(zero=3)).engine).load(tmp_path, weights_only=True)
        assert_close(sparse.Masks(other).whole(), expected)
        masks.shuffle()
        assert masks.densities() == counts and not torch.equal(masks.whole()["3"], expected["3"])
        with pytest.raises(shoal.ShoalError, match=r"has shape \(7, 5\), not \(1,\)"):
            masks.set(lambda _: torch.ones(1))

    pools(2).run(body)


def test_a_layer_that_is_read_but_not_called_is_refused(pools):
    def body():
        search = sparse.GemMiner(model := mlp(), 0.5, steps=1)
        with pytest.raises(ConfigError, match=r"Give search\.scores to an optimizer"):
            search.attach(shoal.Engine(model, torch.optim.SGD(search.weights), config_of()))
        search = sparse.GemMiner(model := mlp(), 0.5, steps=1)
        search.attach(engine := shoal.Engine(model, torch.optim.SGD(search.scores), config_of()))
        with pytest.raises(shoal.ShoalError, match="has not called 5 in"):
            engine.train_step(torch.ones(2, 5), lambda m, x: (m[:5](x) @ m[5].weight.t()).mean())

    pools(2).run(body)


def test_a_checkpoint_of_a_search_needs_the_search(pools, tmp_path):
    def body():
        run("gem-miner", config_of(), tmp_path, stop=2)
        search = SEARCHES["gem-miner"](model := network())
        engine = shoal.Engine(
            model, [torch.optim.SGD(search.weights), torch.optim.SGD(search.scores)], config_of()
        )
        with pytest.raises(CheckpointError, match="attached: sparse"):
            engine.load(tmp_path)
        with pytest.raises(shoal.ShoalError, match=r"search\.attach"):
            model(torch.ones(1, 2, 4, 4))

    pools(1).run(body)


@pytest.mark.parametrize("density", [0.02, 0.5, 0.97])
def test_smart_ratio(density):
    sizes = [432, 2304, 2304, 9216, 36864, 640]
    counts = smart_ratio(sizes, density, vgg=False)
    assert sum(counts) == round(density * sum(sizes))
    assert all(0 < count <= size for count, size in zip(counts, sizes, strict=True))
    if density == 0.02:
        assert counts[-1] == 192 and math.isclose(counts[1] / counts[2], 30 / 20, rel_tol=0.02)
