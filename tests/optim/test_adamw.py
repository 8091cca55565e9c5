import copy

import pytest
import torch

from finetune.config import apply_overrides
from finetune.optim import adamw
from tests.support import DEVICE, read_metrics, relative_error, series

pytest.importorskip("triton")


@pytest.mark.parametrize("size", [40, pytest.param(3001, marks=pytest.mark.gpu)])
def test_our_kernel_follows_pytorchs_adamw_through_skipped_steps(size, monkeypatch):
    monkeypatch.setattr(adamw, "has_triton", lambda _: True)
    monkeypatch.setattr(adamw, "LARGE_WEIGHT", 1000)
    torch.manual_seed(0)
    ours = torch.nn.Sequential(*(torch.nn.Linear(size, n) for n in (size, 3, size))).to(DEVICE)
    stock, start = copy.deepcopy(ours), [weight.detach().clone() for weight in ours.parameters()]
    # PyTorch's GPU kernel rounds the betas to fp32, which moves 1 - 0.999 by 1e-5.
    keys = {"train.weight_decay": 0.1, "train.betas": [1 - 2**-3, 1 - 2**-10]}
    config = apply_overrides({"model.name": "m", "data.train": "d"} | keys)
    optimizer, reference = (adamw.make_adamw(model, config) for model in (ours, stock))
    adamw.allocate_state(optimizer)
    assert adamw._has_own_kernel(ours[0].weight, optimizer)
    assert not adamw._has_own_kernel(ours[0].bias[:3], optimizer)

    pairs = list(zip(ours.parameters(), stock.parameters(), strict=True))
    for lr, scale, skip in [(1, 1, True), (0.1, 8, False), (1, 1, True), (0.2, 3, False)] * 2:
        for weight, other in pairs:
            other.grad = torch.randn_like(weight) * 10 ** (-9 * torch.rand_like(weight))
            weight.grad += other.grad * (torch.nan if skip else scale)
        for each in (optimizer, reference):
            adamw.set_learning_rate(each, lr)
        scalars = torch.tensor([skip, scale], dtype=torch.float32, device=DEVICE)
        adamw.step_unless(scalars[0].bool(), optimizer, scalars[1].clone())
        if not skip:
            reference.step()
        assert not any(weight.grad.any() for weight, _ in pairs)
    for (weight, other), first in zip(pairs, start, strict=True):
        assert relative_error(weight - first, other - first) < 1e-5
        for key, value in reference.state[other].items():
            assert relative_error(optimizer.state[weight][key], value) < 1e-5


def test_a_warmup_ratio_follows_the_length_of_an_extended_run(cli):
    keys = "train.warmup_ratio=0.6", "train.lr=1e-3", "train.schedule=constant", "parity.every=0"
    assert cli("train", *keys, "train.steps=2")[0] == 0  # 1.2 steps are rounded up to 2.
    assert cli("train", *keys, "train.steps=6")[0] == 0  # 3.6 steps are rounded up to 4.
    expected = [0.5e-3, 1e-3, 0.75e-3, 1e-3, 1e-3, 1e-3]
    assert series(read_metrics(), "train/lr") == pytest.approx(expected)
    status, _, err = cli("train", *keys, "train.steps=7", "train.warmup_ratio=0.1")
    assert status == 2
    assert "train.warmup_ratio was 0.6 and is now 0.1" in err
