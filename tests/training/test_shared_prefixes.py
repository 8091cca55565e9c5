"""Sharing prefixes changes nothing that a step sees or computes."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from torch._dynamo.utils import counters

from finetune.data import batch
from finetune.memory import support
from finetune.training import graph_trial
from tests.models.families import BALANCED
from tests.models.small import small_model
from tests.processes import PYTHON, run, run_ranks, training
from tests.support import (
    DEVICE,
    SAMPLE,
    assert_as_unbroken,
    assert_matches_stock,
    curves,
    make_trainer,
    read_metrics,
    save_model,
    series,
    tiny_model,
)
from tests.training.replayed import Replayed

GQA = {"num_key_value_heads": 1, "head_dim": 32}
MODELS = {
    "mistral": lambda: tiny_model("mistral", **GQA, sliding_window=20),
    "gemma2": lambda: tiny_model("gemma2", **GQA, sliding_window=20),
    "gpt_oss": lambda: small_model("gpt_oss"),
    "olmo2": lambda: tiny_model("olmo2", num_key_value_heads=1),
    "gpt2": lambda: tiny_model("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
}


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    """Orders behind one of two instructions, with an example twice and one that extends another."""
    records = list(map(json.loads, SAMPLE.read_text().splitlines()[:18]))
    for index, record in enumerate(records):
        record["prompt"] = records[-1 - index % 2]["completion"] * 3 + record["prompt"]
    records += [records[0], records[1] | {"completion": records[1]["completion"] * 2}]
    path = tmp_path_factory.mktemp("prefixed") / "orders.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def base(base, prefixed):
    sizes = {"data.max_length": 384, "train.batch_size": 5}
    return base | sizes | {"data.train": prefixed, "data.share_prefixes": True}


def assert_same_curves(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_the_gradient_of_its_examples_alone(base, tokenizer, name):
    keys = {"model.name": save_model(MODELS[name](), tokenizer, "model"), "data.train_on": "all"}
    trainer = assert_matches_stock(base | keys | {"attention.backend": "eager"})
    assert trainer.runner.shape.shared


@pytest.mark.parametrize(
    "keys",
    [
        ["data.train_on=all", "memory.checkpointing=true", "train.micro_batch_size=1"],
        ["lora.rank=4", "model.quantization=nf4", "data.packing=false"],
    ],
    ids=["full", "qlora"],
)
def test_a_run_has_the_same_curves_from_fewer_tokens(cli, keys):
    status, out, _ = cli("train", *keys, "--json")
    choices, parity = json.loads(out)["choices"], json.loads(out)["parity"]
    assert (status, choices["share_prefixes"], parity["failed"]) == (0, True, 0)
    assert parity["worst_grad_cosine"] > 0.99999
    cli("train", *keys, "data.share_prefixes=false", "output=plain")
    assert_same_curves(curves(), curves("plain"))
    shared, plain = (sum(series(read_metrics(f), "perf/computed_tokens")) for f in ("run", "plain"))
    assert plain == json.loads(out)["tokens"] and shared < 0.8 * plain


def test_experts_are_balanced_and_followed_example_by_example(base, tokenizer):
    model = tiny_model("mixtral", **GQA, **BALANCED, num_local_experts=4)
    trainer = make_trainer(base | {"model.name": save_model(model, tokenizer, "model")})
    result = trainer.checker.check(trainer.sampler.rows(1))
    assert abs(result.loss_delta) < 1e-5 and result.worst_layer_error < 1e-4
    assert result.routing_errors == 0


def test_a_run_resumes_exactly_and_may_begin_to_share(cli, stopped):
    stopped(1)
    assert_as_unbroken(cli)
    stopped(1, "data.share_prefixes=false", "output=later")
    status, out, _ = cli("train", "data.share_prefixes=auto", "output=later", "--json")
    assert (status, json.loads(out)["choices"]["share_prefixes"]) == (0, True)
    assert_same_curves(curves("later"), curves())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_match_one(cli, base, strategy):
    status, _, err = run_ranks(training(base, f"distributed.strategy={strategy}"))
    assert status == 0 and "shared prefixes: on" in err and "parity failed" not in err, err
    cli("train", "data.share_prefixes=false", "output=plain")
    assert_same_curves(curves(), curves("plain"))


def test_a_step_is_laid_out_once_during_the_step_before(base, monkeypatch):
    keys = {"parity.every": 0, "data.eval_fraction": 0}
    ahead, plain = make_trainer(base | keys), make_trainer(base | keys)
    monkeypatch.setattr(plain.runner._feed, "prefetch", lambda *_: None)
    assert ahead.train_step(1)["train/loss"] == pytest.approx(plain.train_step(1)["train/loss"])
    ahead.runner.evaluate(ahead.sampler.rows(2)[:1])  # Other rows do not take its place.
    prefetched = ahead.runner._feed._prefetched
    assert ahead.train_step(2)["train/loss"] == pytest.approx(plain.train_step(2)["train/loss"])
    assert not list(prefetched.rounds)


def test_replayed_graphs_serve_every_tree(base, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graph_trial, "CudaGraphs", Replayed)
        monkeypatch.setattr(support, "graphs_obstacle", lambda *_: None)
    plain = make_trainer(base | {"data.share_prefixes": False, "train.cuda_graphs": False})
    replayed = make_trainer(base | {"train.cuda_graphs": True})
    for trainer in (plain, replayed):
        trainer.train()
    for key in ("train/loss", "train/grad_norm", "eval/loss"):
        expected = series(plain.history.records, key)
        assert series(replayed.history.records, key) == pytest.approx(expected, rel=1e-4)


@pytest.mark.pinned_only
@pytest.mark.parametrize(
    "backend", ["sdpa", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("flex", "flash4"))]
)
def test_no_tree_recompiles(base, backend, request):
    if backend == "flash4":
        pytest.importorskip("flash_attn")
    keys = {"train.compile": True, "attention.backend": backend, "data.eval_fraction": 0}
    if backend != "sdpa":
        keys |= {"train.precision": "bf16", "train.cuda_graphs": False, "lora.rank": 4}
    else:
        request.getfixturevalue("no_kernels")
    trainer = make_trainer(base | keys | {"train.steps": 5})
    trainer.runner.backward(trainer.sampler.rows(1))
    trainer.runner.zero_grad()
    counters.clear()
    trainer.train()
    assert (counters["stats"]["unique_graphs"], trainer.history.failed_checks) == (0, 0)


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("quack"), reason="needs the flash4 extra")
def test_flex_is_captured_in_a_process_that_has_not_imported_quack(base, monkeypatch):
    monkeypatch.setenv("TORCH_LOGS", "recompiles")
    keys = ["attention.backend=flex", "train.precision=bf16", "train.compile=true", "lora.rank=4"]
    status, _, err = run([*PYTHON, *training(base, *keys, "train.cuda_graphs=true")], {})
    assert status == 0 and "fused matmuls: quack" in err and "SUPPORTED_NODES" not in err, err


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["lora.rank=4", "lora.dropout=0.1"], "dropout"),
        (["train.fast_path=false"], "train.fast_path is false"),
        (["model.name=hybrid"], "linear attention"),
        (["model.name=long"], "LongRoPE"),
    ],
    ids=["dropout", "stock", "hybrid", "longrope"],
)
def test_where_it_is_not_exact_auto_says_why_and_true_is_refused(cli, tokenizer, keys, reason):
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "rope_theta": 1e4}
    rope = factors | {"rope_type": "longrope", "original_max_position_embeddings": 64}
    long = {"rope_parameters": rope, "original_max_position_embeddings": 64, "pad_token_id": 0}
    save_model(tiny_model("phi3", **long), tokenizer, "long")
    save_model(small_model("qwen3_5_text"), tokenizer, "hybrid")
    status, _, err = cli("train", *keys)
    assert status == 2 and "data.share_prefixes" in err and reason in err
    quick = "data.share_prefixes=auto", "train.steps=1", "parity.every=0", "data.eval_fraction=0"
    choices = json.loads(cli("train", *keys, *quick, "--json")[1])["choices"]
    assert not choices["share_prefixes"] and reason in choices["share_prefixes_reason"]


def test_auto_leaves_data_that_shares_little_as_it_is(base, orders):
    plan = make_trainer(base | {"data.share_prefixes": "auto", "data.train": orders}).plan
    assert not plan.share_prefixes and plan.share_prefixes_reason.startswith("only ")


def test_parity_names_a_fault_in_the_trees(cli, monkeypatch):
    lay_out = batch._lay_out

    def counting_once(tree, by_token, *others):
        end = lay_out(tree, by_token, *others)
        by_token[4] = by_token[4].clip(max=1)
        return end

    monkeypatch.setattr(batch, "_lay_out", counting_once)
    status, out, _ = cli("parity", "data.train_on=all")
    assert status == 3 and "Culprit: sharing. Set data.share_prefixes=false." in out
    assert not Path("run").exists()
