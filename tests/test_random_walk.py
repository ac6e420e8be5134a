"""A seeded walk over the options. Each stop equals one process, or is refused for a known cause."""

import random

import pytest
import torch

from shoal.errors import ConfigError
from shoal.losses import causal_lm
from shoal.verification.trial import run_trial
from tests.reference import Twins, adamw, config_of, sgd
from tests.tensor.test_tensor import lively
from tests.test_transformers import build, padded
from tests.zero.test_optimizers import OPTIMIZERS

STOPS = 240
CHOICES = {
    "ranks": [1, 2, 3, 4, 4],
    "family": ["gpt2", "llama"],
    "optimizer": ["sgd", "adamw", "adadelta", "adagrad", "decay-split", "lars"],
    "zero": [0, 1, 2, 3, 3],
    "transport": ["auto", "collective"],
    "precision": ["fp32", "fp32", "bf16", "fp16"],
    "pipeline": [1, 1, 2],
    "schedule": ["gpipe", "1f1b", "auto"],
    "tensor": [1, 1, 2],
    "sequence_parallel": [False, True],
    "replicas": [1, 1, 1, 2],
    "recompute": [False, True, "selective", 2],
    "partition_activations": [False, True],
    "offload": ["none", "none", "optimizer", "all"],
    "offload_dir": [False, True],
    "micro_batches": [1, 2, 3],
    "clip_norm": [None, 0.05],
    "units": [None, 1],
}
NEEDS = {"schedule": "pipeline", "sequence_parallel": "tensor", "offload_dir": "offload"}
NEEDS["partition_activations"] = "recompute"


def cause_to_refuse(stop):
    """As the docs give them."""
    if stop["offload"] == "all" and stop["zero"] != 3:
        return "needs zero=3"
    if stop["zero"] == 0 and stop["replicas"] > 1:
        return "replicates on every rank"
    if stop["ranks"] % (stop["pipeline"] * stop["tensor"] * stop["replicas"]):
        return "does not divide"
    return None


def walk():
    """Each move changes a few options. It passes through most refused stops without staying."""
    draw = random.Random(0)
    stop, stops = {name: values[0] for name, values in CHOICES.items()}, []
    while len(stops) < STOPS:
        stop = stop | {name: draw.choice(CHOICES[name]) for name in draw.sample([*CHOICES], 6)}
        if stop not in stops and (not cause_to_refuse(stop) or draw.random() < 0.05):
            stops.append(stop)
    return stops


def config_at(stop, folder):
    options = {name: stop[name] for name in stop.keys() - {"ranks", "family", "optimizer"}}
    options["offload_dir"] = folder if stop["offload_dir"] else None
    for name, needed in NEEDS.items():
        if stop[needed] == CHOICES[needed][0] and stop[needed] is not True:
            del options[name]
    return config_of(loss_scale=64.0 if stop["precision"] == "fp16" else None, **options)


WALK = walk()


def test_the_walk_is_mostly_training():
    assert sum(cause_to_refuse(stop) is None for stop in WALK) >= 200
    assert all({stop[name] for stop in WALK} == set(values) for name, values in CHOICES.items())


@pytest.mark.one_in(12)
@pytest.mark.parametrize("index", range(STOPS))
def test_a_stop_equals_one_process_or_is_refused(pools, tmp_path, index):
    stop = WALK[index]
    make_optimizer = (OPTIMIZERS | {"sgd": sgd, "adamw": adamw})[stop["optimizer"]]
    make = lively(lambda: build(stop["family"]))
    # An fp32 run goes on from a checkpoint, on the last layout that these ranks trained on.
    earlier = (e for e in WALK[index - 1 :: -1] if e["ranks"] == stop["ranks"])
    other = next((each for each in earlier if not cause_to_refuse(each)), stop)

    def body():
        if cause := cause_to_refuse(stop):
            with pytest.raises(ConfigError, match=cause):
                Twins(config_at(stop, tmp_path), make, make_optimizer)
        elif stop["precision"] == "fp32":
            twins = Twins(config_at(stop, tmp_path), make, make_optimizer)
            twins.train(2, padded, causal_lm).engine.save(tmp_path / "saved")
            twins.engine.close()
            config = config_at(other | {"precision": "fp32"}, tmp_path)
            twins.restart(config, tmp_path / "saved", lambda: build(stop["family"]), make_optimizer)
            twins.train(1, padded, causal_lm).engine.close()
        else:
            batches = [padded(step) for step in range(3)]
            result = run_trial(make, make_optimizer, batches, causal_lm, config_at(stop, tmp_path))
            assert result is None or (result.passed and "skipped" not in str(result)), result
        torch.distributed.barrier()

    print(stop, other)
    pools(stop["ranks"]).run(body)
