"""A run trains only a multimodal checkpoint's text model, and exports its towers too."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from finetune.artifacts.export.unloaded import unloaded_tensors
from finetune.models import multimodal
from finetune.training.inputs import load_inputs
from tests.models.checkpoints import MULTIMODAL, tiny_checkpoint
from tests.support import DEVICE, make_config, save_model, stock_loss

QUICK = ("model.name=base", "train.steps=1", "train.weight_decay=0.1", "parity.every=0")


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_non_text_weights_are_those_that_text_gives_no_gradient(kind):
    model, ids = tiny_checkpoint(kind), torch.tensor([[3, 4, 5]])
    model(input_ids=ids, use_cache=False).logits.sum().backward()
    unused = {weight for weight in model.parameters() if weight.grad is None}
    assert multimodal.non_text_weights(model) == unused != set()
    hidden = multimodal.text_backbone(model)(input_ids=ids, use_cache=False).last_hidden_state
    assert hidden.shape == (1, 3, 64)


def test_a_composite_config_whose_checkpoint_has_no_towers_loads_as_a_causal_lm():
    config = tiny_checkpoint("qwen3_5").config
    assert multimodal.auto_class(config) is AutoModelForMultimodalLM
    config.architectures = ["Qwen3_5ForCausalLM"]
    assert multimodal.auto_class(config) is AutoModelForCausalLM


@pytest.mark.parametrize(("kind", "rank"), [("qwen3_5", 0), ("mistral3", 2)])
def test_the_export_is_whole_and_its_towers_are_unchanged(
    cli, command, base, tokenizer, kind, rank
):
    save_model(tiny_checkpoint(kind), tokenizer, "base")
    Path("base/video_preprocessor_config.json").write_text("{}")
    before = {name: t.clone() for name, t in load_file("base/model.safetensors").items()}
    before |= {"mtp.fc.weight": torch.randn(4, 4)} if kind == "qwen3_5" else {}
    save_file(before, "base/model.safetensors", {"format": "pt"})
    status, out, err = cli("train", *QUICK, f"lora.rank={rank}", "--json")
    assert status == 0, err
    assert command("export", "run", "--merge", "--to", "whole")[0] == 0

    after = load_file("whole/model.safetensors")
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    moments = load_file("run/checkpoints/step-1/first-moments-0.safetensors")
    assert all("language_model" in name or "lm_head" in name for name in moments)
    assert Path("whole/video_preprocessor_config.json").exists()
    if rank:
        assert "Mistral3ForConditionalGeneration" in Path("run/model/README.md").read_text()
    model = AutoModelForMultimodalLM.from_pretrained("whole", attn_implementation="eager")
    rows = load_inputs(make_config(base | {"model.name": "base"})).corpus.eval
    with torch.no_grad():
        loss = stock_loss(model.to(DEVICE), rows).item()
    assert loss == pytest.approx(json.loads(out)["eval_loss"]["last"], abs=1e-5)


def test_skipped_tensors_are_found_although_a_tower_has_weights_of_their_name():
    changes = {"num_hidden_layers": 2, "num_kv_shared_layers": 1}
    model = tiny_checkpoint("gemma4", layer_types=["full_attention"] * 2, **changes)
    model.config.vision_config.num_hidden_layers = 2
    AutoModelForMultimodalLM.from_config(model.config).save_pretrained("base")
    saved = {name: t.clone() for name, t in load_file("base/model.safetensors").items()}
    assert any("vision_tower" in name and "layers.1.self_attn.k_proj" in name for name in saved)
    skipped = {"model.language_model.layers.1.self_attn.k_proj.weight": torch.ones(2, 2)}
    save_file(saved | skipped, "base/model.safetensors", {"format": "pt"})
    model = AutoModelForMultimodalLM.from_pretrained("base")
    torch.testing.assert_close(unloaded_tensors(model), skipped)
