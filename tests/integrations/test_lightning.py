import logging
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shoal
from shoal.errors import ConfigError
from shoal.structure import is_held
from tests.reference import FP32, adamw, mlp, regression, squared_error


def fit(folder, config, resume=None, extra=None, **options):
    """The losses, and the trainer."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from shoal.integrations.lightning import ShoalStrategy

    class Module(lightning.LightningModule):
        backbone = property(lambda self: self.net[0])

        def __init__(self):
            super().__init__()
            self.net, self.losses, self.lr = mlp(), [], 0.0

        def training_step(self, batch):
            self.losses.append(float((loss := squared_error(self.net, batch)).detach()))
            return loss

        def validation_step(self, batch):
            self.log("error", squared_error(self.net, batch), sync_dist=True)

        def configure_optimizers(self):
            schedule = torch.optim.lr_scheduler.StepLR(optimizer := adamw(self), 2, 0.5)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), NODE_RANK="0")
    place = {"cluster_environment": LightningEnvironment()}
    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "max_epochs": 3} | options
    trainer = lightning.Trainer(
        strategy=ShoalStrategy(config, **place) if config else DDPStrategy(**place),
        callbacks=[ModelCheckpoint(folder, "{epoch}", monitor="error", save_top_k=2)]
        + ([getattr(lightning.pytorch.callbacks, extra)()] if extra else []),
        accelerator="cpu",
        devices=2,
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*regression(0, 20)), 2)
    trainer.fit(module := Module(), loader, loader, ckpt_path=resume)
    assert all(map(is_held, module.parameters())) == bool(config)
    error = trainer.validate(module, loader, ckpt_path="best", verbose=False)[0]["error"]
    return [*module.losses, error], trainer


def test_it_follows_ddp_and_resumes_from_its_own_checkpoints_and_ddps(pools, tmp_path):
    def body():
        config = shoal.Config(zero=3, transport="collective", units=1)
        expected = fit(tmp_path / "ddp", None)[0]
        found, trainer = fit(tmp_path / "shoal", config)
        assert_close(found, expected, **FP32)
        assert (
            trainer.strategy.engine.steps == 9 and trainer.strategy.engine.config.clip_norm == 0.3
        )
        assert sorted(os.listdir(tmp_path / "shoal")) == ["epoch=1.ckpt", "epoch=2.ckpt"]
        for name in ("shoal", "ddp"):
            found = fit(tmp_path / f"after-{name}", config, tmp_path / name / "epoch=1.ckpt")[0]
            assert_close(found, expected[10:], **FP32)

    pools(2).run(body)


@pytest.mark.parametrize("extra", ["WeightAveraging", "LearningRateFinder"])
def test_callbacks_that_rewrite_or_restore_checkpoints_act_as_under_ddp(pools, tmp_path, extra):
    def body():
        options = {"extra": extra, "default_root_dir": tmp_path, "max_epochs": 2}
        found = fit(tmp_path / "shoal", shoal.Config(zero=3), **options)[0]
        assert_close(found[-11:], fit(tmp_path / "ddp", None, **options)[0][-11:], **FP32)

    pools(2).run(body)


def test_trainers_own_options_act(pools, tmp_path):
    def body():
        options = {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01, "max_epochs": 1}
        found = fit(tmp_path / "shoal", shoal.Config(), **options)[0]
        assert_close(found, fit(tmp_path / "ddp", None, **options)[0], **FP32)
        narrow, trainer = fit(tmp_path / "bf16", shoal.Config(), precision="bf16-mixed", **options)
        assert trainer.strategy.engine.config.precision == "bf16"
        assert narrow != found and narrow == pytest.approx(found, rel=0.03)
        with pytest.raises(ConfigError, match="cannot pipeline"):
            fit(tmp_path, shoal.Config(pipeline=2))
        with pytest.raises(ConfigError, match="unfreeze with `requires_grad_`"):
            fit(tmp_path, shoal.Config(), extra="BackboneFinetuning")

    pools(2).run(body)
