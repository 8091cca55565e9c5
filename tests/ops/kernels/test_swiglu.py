import pytest
import torch
from torch.nn.functional import linear, silu

from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels import swiglu_matmul_triton, swiglu_triton
from finetune.ops.kernels.matmul import with_weight_gradients


@pytest.mark.parametrize("size", [24, 2100])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("with_lora", [False, True])
def test_values_and_gradients_match_the_pytorch_formula(with_lora, dtype, size):
    torch.manual_seed(0)
    sizes = (2, 3, 2 * size), (8, size), (2, 3, size), (2, 3, 8)
    gate_up, lora_A, *grads = (2 * torch.randn(dims, device=DEVICE).to(dtype) for dims in sizes)

    def results(function, dtype):
        leaves = [part.to(dtype).requires_grad_() for part in (gate_up, lora_A)[: 1 + with_lora]]
        outputs = function(*leaves)
        return *outputs, *torch.autograd.grad(outputs, leaves, grads[: 1 + with_lora])

    def reference(gate_up, *lora_A):
        outputs = silu(gate_up[..., :size]) * gate_up[..., size:]
        return outputs, *(linear(outputs.detach(), matrix) for matrix in lora_A)

    errors = map(
        relative_error, results(swiglu_triton.swiglu, dtype), results(reference, torch.float64)
    )
    assert all(error < max(torch.finfo(dtype).eps, 1e-6) for error in errors)


@pytest.mark.parametrize(
    ("dtype", "tokens"),
    [(torch.float16, 130), pytest.param(torch.bfloat16, 20000, marks=pytest.mark.gpu)],
)
def test_the_matmul_with_swiglu_matches_the_pytorch_formula(dtype, tokens):
    torch.manual_seed(0)
    sizes = (tokens, 72), (2 * 136, 72), (tokens, 136)
    *tensors, grad = (torch.randn(dims, device=DEVICE).to(dtype) / 2 for dims in sizes)

    def ours(inputs, weight):
        def attach(outputs, inputs):
            return with_weight_gradients(outputs, inputs, [weight], in_place=False)

        return swiglu_matmul_triton.swiglu_up(inputs, weight.detach(), attach)

    def reference(inputs, weight):
        gate, up = linear(inputs, weight).chunk(2, -1)
        return silu(gate) * up

    def results(function, dtype):
        leaves = [part.to(dtype).requires_grad_() for part in tensors]
        outputs = function(*leaves)
        return outputs, *torch.autograd.grad(outputs, leaves, grad.to(dtype))

    errors = map(relative_error, results(ours, dtype), results(reference, torch.float64))
    assert all(error < torch.finfo(dtype).eps for error in errors)
