import logging
from dataclasses import replace

import pytest
import torch

from finetune.ops.linear_attention import pytorch, select
from finetune.ops.linear_attention.select import KERNELS, DeltaRuleSpec, check_kernel, select_kernel
from tests.support import DEVICE

SPEC = DeltaRuleSpec(2, 300, 2, 4, 16, 8, torch.bfloat16, DEVICE)


def leaky(q, k, v, g, beta):
    return pytorch.delta_rule(q, k, v, g.clamp(min=-1), beta)


def wrong_backward(q, k, v, g, beta):
    return pytorch.delta_rule(q, k, v, g, 2 * beta - beta.detach())


def refusing(*_):
    raise RuntimeError("not with this Triton\nand a long trace")


def test_the_chunked_rule_matches_the_recurrence_in_fp32():
    assert check_kernel("PyTorch", replace(SPEC, dtype=torch.float32)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_matches_the_recurrence_on_qwens_heads(name):
    assert check_kernel(name, DeltaRuleSpec(2, 500, 16, 32, 128, 128, SPEC.dtype, DEVICE)) is None


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (leaky, "wrong output"),
        (wrong_backward, "wrong beta gradient"),
        (refusing, "RuntimeError: not with this Triton"),
    ],
)
def test_a_faulty_kernel_is_passed_over_with_the_reason(kernel, reason, monkeypatch, caplog):
    monkeypatch.setattr(select, "KERNELS", {"fla": kernel, "PyTorch": pytorch.delta_rule})
    monkeypatch.setattr(select, "has_triton", lambda _: True)
    monkeypatch.setattr(select, "find_spec", lambda _: True)
    with caplog.at_level(logging.INFO, "finetune"):
        assert select_kernel(SPEC) == "PyTorch"
    assert reason in caplog.text


def test_a_missing_library_is_named_with_its_fix(monkeypatch):
    monkeypatch.setattr(select, "has_triton", lambda _: True)
    monkeypatch.setattr(select, "find_spec", lambda _: None)
    assert "pip install fla-core" in check_kernel("fla", SPEC)
