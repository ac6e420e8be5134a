import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import shoal
from shoal.losses import causal_lm, classification, cross_entropy
from tests.reference import mlp, tokens
from tests.test_transformers import build


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("classes", [7, 20_000])
def test_cross_entropy_equals_torchs(classes, dtype, smoothing):
    torch.manual_seed(0)
    logits = (3 * torch.randn(3, 11, classes)).to(dtype).requires_grad_()
    labels = torch.randint(classes, (3, 11))
    labels[1, 3:] = -100
    loss, count = cross_entropy(logits, labels, smoothing)
    expected = F.cross_entropy(
        logits.double().flatten(0, 1), labels.flatten(), label_smoothing=smoothing
    )
    assert count == 25
    assert_close(loss.float(), expected.float())
    gradients = [torch.autograd.grad(each * 100, logits)[0] for each in (loss, expected)]
    assert_close(
        *gradients, rtol={torch.bfloat16: 1e-2, torch.float32: 1e-4}.get(dtype, 1e-9), atol=1e-9
    )


def test_causal_lm_equals_the_models_own_loss_in_each_form():
    model, ids = build("llama"), tokens(0, 3)
    assert_close(causal_lm(model, ids), (model(ids, labels=ids).loss, torch.tensor(24)))
    mask = torch.ones_like(ids)
    mask[0, 5:] = mask[1, :2] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[1, 2] = -100  # nothing but padding comes before it
    batch = {"input_ids": ids, "attention_mask": mask}
    expected = model(**batch, labels=labels).loss, torch.tensor(18)
    assert_close(causal_lm(model, batch), expected)
    assert_close(causal_lm(model, batch | {"labels": labels}), expected)


def test_classification_takes_classes_or_probabilities():
    model, inputs = mlp(), torch.randn(4, 5)
    for labels in (torch.tensor([0, 2, 1, 1]), torch.rand(4, 3).softmax(1)):
        loss, count = classification(model, (inputs, labels))
        assert_close(loss, F.cross_entropy(model(inputs), labels))
        assert count == 4
    with pytest.raises(shoal.ShoalError, match="last dimension"):
        classification(model, (inputs, torch.zeros(4, 2, dtype=torch.long)))
