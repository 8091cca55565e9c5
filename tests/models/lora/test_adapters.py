"""LoRA adapters, against PEFT on the stock model as it was published."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from finetune.data.batch import collate
from tests.models.lora.adapters import perturbed_trainer
from tests.support import (
    PYTHIA,
    load_adapted,
    load_stock,
    make_trainer,
    read_metrics,
    relative_error,
    save_model,
    series,
    stock_loss,
    tiny_model,
)

LORA = {"lora.rank": 4, "lora.alpha": 6}
NF4 = {"model.quantization": "nf4"}
FP16_BLOCKS = {"train.precision": "bf16", "train.block_precision": "fp16"}


def dequantized(name):
    """Save the weights that bitsandbytes gives `name` in NF4, and return their folder."""
    from bitsandbytes.functional import dequantize_4bit

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loaded = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=settings, dtype=torch.float32
    )
    model = load_stock(name)
    for path, weight in loaded.named_parameters():
        if hasattr(weight, "quant_state"):
            values = dequantize_4bit(weight.data, weight.quant_state).contiguous()
            is_transposed = model.config.model_type == "gpt2"
            model.get_parameter(path).data = values.T.contiguous() if is_transposed else values
    model.save_pretrained("dequantized")
    return "dequantized"


def errors(trainer, base):
    """Return the error of the loss and the relative error of the whole gradient, against PEFT."""
    rows, stock = trainer.sampler.rows(1), load_adapted(base, "adapter")
    expected = stock_loss(stock, rows)
    expected.backward()
    trainer.runner.model.eval()
    loss, grads = trainer.runner.backward(rows), trainer.runner.gradients()
    theirs = {name: w.grad for name, w in stock.base_model.model.named_parameters()}
    assert grads.keys() == {name for name, grad in theirs.items() if grad is not None}
    sides = (torch.cat([side[name].flatten() for name in grads]) for side in (grads, theirs))
    return abs(loss - expected.item()), relative_error(*sides)


@pytest.mark.parametrize("keys", [{}, NF4])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("gpt_neox", torch.float32),
        ("gpt_neox", torch.float16),
        ("llama", torch.bfloat16),
        ("gpt2", torch.float16),
    ],
)
def test_loss_and_gradients_are_those_of_peft(base, tokenizer, tmp_path, kind, dtype, keys):
    name = save_model(tiny_model(kind).to(dtype), tokenizer, tmp_path / "base")
    trainer = perturbed_trainer(base | LORA | keys | {"model.name": name})
    assert trainer.runner.model.model.get_input_embeddings().weight.dtype == dtype
    loss_error, grad_error = errors(trainer, dequantized(name) if keys else name)
    assert loss_error < 1e-5
    assert grad_error < 1e-4
    parity = trainer.checker.check(trainer.sampler.rows(1))
    assert abs(parity.loss_delta) < 1e-5
    assert parity.worst_layer_error < 1e-3


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("keys", [{}, NF4])
@pytest.mark.parametrize("kind", ["gpt_neox", "llama"])
def test_half_precision_blocks_agree_with_peft_in_fp32(base, tokenizer, kind, keys, compiled):
    name = save_model(tiny_model(kind), tokenizer, "base")
    keys = keys | {"train.compile": compiled, "model.name": name}
    trainer = perturbed_trainer(base | LORA | FP16_BLOCKS | keys)
    stock = dequantized(name) if "model.quantization" in keys else name
    loss_error, grad_error = errors(trainer, stock)
    assert loss_error < 0.002
    assert grad_error < 0.01


@pytest.mark.parametrize(
    ("kind", "targets", "count"),
    [
        ("gpt_neox", ["query_key_value", "1.mlp.dense_4h_to_h"], 3),
        ("llama", ["q_proj", "v_proj", "1.mlp.up_proj"], 5),  # parts of fused matmuls
    ],
)
def test_only_the_named_layers_get_adapters(base, tokenizer, tmp_path, kind, targets, count):
    name = save_model(tiny_model(kind), tokenizer, tmp_path / "base")
    trainer = perturbed_trainer(base | LORA | {"lora.targets": targets, "model.name": name})
    assert len(trainer.runner.weights) == 2 * count
    assert max(errors(trainer, name)) < 1e-5


@pytest.mark.parametrize("kind", ["gpt_neox", "llama"])
@pytest.mark.parametrize("keys", [{}, NF4])
def test_no_dequantized_matrix_is_saved_for_the_backward_pass(
    base, tokenizer, tmp_path, kind, keys
):
    model = tiny_model(kind, hidden_size=96, intermediate_size=160)  # unlike any adapter's sizes
    name = save_model(model.half(), tokenizer, tmp_path / "base")
    trainer = make_trainer(base | LORA | keys | {"model.name": name, "train.precision": "bf16"})
    runner, saved = trainer.runner, []
    batch = collate(trainer.sampler.rows(1)[:1], runner.shape, runner.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        runner.model(batch, runner.objective.loss)
    stored = {weight.data_ptr() for weight in runner.model.parameters()}
    matrices = [t for t in saved if t.ndim == 2 and min(t.shape) > 64 and 256 not in t.shape]
    assert len(saved) > 20
    assert all(matrix.data_ptr() in stored for matrix in matrices)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.pinned_only
def test_an_adapter_trained_on_centred_pythia_is_right_on_the_published_one(cli, base, precision):
    keys = (f"model.name={PYTHIA}", "lora.rank=8", "train.steps=4", f"train.precision={precision}")
    status, out, err = cli("train", *keys, "train.batch_size=2", "parity.tokens=1", "--json")
    assert status == 0, err
    summary = json.loads(out)
    assert "keys moved by" in summary["choices"]["centring"]
    assert summary["parity"]["failed"] == 0
    rows = make_trainer(base | {"model.name": PYTHIA}).corpus.eval
    loss = stock_loss(load_adapted(PYTHIA, "run/model"), rows).item()
    assert loss == pytest.approx(summary["eval_loss"]["last"], abs=0.005)
    assert loss < summary["eval_loss"]["first"] - 0.3
    saved = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["r"], saved["lora_alpha"]) == (PYTHIA, 8, 16)


@pytest.mark.pinned_only
def test_parity_separates_quantization_error_from_kernel_error(cli, base):
    keys = ("lora.rank=4", "model.quantization=nf4", "--tokens", 10**6)
    report = json.loads(cli("parity", *keys, "--json")[1])
    rows, name = make_trainer(base).corpus.train, base["model.name"]
    exact, rounded = (stock_loss(load_stock(m), rows).item() for m in (name, dequantized(name)))
    cost = report["quantization"]
    assert (cost["reference_loss"], cost["loss"]) == pytest.approx((exact, rounded), abs=1e-5)
    assert cost["grad_cosine"] < 0.999 < 0.99999 < report["grad_cosine"]
    assert abs(report["loss_delta"]) < 1e-5 < 1e-4 < abs(cost["loss_delta"])
    assert "reference, 4-bit" in cli("parity", *keys)[1]


def test_a_run_logs_what_quantization_costs(cli, base):
    keys = ("lora.rank=4", "model.quantization=nf4", "train.steps=1")
    assert "loss on the 4-bit weights minus that on the original" in cli("train", *keys)[1]
    rows, name = make_trainer(base).sampler.rows(1), base["model.name"]
    exact, rounded = (stock_loss(load_stock(m), rows).item() for m in (name, dequantized(name)))
    logged = series(read_metrics(), "parity/quantization_loss_delta")
    assert logged == pytest.approx([rounded - exact], abs=1e-5)
