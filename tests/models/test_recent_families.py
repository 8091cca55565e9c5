"""Gemma, Phi, Qwen 3.5 and the mixtures of experts, each against its stock model."""

import pytest
import torch
from peft import PeftModel
from torch._dynamo.utils import counters

from finetune.data.batch import count_trained_tokens
from finetune.models.linear_attention import use_torch_kernels
from tests.models.families import FAMILIES, FUSED, MIXTURES, family_model
from tests.support import (
    load_stock,
    make_trainer,
    relative_error,
    save_model,
    save_trained,
    series,
)

# Two micro-batches accumulate, and a model's own blocks are proved at set-up on one row.
SHORT = {"train.batch_size": 2, "parity.tokens": 1}


@pytest.fixture
def keys_for(base, tokenizer, tmp_path):
    def keys(name, dtype=torch.float32, **changes):
        folder = save_model(family_model(name, **changes).to(dtype), tokenizer, tmp_path / "model")
        return base | {"model.name": folder, "attention.backend": ["sdpa", "eager"]}

    return keys


def backward_alone(stock, rows):
    """Differentiate the model's own loss, which has any load-balancing term, example by example."""
    use_torch_kernels(stock)
    total = 0.0
    for example in (example for row in rows for example in row):
        ids, labels = (torch.tensor(part, device=stock.device).long()[None] for part in example[:2])
        share = count_trained_tokens([[example]]) / count_trained_tokens(rows)
        loss = share * stock(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        total += loss.item()
    return total


def assert_every_gradient_is_near(keys, tolerance=1e-4):
    trainer = make_trainer(keys)
    rows, stock = trainer.sampler.rows(1), load_stock(keys["model.name"])
    assert trainer.runner.shape.packed and trainer.plan.fast_path and not trainer.plan.left_out
    assert trainer.runner.backward(rows) == pytest.approx(backward_alone(stock, rows), abs=1e-5)
    ours = trainer.runner.gradients()
    for name, weight in stock.named_parameters():
        assert relative_error(ours[name], weight.grad) < tolerance, name
    return trainer


@pytest.mark.parametrize("name", FAMILIES)
def test_every_weight_has_the_stock_model_s_gradient(keys_for, name):
    trainer = assert_every_gradient_is_near(keys_for(name) | SHORT | {"memory.checkpointing": 1})
    assert trainer.runner.model.fused == (name in FUSED)
    assert ("grouped experts" in trainer.plan.kernels) == (name in MIXTURES)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_adapter_weight_has_stock_peft_s_gradient(keys_for, name):
    """The base is in bf16, as published ones are. The mixtures have adapters on their experts."""
    keys = keys_for(name, torch.bfloat16) | SHORT | {"lora.rank": 4, "memory.checkpointing": True}
    if name in MIXTURES:
        keys["lora.targets"] = ["q_proj", "o_proj", "experts"]
    trainer = make_trainer(keys)
    runner, rows = trainer.runner, trainer.sampler.rows(1)
    for weight in runner.weights.values():
        weight.data += 0.05 * torch.randn_like(weight)
    save_trained(trainer, "adapter")
    stock = PeftModel.from_pretrained(load_stock(keys["model.name"]), "adapter", is_trainable=True)
    assert runner.backward(rows) == pytest.approx(backward_alone(stock.eval(), rows), abs=1e-5)
    # Saving the gradients in place of the weights puts them under PEFT's names, in its layout.
    for weight in runner.weights.values():
        weight.data.copy_(weight.grad)
    save_trained(trainer, "gradients")
    ours = PeftModel.from_pretrained(load_stock(keys["model.name"]), "gradients").state_dict()
    expected = {key: w.grad for key, w in stock.named_parameters() if w.requires_grad}
    assert len(expected) == len(runner.weights)
    for key, gradient in expected.items():
        assert relative_error(ours[key], gradient) < 1e-4, key


def test_longrope_gives_each_packed_example_the_frequencies_of_its_own_length(keys_for):
    rows = assert_every_gradient_is_near(keys_for("phi4")).sampler.rows(1)
    assert any(len({len(example.input_ids) > 80 for example in row}) == 2 for row in rows)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", {"train.weight_dtype": "bf16"}),
        ("gemma4", {"lora.rank": 4, "model.quantization": "nf4"}),
        ("gpt-oss", {"train.block_precision": "fp16"}),
        ("qwen3-moe", {"train.weight_dtype": "bf16"}),
        ("mixtral", {"lora.rank": 4, "model.quantization": "nf4", "lora.targets": "experts"}),
        ("qwen3.5-moe", {"distributed.strategy": "fsdp"}),
        ("gemma4-moe", {"distributed.strategy": "ddp"}),
    ],
)
@pytest.mark.pinned_only
def test_training_in_bf16_keeps_parity(keys_for, name, keys):
    if name in MIXTURES:  # They are the slow ones, and QLoRA of Gemma 4 is too noisy on one row.
        keys = SHORT | {"data.eval_fraction": 0.05} | keys
    trainer = make_trainer(keys_for(name) | {"train.precision": "bf16", "train.steps": 2} | keys)
    trainer.train()
    assert len(series(trainer.history.records, "parity/grad_cosine")) == 2
    assert trainer.history.failed_checks == 0


@pytest.mark.parametrize(
    ("name", "changes", "kinds"),
    [
        ("gpt-oss", {"layer_types": 2 * ["sliding_attention"]}, 1),
        ("qwen3.5-moe", {"layer_types": 2 * ["linear_attention"]}, 1),
        # Its first two layers are one kind, the third shares its KV, and the last reuses them.
        ("gemma4", {"layer_types": 4 * ["full_attention"], "num_kv_shared_layers": 1}, 3),
    ],
)
def test_the_blocks_of_one_kind_share_one_graph(keys_for, name, changes, kinds):
    keys = {"train.compile": True, "memory.checkpointing": True, "lora.rank": 2}
    counters.clear()
    with torch.compiler.set_stance(force_backend="eager"):  # Generating kernels would take minutes.
        trainer = make_trainer(keys_for(name, **changes) | keys | {"parity.tokens": 1})
        assert trainer.checker.check(trainer.sampler.rows(1)[:1]).worst_layer_error < 1e-4
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (kinds, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma2", {}),
        ("gemma3", {"lora.rank": 4}),
        ("phi4", {}),
        ("gpt-oss", {"train.block_precision": "fp16"}),
        ("qwen3-moe", {"lora.rank": 8, "model.quantization": "nf4", "lora.targets": "experts"}),
        ("mixtral", {"train.weight_dtype": "bf16", "memory.checkpointing": 1}),
        ("gemma4", {"memory.checkpointing": True}),
        ("qwen3.5-moe", {}),
    ],
)
def test_the_compiled_gpu_path_keeps_parity_and_never_waits_for_the_host(keys_for, name, keys):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if "3.5" in name else {}
    backends = ["flash", "flex"]
    fast = {"train.precision": "bf16", "train.compile": "auto", "attention.backend": backends}
    trainer = make_trainer(keys_for(name, **heads) | fast | keys)
    assert trainer.plan.compiled and trainer.plan.fast_path and not trainer.plan.left_out
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    assert trainer.history.failed_checks == 0
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.runner.accumulate(trainer.sampler.rows(1), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
