import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.schema import ParityLimits
from finetune.distributed import Group, ParallelStrategy
from finetune.parity.metrics import ParityResult, compare_gradients

SINGLE = ParallelStrategy(Group(torch.device("cpu")))

NAMES = ("embed.weight", "layers.0.a.weight", "layers.0.b.bias", "layers.10.a.weight")


def gradients(seed):
    random = torch.Generator().manual_seed(seed)
    return {name: torch.randn(7, 5, generator=random) for name in NAMES}


def compare(ours, theirs):
    return compare_gradients((1.0, ours), (1.0, theirs), 1, SINGLE)


@given(st.integers(1, 1000), st.floats(-3, 3), st.floats(0.001, 10))
def test_three_norms_give_the_cosine(seed, scale, noise):
    theirs, other = gradients(0), gradients(seed)
    ours = {name: scale * theirs[name] + noise * other[name] for name in NAMES}
    a, b = (torch.cat(list(side.values())).flatten().double() for side in (ours, theirs))
    parity = compare(ours, theirs)
    assert parity.grad_cosine == pytest.approx(torch.cosine_similarity(a, b, 0).item(), abs=1e-4)
    assert parity.grad_norm_ratio == pytest.approx((a.norm() / b.norm()).item(), rel=1e-5)


def test_a_dead_layer_fails_although_the_cosine_hides_it():
    theirs = gradients(0)
    theirs["layers.10.a.weight"] *= 0.01
    parity = compare({name: theirs[name] for name in NAMES[:-1]}, theirs)
    assert parity.grad_cosine > 0.9999
    assert parity.faults(ParityLimits()) == ["the gradient of layers.10 is off by 100%"]


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0])
def test_a_gradient_without_a_direction_fails(value):
    ours = {name: torch.full((7, 5), value) for name in NAMES}
    assert len(compare(ours, gradients(0)).faults(ParityLimits())) == 3


def test_a_loss_that_is_not_a_number_fails():
    assert compare_gradients((math.nan, gradients(0)), (1.0, gradients(0)), 1, SINGLE).faults(
        ParityLimits()
    )


def test_nan_fails_every_limit():
    assert len(ParityResult(*[math.nan] * 6, "layers.0", 1).faults(ParityLimits())) == 4
