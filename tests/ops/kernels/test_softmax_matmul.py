import pytest
import torch
from torch.nn.functional import cross_entropy as reference_loss

from finetune.ops.kernels import cross_entropy
from finetune.ops.kernels.cross_entropy import LMHeadLoss, TokenRows
from finetune.utils.device import is_hopper
from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels.softmax_matmul_triton import unnormalized_gradient

if DEVICE.type == "cuda" and not is_hopper(DEVICE):
    pytest.skip("the kernel runs on Hopper", allow_module_level=True)
# Triton's interpreter has no bf16, and fp32 has the same range.
DTYPE, TOLERANCE = (torch.bfloat16, 2**-8) if DEVICE.type == "cuda" else (torch.float32, 1e-4)
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
SIZES = [(130, 320), pytest.param(2500, 50368, marks=pytest.mark.gpu)]


@pytest.fixture(params=["Triton", pytest.param("quack", marks=pytest.mark.gpu)])
def library(request):
    pytest.importorskip(request.param.lower())
    return request.param


def inputs(tokens, vocab_size, spread):
    """A third of the tokens are untrained, and a third have the likeliest token as target."""
    torch.manual_seed(0)
    states = (torch.randn(tokens, 72, device=DEVICE) * spread / 72**0.5).to(DTYPE)
    lm_head = torch.randn(vocab_size, 72, device=DEVICE).to(DTYPE)
    targets = torch.randint(vocab_size, (tokens,), device=DEVICE)
    targets[1::3] = (states.float() @ lm_head.float().T).argmax(-1)[1::3]
    targets[::3], targets[2], targets[5] = -100, 0, vocab_size - 1
    return states, lm_head, targets


@pytest.mark.parametrize("spread", [1, 8, 40], ids=["flat", "sharp", "overflowing"])
@pytest.mark.parametrize(("tokens", "vocab_size"), SIZES)
def test_every_tokens_gradient_is_within_one_rounding(tokens, vocab_size, spread, library):
    states, lm_head, targets = inputs(tokens, vocab_size, spread)
    logits = (states.double() @ lm_head.double().T).requires_grad_()
    losses = reference_loss(logits, targets, reduction="none")
    [expected] = torch.autograd.grad(losses.sum(), logits)
    assert (losses.max() > 100) == (spread == 40)

    out = torch.full_like(logits.detach(), torch.nan, dtype=DTYPE)
    ours, factors = unnormalized_gradient(states, lm_head, targets, out, library)
    assert relative_error(ours, losses) < 1e-5
    errors = (out.double() * factors[:, None] - expected).norm(dim=1)
    assert (errors <= TOLERANCE * expected.norm(dim=1) + 1e-14).all()
    assert not out[::3].any()


def test_a_logit_that_is_not_finite_shows_in_the_loss(library):
    states, lm_head, targets = inputs(6, 16, 1)
    lm_head[7] = torch.nan
    losses, _ = unnormalized_gradient(states, lm_head, targets, states.new_empty(6, 16), library)
    assert losses.sum().isnan()


@pytest.mark.parametrize("trains_rows", [False, True], ids=["whole head", "some rows"])
@pytest.mark.parametrize(("tokens", "vocab_size"), SIZES)
def test_the_chunked_loss_applies_the_factors(tokens, vocab_size, trains_rows, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(cross_entropy, "_has_softmax_matmul", lambda *_: True)
    monkeypatch.delattr(cross_entropy, "_project")
    states, lm_head, targets = inputs(tokens, vocab_size, 1)
    hidden, weight, rows = states.float().requires_grad_(), lm_head.float(), None
    trained = merged = weight.requires_grad_(not trains_rows)
    if trains_rows:
        rows = TokenRows(targets[[2, 5]], trained := weight[:2].clone().requires_grad_())
        merged = weight.index_copy(0, *rows)
    scored = torch.arange(tokens, device=DEVICE).flip(0)
    actual, expected = (
        (value, *torch.autograd.grad(value * 0.3, (hidden, trained)))
        for value in (
            LMHeadLoss(DTYPE)(hidden, weight, None, targets, scored, rows).loss,
            reference_loss(hidden @ merged.T, targets, reduction="sum"),
        )
    )
    assert max(map(relative_error, actual, expected)) < TOLERANCE
