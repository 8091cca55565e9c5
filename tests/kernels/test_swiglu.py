import pytest
import torch

from tests.support import DEVICE, relative_error

kernel = pytest.importorskip("finetune.kernels.swiglu_triton")


@pytest.mark.parametrize("width", [24, 2100])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_values_and_gradient_are_those_of_the_plain_formula(dtype, width):
    torch.manual_seed(0)
    grad, wide = (4 * torch.randn(2, 3, n, device=DEVICE).to(dtype) for n in (width, 2 * width))

    def results(function, wide):
        outputs = function(wide.requires_grad_())
        return outputs, *torch.autograd.grad(outputs, wide, grad.to(outputs))

    def plain(wide):
        return torch.nn.functional.silu(wide[..., :width]) * wide[..., width:]

    errors = map(relative_error, results(kernel.swiglu, wide), results(plain, wide.double()))
    assert all(error < torch.finfo(dtype).eps for error in errors)
