import pytest
import torch

from finetune.ops.kernels import matmul
from finetune.ops.kernels.matmul import WidenedMatmuls, emulate_cpu_bf16


def linear_and_gradients(dtype):
    """Run a linear layer forward and backward, on the same bf16 values whatever the dtype."""
    torch.manual_seed(0)
    *leaves, upstream = (
        torch.randn(shape).bfloat16().to(dtype) for shape in ((9, 64), (5, 64), (5,), (9, 5))
    )
    output = torch.nn.functional.linear(*(leaf.requires_grad_() for leaf in leaves))
    return output, *torch.autograd.grad(output, leaves, upstream)


def test_a_widened_matmul_and_its_gradients_are_the_exact_ones_rounded_once():
    with WidenedMatmuls():
        widened = linear_and_gradients(torch.bfloat16)
    for ours, exact in zip(widened, linear_and_gradients(torch.float64), strict=True):
        assert ours.dtype == torch.bfloat16
        assert torch.equal(ours, exact.bfloat16())


def test_other_dtypes_are_left_alone():
    with WidenedMatmuls():
        inside = linear_and_gradients(torch.float64)
    assert all(map(torch.equal, inside, linear_and_gradients(torch.float64)))


@pytest.mark.parametrize(
    ("has_bf16", "dtype", "device", "emulated"),
    [
        (False, torch.bfloat16, "cpu", True),
        (True, torch.bfloat16, "cpu", False),
        (False, torch.float32, "cpu", False),
        (False, torch.bfloat16, "cuda", False),
    ],
)
def test_only_missing_bf16_is_emulated(monkeypatch, has_bf16, dtype, device, emulated):
    monkeypatch.setattr(matmul, "_cpu_has_bf16", lambda: has_bf16)
    assert isinstance(emulate_cpu_bf16(dtype, torch.device(device)), WidenedMatmuls) == emulated
