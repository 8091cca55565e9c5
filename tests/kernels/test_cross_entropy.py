import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from finetune.kernels import cross_entropy
from finetune.kernels.cross_entropy import HeadLoss, logits_loss
from tests.support import DEVICE, relative_error

TOKENS, WIDTH, VOCABULARY = 1001, 16, 304


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    for name in ("CPU_CHUNK", "GPU_CHUNK"):
        monkeypatch.setattr(cross_entropy, name, 4 * VOCABULARY)


def inputs():
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, WIDTH, device=DEVICE, requires_grad=True)
    weight = (torch.randn(VOCABULARY, WIDTH, device=DEVICE) / 4).requires_grad_()
    targets = torch.randint(VOCABULARY, (TOKENS,), device=DEVICE)
    targets[::5] = (hidden @ weight.T).argmax(-1)[::5]
    targets[::3] = -100
    return hidden, weight, targets


def plain(hidden, weight, targets):
    return torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")


def from_logits(hidden, weight, targets):
    return logits_loss(hidden @ weight.T, targets)


@pytest.mark.parametrize(
    ("loss", "tolerance"),
    [
        (HeadLoss(torch.float32, False), 1e-5),
        (from_logits, 1e-5),
        # One rounding's worth. Summing the chunks' gradients in bf16 would give several.
        (HeadLoss(torch.bfloat16, False), 2**-8),
    ],
)
def test_loss_and_gradients_are_those_of_whole_logits(loss, tolerance):
    hidden, weight, targets = inputs()
    actual, expected = (
        (value, *torch.autograd.grad(value * 0.3, (hidden, weight)))
        for value in (loss(hidden, weight, targets).loss, plain(hidden, weight, targets))
    )
    assert max(map(relative_error, actual, expected)) < tolerance


@pytest.mark.parametrize("loss", [HeadLoss(torch.float32, False), from_logits])
def test_scoring_counts_the_right_guesses(loss):
    hidden, weight, targets = inputs()
    with torch.no_grad():
        scores = loss(hidden, weight, targets)
    assert scores.loss.item() == pytest.approx(plain(hidden, weight, targets).item(), rel=1e-5)
    assert scores.correct == ((hidden @ weight.T).argmax(-1) == targets).sum() > 100


def test_no_tensor_comes_near_the_size_of_the_whole_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    arguments = inputs()
    with Sizes():
        HeadLoss(torch.bfloat16, False)(*arguments).loss.backward()
    assert max(sizes) <= TOKENS * WIDTH
