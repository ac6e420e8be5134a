import contextlib
import io
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shoal
from shoal.errors import ConfigError
from shoal.structure import is_held
from tests.reference import tokens

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=29, num_attention_heads=2, **sizes))


def with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))


def rows(count, seed):
    """Of unequal weight, so that a mean of means would show."""
    ids = tokens(seed, count)
    labels = ids.masked_fill(torch.arange(9) > ids[:, :1] % 8 + 1, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def join_as_accelerate_expects():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True), GradientState._reset_state()
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def trainer_for(folder, shoal_config, make_model=llama, **changes):
    import transformers

    from shoal.integrations.transformers import Trainer

    join_as_accelerate_expects()
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6}
    options |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "warmup_steps": 2}
    options |= {"logging_steps": 1, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    options |= {"per_device_eval_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), **options | changes)
    kind, more = transformers.Trainer, {}
    if shoal_config is not None:
        kind, more = Trainer, {"shoal_config": shoal_config}

    def metrics(found):
        return {"rows": len(found.label_ids), "logit": found.predictions[:, 0, 0] @ range(7)}

    data = {"train_dataset": rows(20, 0), "eval_dataset": rows(7, 1)}
    trainer = kind(make_model(), args, compute_metrics=metrics, **data, **more)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer, resume=None):
    trainer.train(resume and str(resume))
    if hasattr(trainer, "engine"):
        assert trainer.engine.steps in (6, 3) and all(map(is_held, trainer.model.parameters()))
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_rows", "eval_logit")
    return [{k: float(e[k]) for k in names if k in e} for e in trainer.state.log_history]


@pytest.fixture(scope="module")
def stock(pools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, pools(2).run(lambda: history(trainer_for(folder, None)))[0]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"zero": 3, "transport": "collective"}),
        (4, {"zero": 2, "pipeline": 2}),
        (4, {"zero": 1, "tensor": 2}),
    ],
    ids=str,
)
def test_it_follows_the_stock_trainer_resumes_and_saves(pools, stock, tmp_path, ranks, options):
    from safetensors.torch import load_file

    config, (theirs, expected) = shoal.Config(**options), stock

    def body():
        assert_close(history(trainer_for(tmp_path, config)), expected, **CLOSE)
        for start in (tmp_path, theirs):
            again = trainer_for(tmp_path / "again", config)
            assert_close(history(again, start / "checkpoint-3"), expected, **CLOSE)
        again.save_model(tmp_path / "final")

    pools(ranks).run(body)
    weights = load_file(theirs / "checkpoint-6/model.safetensors")
    assert_close(load_file(tmp_path / "final/model.safetensors"), weights, **CLOSE)


def test_an_adapter_trains_and_its_best_checkpoint_is_small_and_comes_back(pools, tmp_path):
    options = {"load_best_model_at_end": True, "metric_for_best_model": "logit"}

    def body():
        found = []
        for name, config in (("stock", None), ("shoal", shoal.Config(zero=3))):
            trainer = trainer_for(tmp_path / name, config, with_lora, **options)
            if config:  # the stock Trainer would go on to train without DDP
                trainer.evaluate()
            found.append([history(trainer), trainer.evaluate()["eval_loss"]])
        assert_close(*found, **CLOSE)

    pools(2).run(body)
    manifest = next(tmp_path.glob("shoal/checkpoint-3/shoal/*/manifest.json"))
    assert all("lora" in name for name in json.loads(manifest.read_text())["model"]["parameters"])
    assert (tmp_path / "shoal/checkpoint-3/adapter_model.safetensors").is_file()


def test_a_config_that_conflicts_with_the_arguments_is_named(pools, tmp_path):
    def body():
        with pytest.raises(ConfigError, match="is 5, but per_device_train_batch_size is 2"):
            trainer_for(tmp_path, {"train_micro_batch_size_per_gpu": 5})

    pools(2).run(body)


def test_real_deepspeed_configs_train_or_name_what_is_lacking(pools, shared_data, tmp_path):
    from shoal.deepspeed.config import Settings

    def train(path):
        try:
            settings = Settings(path)
        except ConfigError as error:
            return str(error)
        if settings.get("zero_optimization.offload_param.nvme_path"):
            settings.given["zero_optimization"]["offload_param"]["nvme_path"] = str(tmp_path)
        if settings.get("train_batch_size") == 1:
            settings.given["train_batch_size"] = 2
        batch = Settings({"train_micro_batch_size_per_gpu": 1} | settings.given)
        if not batch.get("train_batch_size"):
            batch.values["train_micro_batch_size_per_gpu"] = batch.get(MICRO, 1)
        elif not settings.get(MICRO):
            del batch.values[MICRO]
        _, micro, accumulation = batch.batch(
            2 // (settings.get("tensor_parallel.autotp_size") or 1)
        )
        betas, get = settings.get("optimizer.params.betas", [0.9, 0.999]), settings.get
        trainer = trainer_for(
            tmp_path,
            settings.given,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=accumulation,
            max_grad_norm=get("gradient_clipping", 1.0),
            fp16=get("fp16.enabled", False),
            bf16=get("bf16.enabled", False),
            learning_rate=get("optimizer.params.lr", get("scheduler.params.warmup_max_lr", 0.01)),
            adam_beta1=betas[0],
            adam_epsilon=get("optimizer.params.eps", 1e-8),
            weight_decay=get("optimizer.params.weight_decay", 0.0),
            warmup_steps=get("scheduler.params.warmup_num_steps", 0),
            max_steps=4 + max(get("fp16.initial_scale_power", 16) - 12, 0) * get("fp16.enabled", 0),
            eval_strategy="no",
            save_strategy="no",
        )
        trainer.train()
        updates = {int(state["step"]) for state in trainer.optimizer.state.values()}
        assert min(updates) >= 2, path
        assert trainer.engine.config.zero == get("zero_optimization.stage", 0)
        assert not torch.equal(trainer.engine.full_state_dict()["lm_head.weight"], first)

    def body():
        with contextlib.redirect_stderr(io.StringIO()):
            return [train(path) for path in sorted(shared_data.glob("deepspeed-configs/*.json"))]

    first, MICRO = llama().lm_head.weight.detach(), "train_micro_batch_size_per_gpu"
    outcomes = pools(2).run(body)[0]
    assert len(outcomes) == 40
    assert [each.partition("lacks: ")[2] for each in outcomes if each] == [
        "ZenFlow's delayed updates."
    ]
