import pytest
import torch
from torch.nn.functional import gelu, linear

from finetune.ops.kernels.mlp import GELU_FITS
from tests.support import DEVICE, relative_error

pytest.importorskip("torchao")

from finetune.ops.kernels import fp8

ON_CPU_AND_GPU = pytest.mark.parametrize(
    "_", ["default device", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def outputs_and_grads(layer, *operands_and_grad):
    *leaves, grad = (part.clone().requires_grad_() for part in operands_and_grad)
    outputs = layer(*leaves)
    return outputs, *torch.autograd.grad(outputs, leaves, grad.to(outputs))


def layer_of(weight, bias):
    return fp8.Layer(weight, bias, fp8.cast(weight.detach()))


def ours(inputs, weight, bias):
    return fp8.fp8_linear(inputs.bfloat16(), layer_of(weight, bias))


def operands(magnitude):
    torch.manual_seed(0)
    sizes = (2, 136, 96), (160, 96), (160,), (2, 136, 160)
    inputs, weight, bias, grad = (torch.randn(size, device=DEVICE) for size in sizes)
    return inputs * magnitude, weight / magnitude, bias, grad * magnitude


@ON_CPU_AND_GPU
@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
def test_values_and_gradients_are_within_fp8_rounding_at_any_scale(magnitude, _):
    sides = (outputs_and_grads(layer, *operands(magnitude)) for layer in (ours, linear))
    output, inputs_grad, weight_grad, bias_grad = map(relative_error, *sides)
    # One rounding errs by 2.7% with three mantissa bits, and by 5.3% with two.
    assert 0.02 < output < 0.045
    assert max(inputs_grad, weight_grad) < 0.07
    assert bias_grad < 0.004


@pytest.mark.gpu
def test_fp8_linear_matches_torchao_float8_linear():
    from torchao.float8.float8_linear import Float8Linear

    inputs, weight, bias, grad = operands(1)
    layer = Float8Linear.from_float(torch.nn.Linear(*weight.T.shape, device=DEVICE))
    inputs, weight = inputs.bfloat16().float(), weight.bfloat16().float()

    def theirs(inputs, weight, bias):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, inputs)

    sides = (outputs_and_grads(layer, inputs, weight, bias, grad) for layer in (ours, theirs))
    assert max(map(relative_error, *sides)) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [fp8.E4M3, fp8.E5M2])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
def test_the_triton_cast_matches_the_pytorch_reference(source, dtype):
    from finetune.ops.kernels import fp8_triton

    torch.manual_seed(0)
    matrix = torch.randn(272, 144, device=DEVICE).to(source)
    scale = torch.tensor(torch.finfo(dtype).max / 2, device=DEVICE)  # so that some saturate
    *actual, sums = fp8_triton.cast_transpose(matrix, scale, dtype, True, None, None)
    *expected, total = fp8.cast_transpose(matrix, scale, dtype)
    for ours, reference in zip(actual, expected, strict=True):
        assert ours.is_contiguous() and torch.equal(ours.float(), reference.float())
    assert relative_error(sums.sum(0), total[0]) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_an_mlp_with_gelu_in_its_casts_is_within_fp8_rounding(compiled):
    def fused(inputs, *weights):
        layers = layer_of(*weights[:2]), layer_of(*weights[2:])
        return fp8.fp8_gelu_mlp(inputs.bfloat16(), *layers, GELU_FITS["gelu"])

    def reference(inputs, *weights):
        return linear(gelu(linear(inputs, *weights[:2])), *weights[2:])

    torch.manual_seed(0)
    sizes = (272, 96), (160, 96), (160,), (96, 160), (96,), (272, 96)
    inputs, up, *rest = (torch.randn(size, device=DEVICE) for size in sizes)
    fused = torch.compile(fused, fullgraph=True) if compiled else fused
    sides = (outputs_and_grads(mlp, inputs, up / 10, *rest) for mlp in (fused, reference))
    assert all(error < 0.1 for error in map(relative_error, *sides))  # five roundings
