"""`lora.also_train`, against stock PEFT's `modules_to_save` on the published base."""

import json
from pathlib import Path

import pytest
import torch

from finetune.artifacts.checkpoint.tensors import state_bytes
from finetune.artifacts.export.load import load_trained_model
from finetune.models.storage import quantize
from finetune.optim.adamw import ensure_state
from finetune.training.inputs import load_inputs
from finetune.training.setup import plan_memory
from tests.models.lora.adapters import (
    TIED,
    assert_matches_peft,
    chatml_run,
    errors_against_peft,
    load_with_peft,
    non_lora_weights,
    parse_lists,
    perturbed_trainer,
)
from tests.support import (
    DEVICE,
    assert_as_unbroken,
    load_stock,
    make_config,
    make_trainer,
    stock_loss,
    weights,
)

# These cover part of a fused matmul, a whole module, norms, and an lm_head beside token rows.
MIXED = ["k_proj", "0.mlp.up_proj", "1.mlp", "input_layernorm", "norm", "lm_head"]


def also_train(*names):
    return {"lora.also_train": json.dumps(names)}


@pytest.mark.parametrize(
    ("kind", "dtype", "changes", "keys", "count"),
    [
        ("llama", torch.bfloat16, {}, also_train(*MIXED), 11),
        ("llama", torch.float32, {}, also_train(*MIXED) | {"train.fast_path": False}, 11),
        ("llama", torch.float16, TIED, also_train("lm_head", "layers.1"), 10),
        ("gpt_neox", torch.float16, {}, also_train("lm_head", "embed_in", "dense_h_to_4h"), 6),
        ("gptj", torch.float32, {}, also_train("wte", "v_proj"), 4),
        ("gpt2", torch.float16, {}, also_train("wte", "wpe", "mlp.c_proj", "ln_f"), 8),
    ],
)
def test_loss_and_gradients_are_those_of_peft(base, tokenizer, kind, dtype, changes, keys, count):
    trainer = perturbed_trainer(base | chatml_run(tokenizer, kind, "new", dtype, **changes) | keys)
    assert len(non_lora_weights(trainer)) == count
    assert {weight.dtype for weight in trainer.runner.weights.values()} == {torch.float32}
    assert_matches_peft(trainer)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "dtype", "names"),
    [
        ("llama", torch.bfloat16, MIXED),
        ("llama", torch.float32, ["down_proj", "q_proj", "embed_tokens"]),
        ("gpt_neox", torch.float32, ["0.mlp.dense_h_to_4h", "1.mlp", "dense", "lm_head"]),
    ],
)
def test_half_precision_agrees_with_peft_in_fp32(base, tokenizer, kind, dtype, names, compiled):
    keys = {"train.precision": "bf16", "train.block_precision": "fp16", "train.compile": compiled}
    trainer = perturbed_trainer(
        base | chatml_run(tokenizer, kind, dtype=dtype) | also_train(*names) | keys
    )
    loss_error, gradient_error = errors_against_peft(trainer)
    assert loss_error < 0.002
    assert gradient_error < 0.02


def test_a_centred_projection_is_right_on_the_published_base(base, tokenizer):
    trainer = perturbed_trainer(
        base | chatml_run(tokenizer, "gpt_neox") | also_train("query_key_value")
    )
    rows = trainer.sampler.rows(1)
    expected = stock_loss(load_with_peft("adapter"), rows).item()
    assert trainer.runner.backward(rows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("kind", "name"), [("llama", "embed_tokens"), ("gptj", "lm_head")])
def test_a_tied_run_resumes_exports_and_merges(cli, command, stopped, base, tokenizer, kind, name):
    """PEFT cannot tie GPT-J's lm_head, which has a bias, and loads two equal copies."""
    base |= chatml_run(tokenizer, kind, "new", torch.bfloat16, **TIED) | also_train(name)
    stopped(1)
    assert_as_unbroken(cli)
    summary = json.loads(cli("train", "--json")[1])
    assert summary["choices"]["token_rows"] == []
    assert command("export", "run/checkpoints/step-3", "--to", "again/model")[0] == 0
    assert weights("again") == weights()
    assert command("export", "run", "--to", "merged", "--merge")[0] == 0
    assert command("export", "run", "--to", "converted", "--dtype", "fp32")[0] == 0
    configs = [Path(f, "adapter_config.json").read_text() for f in ("run/model", "converted")]
    assert len({tuple(json.loads(config)["modules_to_save"]) for config in configs}) == 1

    rows, merged = load_inputs(make_config(parse_lists(base))).corpus.eval, load_stock("merged")
    assert merged.lm_head.weight is merged.get_input_embeddings().weight
    for model in (load_with_peft("run/model"), load_with_peft("converted"), merged):
        loss = stock_loss(model, rows).item()
        assert loss == pytest.approx(summary["eval_loss"]["last"], abs=1e-5)


def test_qlora_leaves_the_trained_layers_unquantized_also_for_generate(cli, base, tokenizer):
    base |= chatml_run(tokenizer, dtype=torch.bfloat16) | also_train("k_proj", "norm")
    status, out, err = cli("train", "model.quantization=nf4", "--json")
    assert status == 0, err
    summary = json.loads(out)
    assert summary["parity"]["worst_grad_cosine"] > 0.99999
    model = load_trained_model(Path("run/model")).model
    quantize(model, DEVICE, keep_originals=False)
    attention = model.model.layers[0].self_attn
    assert attention.k_proj.weight.dtype == torch.float32
    assert attention.q_proj.weight.dtype == torch.uint8
    assert json.loads(cli("parity", "model.quantization=nf4", "--json")[1])["passed"]


@pytest.mark.parametrize(
    "keys", [{"train.weight_dtype": "bf16"}, {"model.quantization": "nf4"}], ids=str
)
def test_the_plan_counts_what_is_trained(base, tokenizer, keys):
    keys = parse_lists(base | chatml_run(tokenizer) | also_train(*MIXED) | keys)
    inputs, runner = load_inputs(make_config(keys)), make_trainer(keys).runner
    planner = plan_memory(inputs.config, inputs.corpus, inputs.load_model(), inputs.group)
    ensure_state(runner.optimizer)
    estimate = planner.estimate(planner.smallest)
    assert estimate.weights == sum(weight.nbytes for weight in runner.model.parameters())
    assert estimate.gradients == sum(weight.nbytes for weight in runner.weights.values())
    assert planner.estimator.checkpoint_bytes == state_bytes(runner)
