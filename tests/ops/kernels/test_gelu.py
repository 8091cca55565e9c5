import pytest
import torch
from torch.nn.functional import gelu, linear

from finetune.utils.device import is_hopper
from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels import gelu_triton

FITS = {"none": gelu_triton.EXACT, "tanh": gelu_triton.TANH}


@pytest.mark.parametrize(
    ("approximate", "value", "slope"), [("none", 3e-5, 1e-4), ("tanh", 1e-7, 1e-7)]
)
def test_the_fit_is_as_near_as_it_claims(approximate, value, slope):
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64, requires_grad=True)
    (a, b, c), square = FITS[approximate], x.square().clamp(max=49)
    error = x * (x * (a + b * square + c * square**2)).sigmoid() - gelu(x, approximate=approximate)
    assert error.abs().max() < value
    assert torch.autograd.grad(error.sum(), x)[0].abs().max() < slope


@pytest.mark.gpu
@pytest.mark.parametrize("approximate", FITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "width", "wide"), [(5, 8, 24), (2500, 200, 2056)])
def test_values_and_gradients_are_those_of_a_plain_mlp(tokens, width, wide, dtype, approximate):
    if not is_hopper(DEVICE):
        pytest.skip("the kernel runs on Hopper")
    torch.manual_seed(0)
    sizes = (tokens, width), (tokens, width), (wide, width), (width, wide), (wide,), (width,)
    grad, inputs, up, down, *biases = (torch.randn(size, device=DEVICE).to(dtype) for size in sizes)
    up, down = up * 2 / width**0.5, down / wide**0.5

    def results(mlp, inputs):
        leaves = [inputs.clone().requires_grad_(), *(b.float().requires_grad_() for b in biases)]
        outputs = mlp(*leaves)
        return outputs, *torch.autograd.grad(outputs, leaves, grad.to(outputs))

    def fused(inputs, up_bias, bias):
        halves = gelu_triton.gelu_up(inputs, up, up_bias, FITS[approximate])
        return gelu_triton.gelu_down(*halves, up_bias, down, bias)

    def plain(inputs, up_bias, bias):
        before = linear(inputs, up.float(), up_bias)
        return linear(gelu(before, approximate=approximate), down.float(), bias)

    errors = map(relative_error, results(fused, inputs), results(plain, inputs.float()))
    assert max(errors) < torch.finfo(dtype).eps  # two roundings
