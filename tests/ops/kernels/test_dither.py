import pytest
import torch

from finetune.ops.kernels.dither import compiled_dithered, dithered
from tests.support import DEVICE

HALF_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def representable_weights(dtype):
    torch.manual_seed(0)
    return (0.2 * torch.randn(384, 520, device=DEVICE)).to(dtype).float()


@HALF_DTYPES
def test_a_representable_value_stays_and_any_other_goes_to_a_neighbour(dtype):
    start = representable_weights(dtype)
    assert torch.equal(dithered(start, dtype).float(), start)
    moved = torch.randn_like(start)
    ulp = torch.finfo(dtype).eps * moved.abs().clamp(min=torch.finfo(dtype).tiny)
    assert ((dithered(moved, dtype) - moved).abs() <= ulp).all()


@HALF_DTYPES
def test_an_update_far_below_one_ulp_counts_on_average(dtype):
    start = representable_weights(dtype)
    update = start.abs() * torch.finfo(dtype).eps / 50 * torch.randn_like(start).sign()
    assert (start + update).to(dtype).float().equal(start)
    seen = dithered(start + update, dtype) - start
    assert ((seen * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.gpu
@HALF_DTYPES
def test_the_compiled_kernel_rounds_alike(dtype):
    for size in ((384, 520), (64, 64), (8192, 2048)):
        matrix = torch.randn(size, device=DEVICE)
        assert torch.equal(compiled_dithered()(matrix, dtype), dithered(matrix, dtype))
