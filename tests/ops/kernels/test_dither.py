import pytest
import torch

from finetune.ops.kernels.dither import compiled_dithered, dithered
from tests.support import DEVICE

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def published(dtype):
    torch.manual_seed(0)
    return (0.2 * torch.randn(384, 520, device=DEVICE)).to(dtype).float()


@HALVES
def test_a_value_on_the_grid_stays_and_any_other_goes_to_a_neighbour(dtype):
    start = published(dtype)
    assert torch.equal(dithered(start, dtype).float(), start)
    moved = torch.randn_like(start)
    step = torch.finfo(dtype).eps * moved.abs().clamp(min=torch.finfo(dtype).tiny)
    assert ((dithered(moved, dtype) - moved).abs() <= step).all()


@HALVES
def test_an_update_far_under_a_step_counts_in_full(dtype):
    start = published(dtype)
    update = start.abs() * torch.finfo(dtype).eps / 50 * torch.randn_like(start).sign()
    assert (start + update).to(dtype).float().equal(start)
    seen = dithered(start + update, dtype) - start
    assert ((seen * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.gpu
@HALVES
def test_the_compiled_kernel_rounds_alike(dtype):
    for size in ((384, 520), (64, 64), (8192, 2048)):
        matrix = torch.randn(size, device=DEVICE)
        assert torch.equal(compiled_dithered()(matrix, dtype), dithered(matrix, dtype))
