"""The chunked KL divergence and its Triton kernel, against autograd on whole logits."""

import pytest
import torch
from torch.nn.functional import linear

from finetune.ops.kernels import divergence
from finetune.ops.kernels.cross_entropy import NO_TRANSFORM, LMHeadLoss, LogitTransform, TokenRows
from finetune.ops.kernels.divergence import LMHeadDivergence, TeacherLogits
from tests.support import DEVICE, relative_error

CAPPED, SCALED = LogitTransform(0.5, 3.0), LogitTransform(scale=0.25)
CASES = [
    (70, 70, (NO_TRANSFORM, NO_TRANSFORM), 1.0),
    (70, 30, (CAPPED, SCALED), 2.0),
    (70, 90, (SCALED, CAPPED), 0.5),
]
each_case = pytest.mark.parametrize(("size", "teacher_size", "transforms", "temperature"), CASES)


def random(*shape):
    return torch.randn(*shape, device=DEVICE)


def expected_losses(logits, targets, transforms, temperature):
    log_q = (transforms[0](logits.double()) / temperature).log_softmax(-1)
    p = (transforms[1](targets[:, : logits.shape[1]].double()) / temperature).softmax(-1)
    return temperature**2 * (p.xlogy(p) - p * log_q[:, : p.shape[1]]).sum(-1)


def assert_kernel_is_exact(size, teacher_size, transforms, temperature):
    kernel = pytest.importorskip("finetune.ops.kernels.divergence_triton")
    torch.manual_seed(0)
    logits = (3 * random(3, size + 2))[:, :size].requires_grad_()
    targets = (3 * random(3, teacher_size))[:, :size]
    expected = expected_losses(logits, targets, transforms, temperature)
    expected.sum().backward()
    buffer = torch.zeros(3, size + 5, device=DEVICE)
    for grad in (buffer[:, :size], None):
        losses = kernel.score_chunk(logits.detach(), targets, grad, transforms, temperature)
        assert relative_error(losses, expected) < 1e-5
    assert relative_error(buffer[:, :size], logits.grad) < 1e-5
    assert not buffer[:, size:].any()


@each_case
def test_the_kernel_is_exact_over_several_blocks(
    monkeypatch, size, teacher_size, transforms, temperature
):
    kernel = pytest.importorskip("finetune.ops.kernels.divergence_triton")
    monkeypatch.setattr(kernel, "MAX_BLOCK", 32)
    assert_kernel_is_exact(size, teacher_size, transforms, temperature)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(50304, 50277), (151936, 152064)])
def test_the_kernel_is_exact_on_real_vocabularies(sizes):
    assert_kernel_is_exact(*sizes, (NO_TRANSFORM, LogitTransform(softcap=30.0)), 2.0)


@each_case
@pytest.mark.parametrize("trains", ["head", "head in place", "rows"])
def test_the_loss_and_gradients_are_those_of_whole_logits(
    monkeypatch, size, teacher_size, transforms, temperature, trains
):
    monkeypatch.setattr(divergence, "chunk_tokens", lambda *_: 4)
    torch.manual_seed(0)
    hidden, weight, bias = random(12, 8), random(size, 8), random(size)
    rows = TokenRows(torch.tensor([3, size - 1], device=DEVICE), random(2, 8))
    rows = rows if trains == "rows" else None
    leaves = [hidden, rows.values] if rows else [hidden, weight, bias]
    for leaf in leaves:
        leaf.requires_grad_()
    counts = torch.tensor([1, 0, 3, 1, 0, 0, 2, 1, 1, 0, 1, 1], device=DEVICE)
    scored = torch.tensor([0, 2, 3, 6, 7, 8, 10, 11, 1], device=DEVICE)
    states, head = random(12, 16), (random(teacher_size, 16), random(teacher_size))

    logits = linear(hidden, weight.index_copy(0, *rows) if rows else weight, bias)
    losses = expected_losses(logits, linear(states, *head), transforms, temperature)
    expected = (losses * counts).sum()
    expected_grads = torch.autograd.grad(0.3 * expected, leaves)

    weight.grad = None if rows else torch.zeros_like(weight)
    settings = LMHeadLoss(torch.float32, trains == "head in place", transforms[0])
    teacher = TeacherLogits(states[scored], *head, transforms[1])
    operation = LMHeadDivergence(settings, teacher, temperature, scored, counts)
    (0.3 * (loss := operation(hidden, weight, bias, rows))).backward()
    assert relative_error(loss, expected) < 1e-5
    for leaf, grad in zip(leaves, expected_grads, strict=True):
        assert relative_error(leaf.grad, grad) < 1e-5
    with torch.no_grad():
        assert operation(hidden, weight, bias, rows) == loss
