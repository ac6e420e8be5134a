import pytest

import shoal


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 4},
        {"zero": True},
        {"zero": "3"},
        {"precision": "bfloat16"},
        {"micro_batches": 0},
        {"micro_batches": 2.0},
        {"clip_norm": 0},
        {"clip_norm": float("nan")},
        {"timeout": -1},
        {"units": 0},
        {"keep_fp32": [3]},
        {"transport": "nccl"},
        {"loss_scale": 8},
        {"replicas": 2, "zero": 0},
        {"pipeline": 0},
        {"schedule": "gpipe"},
        {"schedule": "pipedream", "pipeline": 2},
        {"cuts": [3], "pipeline": 2},
        {"every_stage": "head"},
        {"tensor_plan": {"head": "colwise"}},
        {"tensor_plan": ["head"], "tensor": 2},
        {"sequence_parallel": True},
        {"recompute": "all"},
        {"recompute": 0},
        {"average": 1},
        {"partition_activations": True},
        {"offload_activations": "yes"},
        {"offload": "all"},
        {"offload_dir": "fast"},
        {"offload_dir": "", "offload": "optimizer"},
        {"compile": True, "recompute": "selective"},
    ],
)
def test_an_option_that_cannot_act_is_named(options):
    with pytest.raises(shoal.ShoalError, match=next(iter(options))):
        shoal.Config(**options)


def test_selectors_may_be_one_or_many():
    assert shoal.Config(units="blocks.?").units == shoal.Config(units=["blocks.?"]).units
