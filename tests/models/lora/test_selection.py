"""What the names in `lora.targets` mean on MoE and multimodal models."""

from functools import cache

import pytest

from finetune.config.schema import LoraConfig
from finetune.models.lora.selection import expert_targets, log_passed_over, targets
from finetune.utils.errors import InputError
from tests.models.checkpoints import tiny_checkpoint

BOTH = {"gate_up_proj", "down_proj"}
model_of = cache(tiny_checkpoint)


@pytest.mark.parametrize(
    ("kind", "names", "linears", "matrices"),
    [
        ("qwen3_moe", None, 8, set()),
        ("qwen3_moe", ["experts"], 0, BOTH),
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"], 2, BOTH),
        ("qwen3_moe", ["mlp.experts.gate_up_proj"], 0, {"gate_up_proj"}),
        ("mixtral", ["w2"], 0, {"down_proj"}),
        ("qwen2_moe", ["gate_proj", "up_proj", "down_proj"], 6, set()),  # the shared expert's
        ("qwen2_moe", ["experts.down_proj"], 0, {"down_proj"}),
        ("qwen2_moe", ["gate_up_proj", "down_proj"], 2, BOTH),
        ("gemma3", ["q_proj"], 2, set()),  # The tower has one too.
    ],
)
def test_names_select_linear_layers_and_experts(kind, names, linears, matrices):
    model, config = model_of(kind), LoraConfig(rank=2, targets=names)
    assert len(targets(model, config)) == linears
    assert sorted(name for _, name in expert_targets(model, config)) == sorted([*matrices] * 2)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mixtral", {"targets": ["w1", "w2"]}, "w1 is half of .* Name gate_up_proj"),
        ("mixtral", {"targets": ["experts.0.w2"]}, "q_proj, .* from experts.gate_up_proj"),
        ("mixtral", {"targets": ["experts"], "dropout": 0.1}, "Set lora.dropout=0"),
        ("mixtral", {"targets": ["w2"], "also_train": ["experts"]}, "trains w2 in full"),
        ("gemma3", {"targets": ["q_proj", "fc1"]}, "no linear layer named fc1"),
        ("gemma3", {"also_train": ["vision_tower"]}, "the text model has no layer"),
    ],
)
def test_a_name_that_cannot_be_honoured_is_refused(kind, settings, message):
    with pytest.raises(InputError, match=message):
        targets(model_of(kind), LoraConfig(rank=2, **settings))


def test_a_name_that_passes_over_the_experts_is_warned_of(monkeypatch):
    warnings = []
    monkeypatch.setattr("finetune.models.lora.selection.log.warning", lambda *a: warnings.append(a))
    for names in (["down_proj", "q_proj"], ["down_proj", "experts"], ["q_proj"]):
        log_passed_over(model_of("qwen2_moe"), LoraConfig(rank=2, targets=names))
    assert [name for _, name in warnings] == ["down_proj"]
