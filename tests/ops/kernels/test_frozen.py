import pytest
import torch
from torch.nn.functional import linear

from finetune.ops.kernels import frozen
from finetune.ops.kernels.quantization import decode, encode_nf4
from tests.support import DEVICE, relative_error


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_joining_and_accumulating_both_match_the_formula(monkeypatch, accumulates, dtype):
    """One layer is in 4 bits, and the other is stored in another dtype than it runs in."""
    monkeypatch.setattr(frozen, "accumulates", lambda *_: accumulates)
    torch.manual_seed(0)
    shapes = (24, 64), (40, 64), (2, 9, 64), (2, 9, 64), (8, 64), (64, 8)
    first, second, grad, *tensors = (torch.randn(s, device=DEVICE).to(dtype) for s in shapes)
    codes, scales = encode_nf4(first)
    layers = frozen.Frozen([codes, second.half()], [scales], [24, 40], "nf4,")
    weight = torch.cat([decode(codes, scales, "nf4", [24, 64], dtype), second.half()]).double()

    def ours(x, A, B):
        adapter = frozen.LoraArgs(linear(x.detach(), A), B, A.detach(), 8)
        return frozen.frozen_linear(x, layers, None, adapter)

    def results(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
        outputs = function(*leaves)
        return outputs, *torch.autograd.grad(outputs, leaves, grad.to(dtype))

    expected = results(lambda x, A, B: linear(x, weight + B @ A), torch.float64)
    errors = map(relative_error, results(ours, dtype), expected)
    assert all(error < max(torch.finfo(dtype).eps, 1e-6) for error in errors)


@pytest.mark.parametrize(("in_size", "rank", "offset"), [(64, 64, 0), (62, 64, 0), (64, 8, 1)])
def test_joining_copies_every_bit_whatever_the_alignment(in_size, rank, offset):
    pool = torch.randn(offset + 12 * in_size, device=DEVICE).bfloat16()
    weights = list(pool[offset:].view(12, in_size).split([5, 7]))
    extra = torch.randn(12, rank, device=DEVICE).bfloat16()
    joined = frozen._joined(frozen.Frozen(weights, [], [5, 7], ","), in_size, pool.dtype, extra)
    assert torch.equal(joined, torch.cat([torch.cat(weights), extra], 1))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["", "nf4"])
def test_merging_the_adapter_leaves_the_stored_weight_alone(format):
    torch.manual_seed(0)
    grad, weight, B, A = torch.randn(4, 64, 64, device=DEVICE).bfloat16()
    stored, *scales = encode_nf4(weight) if format else [weight]
    weight = decode(stored, *scales, format, [64, 64], grad.dtype) if format else weight.clone()
    before = stored.clone()
    result = frozen._backward(grad, [stored], scales, [64], format, 64, [B, A], None)
    expected = grad.double() @ (weight.double() + B.double() @ A.double())
    assert relative_error(result, expected) < torch.finfo(grad.dtype).eps
    assert torch.equal(stored, before)
