import pytest
import torch
from torch.nn.functional import linear

from tests.support import DEVICE, relative_error

fp8 = pytest.importorskip("finetune.kernels.fp8")

ON_BOTH = pytest.mark.parametrize("_", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])


def results(layer, inputs, weight, bias, grad):
    leaves = [part.clone().requires_grad_() for part in (inputs, weight, bias)]
    outputs = layer(*leaves)
    return outputs, *torch.autograd.grad(outputs, leaves, grad.to(outputs))


def ours(inputs, weight, bias):
    return fp8.fp8_linear(inputs.bfloat16(), weight, bias, fp8.cast(weight.detach()))


def operands(magnitude):
    torch.manual_seed(0)
    sizes = (2, 136, 96), (160, 96), (160,), (2, 136, 160)
    inputs, weight, bias, grad = (torch.randn(size, device=DEVICE) for size in sizes)
    return inputs * magnitude, weight / magnitude, bias, grad * magnitude


@ON_BOTH
@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
def test_values_and_gradients_are_within_fp8_s_rounding_at_any_scale(magnitude, _):
    sides = (results(layer, *operands(magnitude)) for layer in (ours, linear))
    output, inputs_grad, weight_grad, bias_grad = map(relative_error, *sides)
    # One rounding errs by 2.7% with three bits of fraction, and by 5.3% with two.
    assert 0.02 < output < 0.045
    assert max(inputs_grad, weight_grad) < 0.07
    assert bias_grad < 0.004


@pytest.mark.gpu
def test_it_computes_what_torchao_s_own_layer_does():
    from torchao.float8.float8_linear import Float8Linear

    inputs, weight, bias, grad = operands(1)
    layer = Float8Linear.from_float(torch.nn.Linear(*weight.T.shape, device=DEVICE))
    inputs, weight = inputs.bfloat16().float(), weight.bfloat16().float()

    def theirs(inputs, weight, bias):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, inputs)

    sides = (results(layer, inputs, weight, bias, grad) for layer in (ours, theirs))
    assert max(map(relative_error, *sides)) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [fp8.VALUES, fp8.GRADIENTS])
def test_the_kernel_casts_as_the_plain_code_does(dtype):
    from finetune.kernels import fp8_triton

    torch.manual_seed(0)
    matrix = torch.randn(272, 144, device=DEVICE).bfloat16()
    scale = torch.tensor(torch.finfo(dtype).max / 2, device=DEVICE)  # so that some saturate
    sides = (module.cast_both_ways(matrix, scale, dtype) for module in (fp8_triton, fp8))
    for found, expected in zip(*sides, strict=True):
        assert found.is_contiguous() and torch.equal(found.float(), expected.float())
