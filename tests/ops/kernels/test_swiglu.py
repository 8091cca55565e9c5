import pytest
import torch
from torch.nn.functional import linear, silu

from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels import swiglu_triton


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
