import pytest
import torch
from torch.nn.functional import linear, silu

from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels import swiglu_triton


@pytest.mark.parametrize("width", [24, 2100])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("adapted", [False, True])
def test_values_and_gradients_are_those_of_the_plain_formula(adapted, dtype, width):
    torch.manual_seed(0)
    sizes = (2, 3, 2 * width), (8, width), (2, 3, width), (2, 3, 8)
    wide, down, *grads = (2 * torch.randn(size, device=DEVICE).to(dtype) for size in sizes)

    def results(function, dtype):
        leaves = [part.to(dtype).requires_grad_() for part in (wide, down)[: 1 + adapted]]
        outputs = function(*leaves)
        return *outputs, *torch.autograd.grad(outputs, leaves, grads[: 1 + adapted])

    def plain(wide, *down):
        outputs = silu(wide[..., :width]) * wide[..., width:]
        return outputs, *(linear(outputs.detach(), matrix) for matrix in down)

    errors = map(
        relative_error, results(swiglu_triton.swiglu, dtype), results(plain, torch.float64)
    )
    assert all(error < max(torch.finfo(dtype).eps, 1e-6) for error in errors)
