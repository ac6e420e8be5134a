import random
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import shoal
from shoal.data.loader import Loader, Share
from shoal.data.position import Position
from tests.reference import Twins, config_of, regression, squared_error


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def loader(dataset, batch_size, rank=0, ranks=1, position=None, **options):
    options = {"epochs": None, "shuffle": None, "seed": 0} | options
    return Loader(dataset, batch_size, Share(rank, ranks), position or Position(), **options)


def global_batches(dataset, batch_size, ranks, **options):
    loaders = [loader(dataset, batch_size, rank, ranks, **options) for rank in range(ranks)]
    return [torch.cat(shares).tolist() for shares in zip(*loaders, strict=True)]


@given(st.integers(1, 30), st.integers(1, 9), st.integers(2, 5), st.booleans(), st.booleans())
def test_the_order_does_not_depend_on_the_layout(length, batch_size, ranks, stream, drop_last):
    dataset = Stream(length) if stream else range(length)
    options = {"epochs": 2, "drop_last": drop_last}
    batches = global_batches(dataset, batch_size, ranks, **options)
    assert batches == global_batches(dataset, batch_size, 1, **options)
    samples = [sample for batch in batches for sample in batch]
    if drop_last:
        assert len(samples) == 2 * (length - length % batch_size)
    else:
        assert sorted(samples[:length]) == sorted(samples[length:]) == list(range(length))
    assert stream or len(batches) == len(loader(dataset, batch_size, **options))


@given(st.integers(1, 11), st.booleans())
def test_a_position_resumes_on_another_layout(stop, stream):
    dataset, position = Stream(11) if stream else range(11), Position()
    batches = iter(loader(dataset, 3, position=position, epochs=3))
    list(islice(batches, stop))
    position.stepped()
    shares = [loader(dataset, 3, rank, 2, epochs=3) for rank in range(2)]
    for share in shares:
        share.position.cursor = position.cursor
    resumed = [torch.cat(pair).tolist() for pair in zip(*shares, strict=True)]
    assert resumed == global_batches(dataset, 3, 1, epochs=3)[stop:]


def test_epochs_differ_however_the_loop_is_written(pools):
    def body():
        engine = Twins(config_of()).engine

        def orders(*loaders):
            return [batch.tolist() for each in loaders for batch in each]

        datasets = [list(range(20)) for _ in range(4)]
        expected = orders(engine.loader(datasets[0], 20, epochs=3))
        assert len({tuple(order) for order in expected}) == 3
        assert orders(*[engine.loader(datasets[1], 20)] * 3) == expected
        assert orders(*(engine.loader(datasets[2], 20) for _ in range(3))) == expected
        assert orders(engine.loader(datasets[3], 20, seed=1)) != expected[:1]
        assert isinstance(engine.loader(datasets[0], 2), DataLoader)

    pools(2).run(body)


def test_a_pass_inside_another_takes_none_of_its_batches():
    shared, seen = loader(range(6), 2), []
    for batch in shared:
        shared.position.stepped()
        assert len(list(shared)) == len(list(shared.every_sample())) == 3
        seen.append(batch.tolist())
    assert seen == global_batches(range(6), 2, 1)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("habit", ["look", "live look", "stop at the last batch"])
def test_common_habits_cost_training_no_batch_and_repeat_no_order(shuffle, habit):
    batches, seen = loader(range(6), 2, shuffle=shuffle), []
    look = iter(batches)
    if "look" in habit:
        next(look if habit == "live look" else iter(batches))
    for _ in range(3):
        for batch in batches if "look" in habit else islice(batches, 3):
            seen.append(batch.tolist())
            batches.position.stepped()
    assert seen == global_batches(range(6), 2, 1, epochs=3, shuffle=shuffle)


def test_a_stream_that_shuffles_itself_in_a_worker_is_the_same_on_all_ranks():
    class Shuffled(Stream):
        def __iter__(self):
            return iter(random.sample(range(self.length), self.length))

    (batch,) = global_batches(Shuffled(20), 20, 2, num_workers=1)
    assert sorted(batch) == list(range(20))


def test_a_rank_with_no_share_of_an_opaque_batch_gets_none():
    assert list(loader(range(1), 2, rank=1, ranks=2, collate_fn=set)) == [None]


def test_a_hand_written_loop_weighs_uneven_shares(some_layout):
    def body(config):
        twins, data = Twins(config), TensorDataset(*regression(0, 11))
        for share, whole in zip(twins.engine.loader(data, 5), loader(data, 5), strict=True):
            twins.engine.backward(squared_error(twins.model, share))
            twins.follow(twins.engine.step(), squared_error(twins.plain, whole))
        twins.check()

    some_layout.run(body)


@pytest.mark.parametrize("dataset", [range(7), Stream(7)])
def test_workers_and_collate_fn(dataset):
    def collate(samples):
        return {"text": [str(each) for each in samples], "ids": torch.tensor(samples)}

    options = {"collate_fn": collate, "epochs": 2, "rank": 1, "ranks": 2}
    state = torch.get_rng_state()
    batches = list(loader(dataset, 3, num_workers=1, persistent_workers=True, **options))
    assert torch.equal(state, torch.get_rng_state())
    assert [each["text"] for each in batches] == [
        each["text"] for each in loader(dataset, 3, **options)
    ]
    assert batches[2]["text"] == [] and batches[2]["ids"].shape == (0,)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"epochs": 1.5}, {"seed": -1}, {"sampler": []}, {"shuffle": True}],
)
def test_bad_options_are_named(options):
    with pytest.raises(shoal.ShoalError, match=next(iter(options))):
        loader(Stream(3), **({"batch_size": 2} | options))


@pytest.mark.parametrize("mistake", ["seed", "pass"])
def test_loaders_at_different_places_raise(pools, mistake):
    def body():
        engine, data = Twins(config_of()).engine, TensorDataset(*regression(0))
        batches = engine.loader(data, 4, seed=engine.data_rank * (mistake == "seed"))
        if mistake == "pass" and engine.data_rank == 0:
            list(batches)
        with pytest.raises(shoal.ShoalError, match="loaders are at different places"):
            engine.train_step(next(iter(batches)), squared_error)

    pools(2).run(body)
