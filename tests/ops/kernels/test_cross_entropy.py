import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from finetune.ops.kernels import cross_entropy
from finetune.ops.kernels.cross_entropy import (
    LMHeadLoss,
    LogitTransform,
    TokenRows,
    copies_head,
)
from finetune.ops.kernels.full_logits import logits_loss
from tests.support import DEVICE, relative_error

TOKENS, HIDDEN_SIZE, VOCAB_SIZE = 1001, 16, 304


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    for name in ("CPU_CHUNK", "GPU_CHUNK", "KERNEL_CHUNK", "TRAINED_HEAD_CHUNK"):
        monkeypatch.setattr(cross_entropy, name, 4 * VOCAB_SIZE)


def inputs():
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, HIDDEN_SIZE, device=DEVICE, requires_grad=True)
    weight = (torch.randn(VOCAB_SIZE, HIDDEN_SIZE, device=DEVICE) / 4).requires_grad_()
    bias = torch.randn(VOCAB_SIZE, device=DEVICE).bfloat16().float().requires_grad_()
    targets = torch.randint(VOCAB_SIZE, (TOKENS,), device=DEVICE)
    targets[::5] = (hidden @ weight.T + bias).argmax(-1)[::5]
    targets[::3] = -100
    return hidden, weight, bias, targets


def reference(hidden, weight, bias, targets):
    return torch.nn.functional.cross_entropy(hidden @ weight.T + bias, targets, reduction="sum")


def chunked(dtype, in_place=False):
    def loss(hidden, weight, bias, targets):
        scored = (targets != -100).argsort(descending=True, stable=True)[:700]  # 667 are trained
        return LMHeadLoss(dtype, in_place)(hidden, weight, bias, targets, scored)

    return loss


def from_logits(hidden, weight, bias, targets):
    return logits_loss(hidden @ weight.T + bias, targets)


@pytest.mark.parametrize(
    ("loss", "tolerance"),
    [
        (chunked(torch.float32), 1e-5),
        (from_logits, 1e-5),
        # This allows one rounding. Summing the chunks' gradients in bf16 would give several.
        (chunked(torch.bfloat16), 2**-8),
    ],
)
def test_loss_and_gradients_match_unchunked_cross_entropy(loss, tolerance):
    hidden, weight, bias, targets = inputs()
    actual, expected = (
        (value, *torch.autograd.grad(value * 0.3, (hidden, weight, bias)))
        for value in (
            loss(hidden, weight, bias, targets).loss,
            reference(hidden, weight, bias, targets),
        )
    )
    assert max(map(relative_error, actual, expected)) < tolerance


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_trained_rows_take_the_place_of_the_frozen_ones(dtype, tolerance, has_bias):
    hidden, weight, bias, targets = inputs()
    weight, bias = weight.detach() + 3, bias.detach() * has_bias  # all rows share an offset
    ids, frozen = torch.tensor([2, 7, VOCAB_SIZE - 1], device=DEVICE), weight.clone()
    rows = TokenRows(ids, weight[:3].clone().requires_grad_())
    scored = torch.arange(TOKENS, device=DEVICE)
    arguments = hidden, weight, bias if has_bias else None, targets, scored, rows
    merged = weight.index_copy(0, *rows)
    actual, expected = (
        (value, *torch.autograd.grad(value * 0.3, (hidden, rows.values)))
        for value in (LMHeadLoss(dtype)(*arguments).loss, reference(hidden, merged, bias, targets))
    )
    assert max(map(relative_error, actual, expected)) < tolerance
    with torch.no_grad():
        assert relative_error(LMHeadLoss(dtype)(*arguments).loss, expected[0]) < tolerance
    assert torch.equal(weight, frozen)


@pytest.mark.parametrize("loss", [chunked(torch.float32), from_logits])
def test_evaluation_counts_correct_top_1_predictions(loss):
    hidden, weight, bias, targets = inputs()
    with torch.no_grad():
        scores = loss(hidden, weight, bias, targets)
    assert scores.loss.item() == pytest.approx(
        reference(hidden, weight, bias, targets).item(), rel=1e-5
    )
    assert scores.correct == ((hidden @ weight.T + bias).argmax(-1) == targets).sum() > 100


def test_in_place_accumulates_into_the_lm_head_gradient():
    hidden, weight, *rest = inputs()
    [expected] = torch.autograd.grad(reference(hidden, weight, *rest) * 0.3, weight)
    weight.grad = torch.ones_like(weight)
    (chunked(torch.float32, in_place=True)(hidden, weight, *rest).loss * 0.3).backward()
    assert relative_error(weight.grad - 1, expected) < 1e-5


def test_tokens_that_are_not_scored_cost_no_matmul():
    arguments = inputs()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        chunked(torch.float32)(*arguments)
    assert counter.get_total_flops() == 2 * 700 * HIDDEN_SIZE * VOCAB_SIZE


@pytest.mark.parametrize("vocab_size", [5, 304, 40001])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_the_triton_kernel_matches_the_pytorch_reference(vocab_size, dtype):
    pytest.importorskip("triton")
    from finetune.ops.kernels import cross_entropy_triton as kernel

    torch.manual_seed(0)
    logits = (3 * torch.randn(4, vocab_size, device=DEVICE) + 200).to(dtype)
    targets = torch.tensor([0, -100, vocab_size - 1, 3], device=DEVICE)
    actual, expected = logits.clone(), logits.float().clone()
    loss = cross_entropy.score_chunk(expected, targets, True).sum().item()
    assert kernel.score_chunk(actual, targets, False).sum().item() == pytest.approx(loss, rel=1e-5)
    assert actual.equal(logits)
    assert kernel.score_chunk(actual, targets, True).sum().item() == pytest.approx(loss, rel=1e-5)
    assert relative_error(actual, expected) < max(torch.finfo(dtype).eps / 2, 1e-5)


def test_no_tensor_comes_near_the_size_of_the_full_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    arguments = inputs()
    with Sizes():
        chunked(torch.bfloat16)(*arguments).loss.backward()
    assert max(sizes) <= TOKENS * HIDDEN_SIZE


TRANSFORMS = [LogitTransform(0.25), LogitTransform(softcap=2.0), LogitTransform(3.0, 5.0)]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("trains_rows", [False, True], ids=["whole head", "padded head"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_a_scale_and_a_soft_cap_apply_after_the_bias(dtype, tolerance, trains_rows, transform):
    hidden, weight, bias, targets = inputs()
    hidden, targets = hidden[:200], targets[:200]
    weight = weight + 0.25  # centring would remove this, which a soft cap does not ignore
    leaves, rows, merged = (hidden, weight, bias), None, weight
    if trains_rows:
        weight, bias = weight.detach(), bias.detach()
        rows = TokenRows(torch.tensor([2, 7], device=DEVICE), weight[:2].clone().requires_grad_())
        leaves, merged = (hidden, rows.values), weight.index_copy(0, *rows)
    logits = (hidden @ merged.T + bias) * transform.scale
    if transform.softcap:
        logits = (logits / transform.softcap).tanh() * transform.softcap
    loss = LMHeadLoss(dtype, transform=transform)
    arguments = hidden, weight, bias, targets, torch.arange(200, device=DEVICE), rows
    actual, expected = (
        (value, *torch.autograd.grad(value, leaves))
        for value in (
            loss(*arguments).loss,
            torch.nn.functional.cross_entropy(logits, targets, reduction="sum"),
        )
    )
    assert max(map(relative_error, actual, expected)) < tolerance
    with torch.no_grad():
        assert relative_error(loss(*arguments).loss, expected[0]) < tolerance


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("vocab_size", [304, pytest.param(262144, marks=pytest.mark.gpu)])
def test_the_triton_kernel_transforms_the_logits_and_skips_padding(vocab_size, transform):
    pytest.importorskip("triton")
    from finetune.ops.kernels import cross_entropy_triton as kernel

    torch.manual_seed(0)
    actual = 3 * torch.randn(4, vocab_size, device=DEVICE)
    actual[0, 1:3], actual[:, -50:] = torch.tensor([-500.0, 500.0]), -torch.inf
    targets = torch.tensor([0, -100, 200, 3], device=DEVICE)
    expected = actual.clone()
    loss = cross_entropy.score_chunk(expected, targets, True, transform).sum().item()
    assert kernel.score_chunk(actual, targets, True, transform).sum().item() == pytest.approx(
        loss, 1e-5
    )
    assert relative_error(actual, expected) < 1e-5
    assert not actual[:, -50:].any()


@pytest.mark.parametrize(
    ("large", "weight_dtype", "trained", "softcap", "copies"),
    [
        (True, torch.bfloat16, False, None, False),
        (False, torch.bfloat16, False, None, True),
        (True, torch.bfloat16, True, None, True),
        (True, torch.float32, False, None, True),
        (False, torch.bfloat16, True, 30.0, False),
        (False, torch.float32, True, 30.0, True),
    ],
)
def test_copies_head_says_when_the_lm_head_is_copied(
    large, weight_dtype, trained, softcap, copies, monkeypatch
):
    weight = torch.ones(8, 4, dtype=weight_dtype, requires_grad=trained)
    monkeypatch.setattr(cross_entropy, "LARGE_HEAD", 32 if large else 33)
    loss = LMHeadLoss(torch.bfloat16, transform=LogitTransform(softcap=softcap))
    assert copies_head(32, weight_dtype, trained, loss.dtype, loss.transform) == copies
    with torch.no_grad():
        assert (cross_entropy.prepare_lm_head(weight, None, None, loss)[0] is not weight) == copies
