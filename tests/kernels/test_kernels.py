"""Each kernel against torch's own operation, with the oneDNN path forced on any processor."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shoal.kernels.attention import FastAttention
from shoal.kernels.convolution import Convolution
from shoal.kernels.destination import Place
from shoal.kernels.embedding import embedding
from shoal.kernels.linear import Linear


def compare(kernel, stock, weight, others, mode):
    """`mode`: the gradient is returned to autograd, written to a buffer, or added to one."""
    buffer = torch.full_like(weight, torch.nan if mode == "write" else 1.0)
    place = None if mode == "return" else Place(buffer, mode == "write", 0.5)
    output, expected = kernel(lambda _: lambda write: bool(place) and not write(place)), stock()
    loose = (
        {"rtol": 2e-2, "atol": 0.3}
        if weight.dtype == torch.bfloat16
        else {"rtol": 1e-4, "atol": 1e-3}
    )
    assert_close(output, expected, **loose)
    seed = torch.randn_like(output)
    ours = list(torch.autograd.grad(output, [weight, *others], seed, allow_unused=True))
    if place:
        assert ours[0] is None
        ours[0] = 2 * (buffer - int(mode == "add"))
    assert_close(ours, list(torch.autograd.grad(expected, [weight, *others], seed)), **loose)


@pytest.fixture(params=["return", "write", "add"])
def mode(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [(1,), (3, 7)])
def test_linear(mode, rows, dtype, onednn):
    shapes = (4200, 260), (*rows, 520), (4200,)
    weight, wide, bias = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    kernel = Linear(onednn)
    arguments = wide[..., ::2], weight, bias
    compare(
        lambda to: kernel.linear(to, *arguments),
        lambda: F.linear(*arguments),
        weight,
        [wide, bias],
        mode,
    )
    flipped = weight.detach().t().contiguous().requires_grad_()
    operands = bias, wide.reshape(-1, 520)[:, :260], flipped
    with torch.autograd.graph.save_on_cpu():
        compare(
            lambda to: kernel.addmm(to, *operands),
            lambda: torch.addmm(*operands),
            flipped,
            [bias],
            mode,
        )


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "layout"),
    [
        ((3, 2), (2, 1), (1, 0), torch.channels_last),
        ((2, 3), (1, 3), (0, 2), torch.contiguous_format),
        ((1, 1), (1, 2), (1, 0), torch.channels_last),
    ],
)
def test_convolution(mode, size, stride, padding, layout, dtype, onednn):
    weight = torch.randn(260, 256, *size, dtype=dtype).to(memory_format=torch.channels_last)
    images = torch.randn(2, 256, 5, 4, dtype=dtype).to(memory_format=layout).requires_grad_()
    bias = torch.randn(260, dtype=dtype, requires_grad=True)
    arguments = images, weight.requires_grad_(), bias, stride, padding, (1, 1), 1
    is_torchs_own = onednn and (size, dtype) == ((1, 1), torch.float32)
    compare(
        lambda to: Convolution(Linear(onednn)).conv2d(to, *arguments),
        lambda: F.conv2d(*arguments),
        weight,
        [images, bias],
        "return" if is_torchs_own else mode,
    )


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_embedding(mode, padding):
    weight = torch.randn(300, 256, requires_grad=True)
    ids = torch.tensor([[2, 2, 5, 299], [0, 5, 5, 7]])
    compare(
        lambda to: embedding(to, ids, weight, padding),
        lambda: F.embedding(ids, weight, padding),
        weight,
        [],
        mode,
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "group"), [(5, 9, 1), (250, 250, 2), (300, 300, 1)])
def test_attention_is_as_accurate_as_the_fused_kernel(causal, queries, keys, group):
    torch.manual_seed(0)
    shapes = (2, 3 * group, queries, 16), (2, 3, keys, 16), (2, 3, keys, 16)
    operands = [(3 * torch.randn(shape)).bfloat16().requires_grad_() for shape in shapes]
    seed = torch.randn(shapes[0]).bfloat16()

    def results(dtype):
        output = F.scaled_dot_product_attention(
            *(each.to(dtype) for each in operands), is_causal=causal, enable_gqa=group > 1
        )
        return output, *torch.autograd.grad(output, operands, seed.to(dtype))

    exact, fused = results(torch.float64), results(torch.bfloat16)
    with FastAttention():
        fast = results(torch.bfloat16)
    assert "Attention" in str(fast[0].grad_fn.next_functions)
    for ours, theirs, truth in zip(fast, fused, exact, strict=True):
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm()
