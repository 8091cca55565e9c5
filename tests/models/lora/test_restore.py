"""Training on from an adapter computes what stock PEFT does, or is refused by name."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from finetune.config import schema
from finetune.models import lora
from finetune.models.lora.adoption import adopt_settings
from finetune.models.lora.peft_options import read_adapter
from finetune.models.lora.restore import restore_adapter
from finetune.training.inputs import load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.training.starting_point import resolve_start
from finetune.utils.errors import InputError
from tests.models.checkpoints import tiny_checkpoint
from tests.models.lora.adapters import END, START, TIED, chatml_run, errors_against_peft
from tests.models.small import small_model
from tests.support import VOCABULARY, load_stock, make_config, save_model, stock_loss

WEIGHTS = Path("adapter/adapter_model.safetensors")


def save_with_peft(base, rows=None, **options):
    """Save a stock PEFT adapter with random weights in ./adapter, and return PEFT's model."""
    model = load_stock(str(base)).cpu()
    torch.manual_seed(0)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=5, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained("adapter", save_embedding_layers=bool(rows))
    return model.eval()


def continued(keys):
    keys = {key: value for key, value in keys.items() if key != "lora.rank"}
    inputs = load_inputs(config := resolve_start(make_config(keys | {"model.name": "adapter"})))
    setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group)
    return Trainer(config, inputs.corpus, setup)


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("gpt_neox", {}, {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("gpt_neox", {}, {"layers_to_transform": [1], "modules_to_save": ["norm"]}),
        ("llama", TIED, {"target_modules": r".*\.[qv]_proj", "trainable_token_indices": [7, END]}),
        ("gpt2", {}, {"fan_in_fan_out": True}),
    ],
)
def test_loss_and_gradient_are_those_of_peft(base, tokenizer, kind, changes, options):
    base |= chatml_run(tokenizer, kind, "random", **changes)
    save_with_peft(base["model.name"], **options)
    AutoTokenizer.from_pretrained(base["model.name"]).save_pretrained("adapter")
    trainer = continued(base)
    assert (kind == "gpt_neox") == trainer.plan.centring.startswith("keys moved")
    loss_error, gradient_error = errors_against_peft(trainer)
    assert loss_error < 1e-5
    assert gradient_error < 1e-4


@pytest.mark.parametrize(
    ("family", "matrices"), [("qwen3_moe", ["gate_up", "down"]), ("gpt_oss", ["down"])]
)
def test_each_expert_gets_its_own_factors(base, tokenizer, family, matrices):
    folder = save_model(small_model(family), tokenizer, Path("base").resolve())
    names = [f"experts.{matrix}_proj" for matrix in matrices]
    stock = save_with_peft(folder, target_modules=["q_proj"], target_parameters=names)
    trainer = continued(base | {"attention.backend": "eager"})
    rows = trainer.sampler.rows(1)
    assert trainer.config.lora.targets == ["q_proj", *sorted(names)]
    assert abs(trainer.runner.backward(rows) - stock_loss(stock, rows).item()) < 1e-5


def test_the_rows_that_peft_added_by_resizing_are_kept(base, tiny):
    unsorted = [START, *range(300, 1, -1)]
    stock = save_with_peft(tiny, rows=VOCABULARY + 2, trainable_token_indices=unsorted)
    trainer = continued(base)
    rows = trainer.sampler.rows(1)
    assert [token["id"] for token in trainer.plan.token_rows] == [*sorted(unsorted), END]
    assert abs(trainer.runner.backward(rows) - stock_loss(stock, rows).item()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings", "text_names_only"),
    [
        ("qwen3_5", {"also_train": ["norm"]}, False),
        ("qwen3_5", {"also_train": ["norm"]}, True),
        (
            "qwen3_moe",
            {"also_train": ["1.mlp.experts", "gate"], "targets": ["0.mlp.experts"]},
            False,
        ),
    ],
)
def test_multimodal_and_expert_adapters_come_back_as_saved(kind, settings, text_names_only):
    model, ids = tiny_checkpoint(kind), torch.tensor([[5, 9, 300, 7]])
    base = copy.deepcopy(model)
    lora.set_trained_tokens(model, tokens := [{"id": 9, "token": "a", "reason": "untrained"}])
    lora.add_adapters(model, schema.LoraConfig(rank=2, **settings), seed=0)
    state = {name: weight.detach() for name, weight in lora.saved_weights(model).items()}
    for weight in state.values():
        weight += 0.1 * torch.randn_like(weight)
    lora.save_adapter(model, state, "base", folder := Path("adapter"))
    if text_names_only:
        kept = {n: t.clone() for n, t in load_file(WEIGHTS).items() if "language_model" not in n}
        save_file(kept, WEIGHTS)
    adapter = read_adapter(folder, "Merge it")
    adopted = adopt_settings(base, adapter, schema.LoraConfig(), {})
    assert restore_adapter(base, adapter, []) == {9: False}
    lora.set_trained_tokens(base, tokens)
    config = schema.LoraConfig(**{key.removeprefix("lora."): v for key, v in adopted.items()})
    lora.add_adapters(base, config, seed=1)
    assert torch.equal(base.eval()(ids).logits, model.eval()(ids).logits)


def test_options_that_would_change_the_result_are_refused_by_name(base, tiny):
    save_with_peft(tiny)
    saved = json.loads((path := Path("adapter/adapter_config.json")).read_text())
    for key, value in {
        "use_dora": True,
        "use_rslora": True,
        "rank_pattern": {"dense": 2},
        "alpha_pattern": {"dense": 2},
        "bias": "all",
        "lora_bias": True,
        "init_lora_weights": "pissa",
        "lora_alpha": 0.5,
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "a_future_option": 1,
    }.items():
        path.write_text(json.dumps(saved | {key: value}))
        with pytest.raises(InputError, match=f"has {key}=.*merge_and_unload"):
            continued(base)
    for entries, message in [
        ({"r": 4}, "has the shape"),
        ({"target_modules": ["dense"]}, "does not target"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ]:
        path.write_text(json.dumps(saved | entries))
        with pytest.raises(InputError, match=message):
            continued(base)


def test_tensors_that_cannot_be_carried_over_are_refused(base, tokenizer):
    base |= chatml_run(tokenizer, "llama", "random", **TIED)
    with pytest.warns(UserWarning, match="tie"):
        save_with_peft(base["model.name"], modules_to_save=["lm_head"])
    with pytest.raises(InputError, match=r"untie model\.embed_tokens"):
        continued(base)
    save_with_peft(base["model.name"])
    saved = {name: tensor.clone() for name, tensor in load_file(WEIGHTS).items()}
    first, prefix = min(saved), "base_model.model."
    for tensors, message in [
        (saved | {f"{prefix}model.norm.weight": torch.ones(64)}, "replaces model.norm.weight"),
        (saved | {f"{prefix}lm_head.lora_A.weight": torch.ones(3, 64)}, "adapts lm_head"),
        (saved | {f"{prefix}score.weight": torch.ones(1)}, "no place for its tensor score"),
        (saved | {first: saved[first] * torch.nan}, "holds NaN"),
        ({name: saved[name] for name in saved if name != first}, "lora_A.weight is missing"),
    ]:
        save_file(tensors, WEIGHTS)
        with pytest.raises(InputError, match=message):
            continued(base)
    WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        continued(base)
