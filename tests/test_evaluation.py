import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import shoal
from tests.reference import Twins, regression, squared_error


def test_every_sample_counts_once_and_predictions_keep_their_order(layout):
    def metrics(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        positive = batch[1] > 0
        above = batch[1][positive].mean(), positive.sum()
        return {"loss": squared_error(model, batch), "above": above, "outputs": model(batch[0])}

    def body(config):
        twins, data = Twins(config), regression(0, 11)
        twins.model[1].eval()
        loader = twins.engine.loader(TensorDataset(*data), 5, shuffle=False)
        result = twins.engine.evaluate(loader, metrics)
        assert result["loss"] == pytest.approx(squared_error(twins.plain, data).item())
        assert result["above"] == pytest.approx(data[1][data[1] > 0].mean().item())
        assert_close(result["outputs"], twins.plain(data[0]))
        assert twins.model.training and not twins.model[1].training

    layout.run(body, micro_batches=2)


def test_ranks_may_have_different_numbers_of_batches(layout):
    def body(config):
        twins = Twins(config)
        batches = [[regression(10 * r + i, 1 + i) for i in range(2 * r)] for r in range(3)]
        loss = twins.engine.evaluate(batches[dist.get_rank()], squared_error)
        everyones = [batch for mine in batches[: dist.get_world_size()] for batch in mine]
        whole = [torch.cat(column) for column in zip(*everyones, strict=True)]
        assert loss == pytest.approx(squared_error(twins.plain, whole).item())

    layout.run(body)


def test_what_cannot_be_combined_raises(some_layout):
    def body(config):
        engine = Twins(config).engine
        with pytest.raises(shoal.ShoalError, match="no samples"):
            engine.evaluate([], squared_error)
        with pytest.raises(shoal.ShoalError, match="must return a mean"):
            engine.evaluate([regression(0)], lambda *_: None)
        with pytest.raises(shoal.ShoalError, match="differ in shape"):
            engine.evaluate([regression(0)], lambda *_: {"x": torch.ones(2, 1 + dist.get_rank())})

    some_layout.run(body)
