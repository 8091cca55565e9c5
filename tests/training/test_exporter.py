"""Nothing after the last step can lose the weights."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from transformers import GenerationConfig, PreTrainedModel

from finetune.artifacts.checkpoint import tensors
from finetune.training.samples import SampleGenerator
from finetune.training.step import StepRunner
from tests.support import load_stock, read_metrics, save_model, tiny_model, weights


@pytest.fixture
def base(base):
    return base | {"train.steps": 2, "parity.every": 0, "checkpoint.keep": 0}


def broken(*_, **__):
    raise ValueError("broken")


def full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def in_last_step(during, monkeypatch):
    """Replace a function once the run has reached its last step."""
    return lambda *patch: during(2, lambda _: monkeypatch.setattr(*patch))


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"temperature": 0.9, "top_p": 0.6}, []),
        ({"pad_token_id": -1, "length_penalty": 2.0}, ["lora.rank=2"]),
    ],
)
def test_a_generation_config_that_transformers_will_not_save_is_kept(
    cli, command, tiny, settings, keys
):
    (shutil.copytree(tiny, Path("base")) / "generation_config.json").write_text(
        json.dumps(settings)
    )
    assert cli("train", "model.name=base", *keys)[0] == 0
    assert command("export", "run", "--merge", "--dtype=bf16", "--to=out")[0] == 0
    for folder in ("run/model", "out"):
        saved = GenerationConfig.from_pretrained(folder).to_dict()
        assert (settings | {"eos_token_id": [0]}).items() <= saved.items()


@pytest.mark.parametrize(
    "part",
    [
        "finetune.artifacts.export.companions.make_portable",
        "transformers.PreTrainedTokenizerFast.save_pretrained",
    ],
)
def test_what_would_fail_in_the_last_save_fails_before_step_1(cli, monkeypatch, part):
    monkeypatch.setattr(part, broken)
    status, _, err = cli("train")
    assert (status, "be saved (broken)" in err) == (2, True), err
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("part", "warning"),
    [
        ("finetune.artifacts.export.card.render_card", "the model card was not written"),
        ("finetune.training.job.write_run_report", "the report was not written"),
    ],
)
def test_a_run_finishes_without_its_card_or_its_report(cli, in_last_step, part, warning):
    in_last_step(part, broken)
    status, out, err = cli("train", "--json")
    assert (status, json.loads(out)["status"], warning in err) == (0, "finished", True)
    assert weights()


def test_the_weights_outlive_a_failure_of_the_files_beside_them(cli, in_last_step):
    assert cli("train", "output=whole")[0] == 0
    in_last_step("finetune.artifacts.export.companions.make_portable", broken)
    status, _, err = cli("train")
    assert (status, "Its weights are in" in err, Path("run/model").exists()) == (1, True, False)
    assert Path("run/model-incomplete/model.safetensors").read_bytes() == weights("whole")


def test_a_model_that_transformers_cannot_save_is_saved_without_it(cli, in_last_step, tokenizer):
    save_model(tiny_model("llama", tie_word_embeddings=True), tokenizer, "base")
    assert cli("train", "model.name=base", "output=whole")[0] == 0
    in_last_step(PreTrainedModel, "save_pretrained", broken)
    status, _, err = cli("train", "model.name=base")
    assert (status, "transformers cannot save this model" in err) == (0, True)
    saved, expected = (load_stock(f"{run}/model").state_dict() for run in ("run", "whole"))
    assert all(saved[name].equal(expected[name]) for name in expected)


def test_the_base_may_go_while_the_run_trains(cli, during, tiny):
    (shutil.copytree(tiny, Path("base")) / "tokenizer.model").write_bytes(b"pieces")
    during(2, lambda _: shutil.rmtree("base"))
    assert cli("train", "model.name=base")[0] == 0
    assert Path("run/model/tokenizer.model").read_bytes() == b"pieces"


def test_a_last_checkpoint_that_fails_does_not_cost_the_model(cli, in_last_step):
    in_last_step(tensors, "write_shard", full)
    status, _, err = cli("train", "checkpoint.keep=1")
    assert (status, "the last checkpoint was not saved" in err) == (0, True)
    provenance = json.loads(Path("run/model/finetune.json").read_text())
    assert provenance["eval_loss"]["2"] == read_metrics()[-1]["eval/loss"]


@pytest.mark.parametrize(
    ("owner", "name", "fault", "expected"),
    [
        (StepRunner, "evaluate", broken, 1),
        (SampleGenerator, "samples", broken, 1),
        (StepRunner, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM) or {}, 143),
    ],
)
def test_the_model_is_saved_before_the_last_evaluation(
    cli, command, in_last_step, owner, name, fault, expected
):
    keys = "eval.prompts=a", "eval.max_new_tokens=1"
    assert cli("train", *keys, "output=whole")[0] == 0
    in_last_step(owner, name, fault)
    status, _, err = cli("train", *keys)
    assert (status, "The trained model is in" in err) == (expected, True), err
    assert weights() == weights("whole")
    assert json.loads(command("export", "run", "--to=out", "--json")[1])["eval_loss"] is None


def test_a_model_whose_last_evaluation_is_not_finite_is_not_kept(cli, in_last_step):
    in_last_step(StepRunner, "evaluate", lambda *_: {"eval/loss": float("nan")})
    status, _, err = cli("train")
    assert (status, "diverged" in err, list(Path("run").glob("model*"))) == (1, True, [])
