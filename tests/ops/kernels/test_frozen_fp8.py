import pytest
import torch
from torch.nn.functional import linear, pad

from finetune.ops.kernels import frozen_fp8
from finetune.ops.kernels.frozen import Frozen, LoraArgs
from finetune.ops.kernels.quantization import decode, decode_rows, encode_fp8, quantize_rows
from tests.support import DEVICE, relative_error

# e4m3 has three mantissa bits, which makes the relative error of a rounded tensor about 2.7%.
ROUNDING = 0.03


def random(*shape, spread=0):
    """Rows whose sizes differ by up to 10**spread."""
    sizes = 10 ** (spread * torch.rand(*shape[:-1], 1, device=DEVICE) - spread / 2)
    return torch.randn(shape, device=DEVICE) * sizes


def test_each_row_keeps_its_own_precision_and_zeros_stay_zeros():
    torch.manual_seed(0)
    experts = random(5, 8, 256, spread=20)
    experts[2, 3] = 0
    stored = *encode_fp8(experts.mT.contiguous().mT, DEVICE), "fp8", list(experts.shape)
    decoded = decode(*stored, torch.float32)
    assert ((decoded - experts).norm(dim=-1) <= 1.2 * ROUNDING * experts.norm(dim=-1)).all()
    assert torch.equal(decode_rows(*stored, torch.float32, range(1, 4)), decoded[1:4])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("adapter", ["none", "stacked", "after dropout"])
def test_values_and_gradients_are_within_one_rounding_of_the_decoded_weights(adapter, compiled):
    torch.manual_seed(0)
    sizes = [272, 48]
    codes, scales = zip(*(encode_fp8(random(n, 400, spread=1), DEVICE) for n in sizes), strict=True)
    frozen = Frozen(list(codes), list(scales), sizes, "fp8,fp8")
    weight = decode(torch.cat(codes), torch.cat(scales), "fp8", [320, 400], torch.float64)
    inputs, grad = random(2, 100, 400, spread=4), random(2, 100, 320, spread=4)
    tensors = inputs, random(320), random(20, 400) / 8, random(320, 20)

    def ours(x, bias, A, B):
        x, A, B = x.bfloat16(), pad(A, (0, 0, 0, 44)).bfloat16(), pad(B, (0, 44)).bfloat16()
        lora = {
            "stacked": LoraArgs(linear(x.detach(), A), B, A.detach(), 20),
            "after dropout": LoraArgs(linear(x, A), B, None, 20),
        }
        assert frozen_fp8.runs_in_fp8(frozen, x)
        return frozen_fp8.frozen_fp8_linear(x, frozen, bias, lora.get(adapter))

    def reference(x, bias, A, B):
        return linear(x, weight, bias) + (adapter != "none") * linear(linear(x, A), B)

    def results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
        outputs = function(*leaves)
        wanted = leaves[: 2 if adapter == "none" else 4]
        return outputs, *torch.autograd.grad(outputs, wanted, grad.to(outputs.dtype))

    actual = results(torch.compile(ours, fullgraph=True) if compiled else ours, torch.float32)
    errors = list(map(relative_error, actual, results(reference, torch.float64)))
    assert all(0.01 < error < ROUNDING for error in errors[:2]), errors
    assert all(error < torch.finfo(torch.bfloat16).eps for error in errors[2:]), errors


@pytest.mark.gpu
@pytest.mark.parametrize("hopper_tiles", [True, False])
@pytest.mark.parametrize(("rank", "plain"), [(0, True), (64, False), (192, True)])
def test_the_triton_matmul_matches_the_pytorch_one(monkeypatch, rank, plain, hopper_tiles):
    from finetune.ops.kernels import frozen_fp8_triton

    if not hopper_tiles:
        monkeypatch.setattr(frozen_fp8_triton, "is_hopper", lambda _: False)
    torch.manual_seed(0)
    left, (right, scales) = quantize_rows(random(2500, 528)), quantize_rows(random(2064, 528))
    low_rank = [random(rows, rank).bfloat16() for rows in (2500, 2064)] if rank else []
    extras = (None, low_rank, None) if plain else (scales * 64, low_rank, random(2064))
    actual = torch.zeros(2500, 2096, device=DEVICE, dtype=torch.bfloat16)
    expected = torch.zeros_like(actual, dtype=torch.float32)
    frozen_fp8_triton.scaled_matmul(actual[:, 16:-16], *left, right, *extras)
    frozen_fp8.scaled_matmul(expected[:, 16:-16], *left, right, *extras)
    assert relative_error(actual, expected) < torch.finfo(torch.bfloat16).eps / 2
