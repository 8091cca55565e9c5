"""The chunked loss where tokens count differently: in a shared prefix, or in a preference loss."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from finetune.ops.kernels.cross_entropy import LMHeadLoss, LogitTransform, TokenRows
from tests.support import DEVICE, relative_error

TOKENS, HIDDEN_SIZE, VOCAB_SIZE = 300, 32, 192
HEADS = ["frozen", "trained", "in place", "biased and capped", "some rows"]
DTYPES = [
    (torch.float32, 1e-5),
    (torch.bfloat16, 2**-7),
    pytest.param(torch.float16, 2**-9, marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("by_token", [False, True], ids=["counts", "token losses"])
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("head", HEADS)
def test_weighted_tokens_have_the_gradient_of_whole_logits(head, dtype, tolerance, by_token):
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, HIDDEN_SIZE, device=DEVICE, requires_grad=True)
    weight = torch.randn(VOCAB_SIZE, HIDDEN_SIZE, device=DEVICE) / 8
    weight.requires_grad_(head not in ("frozen", "some rows"))
    bias, rows, transform, merged = None, None, LogitTransform(), weight
    if head == "biased and capped":
        bias = torch.randn(VOCAB_SIZE, device=DEVICE).bfloat16().float().requires_grad_()
        transform = LogitTransform(softcap=5.0)
    if head == "some rows":
        rows = TokenRows(torch.tensor([3, 7], device=DEVICE), weight[:2].clone().requires_grad_())
        merged = weight.index_copy(0, *rows)
    targets = torch.randint(8, (TOKENS,), device=DEVICE)
    targets[::3] = -100
    scored = (targets != -100).argsort(descending=True, stable=True)[:256]
    # fp16 could hold no hidden state that is multiplied by these.
    counts = torch.randint(1, 100_000, (TOKENS,), device=DEVICE)
    weights = counts * torch.randn(TOKENS, device=DEVICE) if by_token else counts
    leaves = [x for x in (hidden, weight, bias, rows and rows.values) if x is not None]
    leaves = [x for x in leaves if x.requires_grad]
    logits = transform(hidden @ merged.T + (0 if bias is None else bias))
    losses = cross_entropy(logits, targets, reduction="none")
    expected = torch.autograd.grad(0.3 * (losses * weights).sum(), leaves)

    loss = LMHeadLoss(dtype, head == "in place", transform)
    operands = hidden, weight, bias, targets, scored, rows
    weight.grad = torch.zeros_like(weight) if head == "in place" else None
    if by_token:
        ours = loss.token_losses(*operands)
        assert relative_error(ours, losses) < tolerance
        with torch.no_grad():
            assert loss.token_losses(*operands).equal(ours)
        total = (ours * weights).sum()
    else:
        total = loss(*operands, counts).loss
        with torch.no_grad():
            evaluated = loss(*operands, counts)
        for value in (total, evaluated.loss):
            assert relative_error(value, (losses * counts).sum()) < tolerance
        if dtype == torch.float32:
            assert evaluated.correct == ((logits.argmax(-1) == targets) * counts).sum()
    (0.3 * total).backward()
    assert max(map(relative_error, (leaf.grad for leaf in leaves), expected)) < tolerance
