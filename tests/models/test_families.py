"""The fused families beside NeoX, each against its stock model."""

import pytest
import torch
from torch._dynamo.utils import counters

from finetune.models import linear
from tests.support import (
    SMOL,
    assert_as_unbroken,
    assert_matches_stock,
    load_stock,
    make_trainer,
    read_metrics,
    relative_error,
    save_model,
    series,
    stock_loss,
    tiny_model,
)

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True, "rope_parameters": LLAMA_3}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": 200}),
    "llama-yarn": ("llama", GROUPED | {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "mistral": ("mistral", {"num_key_value_heads": 1, "sliding_window": 8}),
    "qwen2": ("qwen2", GROUPED | SOME_WINDOWS),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 32}),
    "gptj": ("gptj", {"rotary_dim": 16, "n_inner": 128}),
}
DISTINCT = ("llama", "mistral", "qwen2", "qwen3", "gptj")


@pytest.fixture
def keys_for(base, tokenizer, tmp_path):
    def keys(name):
        kind, changes = MODELS[name]
        folder = save_model(tiny_model(kind, **changes), tokenizer, tmp_path / "model")
        return base | {"model.name": folder}

    return keys


def assert_every_gradient_is_near(keys, tolerance):
    trainer = make_trainer(keys)
    rows, stock = trainer.sampler.rows(1), load_stock(keys["model.name"])
    expected = stock_loss(stock, rows)
    expected.backward()
    assert trainer.runner.model.fused
    assert trainer.runner.backward(rows) == pytest.approx(expected.item(), abs=tolerance / 10)
    ours = trainer.runner.gradients()
    for name, weight in stock.named_parameters():
        assert relative_error(ours[name], weight.grad) < tolerance, name
    return trainer


@pytest.mark.parametrize("packing", [True, False], ids=["packed", "single"])
@pytest.mark.parametrize("name", MODELS)
def test_every_weight_has_the_stock_model_s_gradient(keys_for, name, packing):
    trainer = assert_every_gradient_is_near(keys_for(name) | {"data.packing": packing}, 1e-4)
    assert trainer.runner.shape.packed == packing


@pytest.mark.parametrize("blocks", ["bf16", "fp16"])
@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.pinned_only
def test_half_precision_only_rounds(keys_for, name, blocks):
    half = {"train.precision": "bf16", "train.block_precision": blocks}
    assert_every_gradient_is_near(keys_for(name) | half, 0.05)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.pinned_only
def test_the_first_small_updates_of_a_bf16_checkpoint_reach_the_loss(base, tokenizer, recomputed):
    folder = save_model(tiny_model("llama").bfloat16(), tokenizer, "model")
    half = {"train.precision": "bf16", "train.block_precision": "bf16"}
    trainer = make_trainer(base | half | {"model.name": folder, "memory.checkpointing": recomputed})
    rows = trainer.sampler.rows(1)
    before = trainer.checker.check(rows)
    for _ in range(2):
        trainer.runner.step(rows, 5e-5)
    after = trainer.checker.check(rows)
    gained = before.reference_loss - after.reference_loss
    assert before.loss - after.loss == pytest.approx(gained, rel=0.15)


@pytest.mark.parametrize(("name", "windows"), [("mistral", [8]), ("qwen2", [None, 8])])
def test_each_layer_has_its_own_window(keys_for, name, windows):
    backends = make_trainer(keys_for(name)).runner.model.kernels.backends
    assert [backend.spec.window for backend in backends] == windows


@pytest.mark.parametrize("name", ["qwen2", "gptj"])
@pytest.mark.usefixtures("no_kernels")
def test_all_blocks_share_one_graph(keys_for, name):
    counters.clear()
    trainer = assert_matches_stock(keys_for(name) | {"train.compile": True})
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)
    assert trainer.runner.shape.packed


@pytest.mark.pinned_only
@pytest.mark.parametrize("name", ["llama", "neox"])
def test_blocks_that_leave_their_sums_to_the_next_keep_every_gradient(
    base, keys_for, name, monkeypatch, request
):
    if name == "neox":  # Inductor's kernels for NeoX are run in test_neox.py.
        request.getfixturevalue("no_kernels")
    monkeypatch.setattr(linear, "compiled_dithered", lambda: linear.dithered)
    counters.clear()
    keys = {"train.compile": True, "train.precision": "bf16", "train.block_precision": "bf16"}
    model_keys = base if name == "neox" else keys_for(name)
    trainer = assert_every_gradient_is_near(model_keys | keys, 0.05)
    assert trainer.runner.model._first_branches(torch.zeros(1))
    # There is one graph for the blocks, and one for the final norm.
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (2, 0)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_resumed_run_saves_a_stock_model_that_scores_the_logged_loss(
    keys_for, name, cli, stopped
):
    keys = keys_for(name)
    stopped(1, f"model.name={keys['model.name']}")
    assert_as_unbroken(cli, f"model.name={keys['model.name']}")
    first, last = series(read_metrics(), "eval/loss")
    saved = stock_loss(load_stock("run/model"), make_trainer(keys).corpus.eval).item()
    assert first - 0.05 > last == pytest.approx(saved, abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_tied_model_keeps_parity_where_hooks_exchange_the_gradients(keys_for, strategy):
    trainer = make_trainer(keys_for("llama") | {"distributed.strategy": strategy})
    trainer.train()
    assert max(series(trainer.history.records, "parity/worst_layer_error")) < 1e-3


@pytest.mark.pinned_only
def test_real_smollm2_matches_the_stock_model(base):
    short = {"model.name": SMOL, "data.max_length": 256, "train.batch_size": 1}
    trainer = assert_every_gradient_is_near(base | short | {"parity.every": 0}, 1e-3)
    assert len(trainer.sampler.rows(1)[0]) > 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cudnn") for name in ("llama", "mistral", "gptj")),
        *(("qwen2", backend) for backend in ("flash", "flex", "xformers")),
        ("qwen3", "flash"),
    ],
)
def test_the_compiled_gpu_path_keeps_parity(keys_for, name, backend):
    tuned = {"attention.backend": backend, "train.precision": "bf16", "train.compile": True}
    trainer = assert_every_gradient_is_near(keys_for(name) | tuned, 0.05)
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    assert min(series(trainer.history.records, "parity/grad_cosine")) > 0.999
    assert trainer.history.failed_checks == 0
