"""Adapters of MoE and multimodal models load in stock PEFT, on every class that fits them."""

import copy
import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from finetune.config.schema import LoraConfig
from finetune.models import lora
from finetune.models.multimodal import text_only
from tests.models.checkpoints import tiny_checkpoint

IDS = torch.tensor([[5, 9, 300, 7, 11, 2, 9, 40]])
ROWS = [{"id": 9, "token": "a", "reason": "untrained"}]
TIED = {"tie_word_embeddings": True}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits


def save_adapter(kind, changes=None, rows=ROWS, **settings):
    """Save ./base and a random ./adapter. Return the logits, and an unchanged base."""
    model = tiny_checkpoint(kind, **changes or {})
    model.save_pretrained("base")
    base = copy.deepcopy(model)
    lora.set_trained_tokens(model, rows)
    lora.add_adapters(model, LoraConfig(rank=2, alpha=3, **settings), seed=0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    Path("adapter").mkdir()
    state = {name: weight.detach() for name, weight in lora.saved_weights(model).items()}
    lora.save_adapter(model, state, "base", Path("adapter"))
    assert (logits(model) - logits(base)).abs().max() > 0.1
    return logits(model), base


def assert_loads(expected, base, check="error"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Found missing adapter keys")
        model = peft.PeftModel.from_pretrained(base, "adapter", strict_adapter_check=check)
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def assert_loads_here_and_merges(expected, base):
    stock = set(base.state_dict())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found .* adapter keys")
        lora.load_adapter(base, Path("adapter"))
    torch.testing.assert_close(logits(base), expected, atol=1e-5, rtol=0)
    lora.merge_adapters(base)
    assert set(base.state_dict()) == stock
    torch.testing.assert_close(logits(base), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("gemma2", "gemma4_text", "phi3", "qwen3_next", "gpt_oss")),
        ("qwen3_moe", {"targets": ["experts", "q_proj"]}),
        ("qwen3_moe", {"also_train": ["1.mlp.experts", "gate"], "targets": ["0.mlp.experts"]}),
        ("qwen3_next", {"targets": ["gate_up_proj", "down_proj"]}),
        ("mixtral", {"targets": ["w1", "w3"]}),
        ("gpt_oss", {"targets": ["experts"], "also_train": ["router"]}),
        ("gemma3", {"also_train": ["norm"]}),
        ("gemma4", {}),
    ],
)
def test_peft_computes_what_we_do(kind, settings):
    expected, base = save_adapter(kind, **settings)
    assert_loads(expected, copy.deepcopy(base))
    assert_loads_here_and_merges(expected, base)


@pytest.mark.parametrize(
    ("kind", "changes", "rows", "settings"),
    [
        ("qwen3_5", {}, [], {}),
        ("qwen3_5", TIED, ROWS, {"also_train": ["norm"]}),
        ("qwen3_5", TIED, [], {"also_train": ["lm_head"]}),
        ("qwen3_5_moe", {}, ROWS, {"targets": ["experts", "0.linear_attn.out_proj"]}),
        ("llama4", {}, ROWS, {}),
    ],
)
def test_an_adapter_fits_the_whole_model_and_its_text_part(kind, changes, rows, settings):
    expected, base = save_adapter(kind, changes, rows, **settings)
    for auto in (AutoModelForCausalLM, AutoModelForMultimodalLM):
        assert_loads(expected, auto.from_pretrained("base"), check="warn")
    assert lora.adapted_part(base, Path("adapter")) is base
    assert_loads_here_and_merges(expected, base)


@pytest.mark.parametrize(
    ("kind", "settings"), [("mistral3", {}), ("llama4", {"also_train": ["input_layernorm"]})]
)
def test_an_adapter_that_fits_no_causal_lm_names_its_class(tokenizer, kind, settings):
    expected, base = save_adapter(kind, **settings)
    saved = json.loads(Path("adapter/adapter_config.json").read_text())
    assert saved["auto_mapping"]["base_model_class"] == type(base).__name__
    tokenizer.save_pretrained("adapter")
    loaded = peft.AutoPeftModel.from_pretrained("adapter")
    torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=0)


def test_an_adapter_of_the_text_part_alone_is_loaded_on_that():
    model = tiny_checkpoint("qwen3_5")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(text_only(copy.deepcopy(model)), settings)
    theirs.save_pretrained("adapter", save_embedding_layers=False)
    assert_loads_here_and_merges(logits(theirs), lora.adapted_part(model, Path("adapter")))
