import pytest
import torch
from torch.nn.functional import gelu, linear

from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels import gelu_triton

FITS = {"none": gelu_triton.EXACT, "tanh": gelu_triton.TANH}


@pytest.mark.parametrize(
    ("approximate", "value", "slope"), [("none", 3e-5, 1e-4), ("tanh", 1e-7, 1e-7)]
)
def test_the_polynomial_fit_is_within_its_stated_error(approximate, value, slope):
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64, requires_grad=True)
    (a, b, c), square = FITS[approximate], x.square().clamp(max=49)
    error = x * (x * (a + b * square + c * square**2)).sigmoid() - gelu(x, approximate=approximate)
    assert error.abs().max() < value
    assert torch.autograd.grad(error.sum(), x)[0].abs().max() < slope


@pytest.mark.gpu
@pytest.mark.parametrize("approximate", FITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(5, 8, 24), (2500, 200, 2056)])
def test_values_and_gradients_match_an_unfused_mlp(
    tokens, hidden, intermediate, dtype, approximate
):
    if torch.cuda.get_device_capability(DEVICE)[0] != 9:
        pytest.skip("the kernel runs on Hopper")
    torch.manual_seed(0)
    sizes = (
        (tokens, hidden),
        (tokens, hidden),
        (intermediate, hidden),
        (hidden, intermediate),
        (intermediate,),
        (hidden,),
    )
    grad, inputs, up, down, *biases = (torch.randn(size, device=DEVICE).to(dtype) for size in sizes)
    up, down = up * 2 / hidden**0.5, down / intermediate**0.5

    def results(mlp, inputs):
        leaves = [inputs.clone().requires_grad_(), *(b.float().requires_grad_() for b in biases)]
        outputs = mlp(*leaves)
        return outputs, *torch.autograd.grad(outputs, leaves, grad.to(outputs))

    def fused(inputs, up_bias, bias):
        slopes_and_activations = gelu_triton.gelu_up(inputs, up, up_bias, FITS[approximate])
        return gelu_triton.gelu_down(*slopes_and_activations, up_bias, down, bias)

    def reference(inputs, up_bias, bias):
        gelu_input = linear(inputs, up.float(), up_bias)
        return linear(gelu(gelu_input, approximate=approximate), down.float(), bias)

    errors = map(relative_error, results(fused, inputs), results(reference, inputs.float()))
    assert max(errors) < torch.finfo(dtype).eps  # two roundings
