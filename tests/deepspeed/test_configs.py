import json

import pytest
import torch
from torch.testing import assert_close

import shoal
from shoal.deepspeed.config import Settings
from shoal.deepspeed.factories import make_optimizer, make_scheduler
from shoal.errors import ConfigError

CLEAN = {"train_batch_size": 8, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CLEAN, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        b'{// rows\n"train_batch_size": 8e0, /* on */ "bf16": {"enabled": "true",},\n'
        b'# sharded\n"zero_optimization": {"stage": "2", "reduce_bucket_size": 5e8},}',
        b'{"_note": "x", "train_batch_size": "8", "bfloat16": {"enabled": "True"}, "fp16": null,'
        b'"zero_optimization": {"stage": 2.0, "zero_quantized_weights": false}}',
    ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert Settings(tmp_path / "config.json").values == Settings(CLEAN).values
    assert Settings(CLEAN).config() == shoal.Config(zero=2, precision="bf16", clip_norm=1.0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1', "Cannot read"),
        (b"", "no object"),
        (b'{"steps_per_print": 1, "steps_per_print": 2}', "steps_per_print twice"),
        (json.dumps(CLEAN).encode("utf-16"), "not UTF-8"),
        (b" " * (1 << 21), "longer than"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        Settings(tmp_path / "config.json")


def build(config):
    settings = Settings(config)
    settings.config(), settings.batch(2)
    make_scheduler(settings, make_optimizer(settings, torch.nn.Linear(1, 1).parameters()))


def adam(**params):
    return {"optimizer": {"type": "adam", "params": params}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"zero_optimization": {"stag": 2}},
            r"zero_optimization.stag .* zero_optimization.stage\.",
        ),
        ({"gradient_cliping": 1}, "nearest is gradient_clipping"),
        ({"zero_optimization": {"stage": 4}}, "one of 0, 1, 2, 3"),
        ({"zero_optimization": True}, "expected a block"),
        ({"amp": {"enabled": True}}, "lacks: Apex"),
        ({"fp16": {"enabled": True}}, "both bf16 and fp16"),
        ({"train_batch_size": "auto"}, "a number for train_micro_batch_size_per_gpu"),
        ({"train_micro_batch_size_per_gpu": 3}, r"\(8\) must be .* \(3\)"),
        (adam(lr="auto"), "a number for optimizer.params.lr"),
        (adam(weightdecay=1), "nearest is weight_decay"),
        ({"optimizer": {"type": "OneBitAdam"}}, "lacks the optimizer.type"),
        (adam() | {"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
    ],
)
def test_a_bad_key_is_named(change, message):
    with pytest.raises(ConfigError, match=message):
        build(CLEAN | change)


def test_any_two_of_the_batch_keys_give_the_third():
    keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    for left_out in keys:
        given = dict(zip(keys, (24, 3, 4), strict=True)) | {left_out: "auto"}
        assert Settings(given).batch(2) == (24, 3, 4)
    assert Settings({keys[0]: 24}).batch(2) == (24, 12, 1)


def test_placement_keys_become_config():
    offload = {"offload_param": {"device": "nvme", "nvme_path": "/fast"}, "cpu_offload": True}
    for stage, expected in enumerate(
        [("none", None), *[("optimizer", None)] * 2, ("all", "/fast")]
    ):
        config = Settings({"zero_optimization": offload | {"stage": stage}}).config()
        assert (config.offload, config.offload_dir) == expected


def first_update(kind, **params):
    weight = torch.nn.Parameter(torch.tensor([3.0, -4.0]))
    settings = Settings({"optimizer": {"type": kind, "params": {"lr": 0.1, "eps": 0} | params}})
    if kind == "Lion":
        del settings.values["optimizer.params.eps"]
    weight.grad = torch.tensor([2.0, 2.0])
    make_optimizer(settings, [weight]).step()
    return (weight.detach() - torch.tensor([3.0, -4.0])).tolist()


def test_the_optimizers_take_the_steps_worked_out_by_hand():
    assert_close(first_update("Adam"), [-0.1, -0.1], rtol=0, atol=1e-6)
    for kind in ("Adam", "Lion"):  # decoupled, as DeepSpeed's Adam is too
        assert_close(first_update(kind, weight_decay=0.5), [-0.25, 0.1], rtol=0, atol=1e-6)
    found = first_update("Adam", weight_decay=1, adam_w_mode=False)
    assert_close(found, [-0.1, 0.1], rtol=0, atol=1e-6)
    # The update is 0.1 / sqrt(0.001) in each place, and is scaled to the weight's norm, 5.
    found = first_update("Lamb", bias_correction=False)
    assert_close(found, [-0.5 / 2**0.5] * 2, rtol=0, atol=1e-6)
    assert_close(first_update("Lamb", max_coeff=0.5), [-0.05] * 2, rtol=0, atol=1e-6)
