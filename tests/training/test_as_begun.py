"""Runs that an earlier version began, which each test imitates by a patch until the run stops."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from finetune.models import multimodal, storage
from finetune.training import job
from finetune.training.stored import open_stored
from tests.models.checkpoints import tiny_checkpoint
from tests.support import curves, save_model, series

KEYS = ("model.name=base", "train.steps=2", "train.weight_decay=0.1", "parity.every=0")
KEYS += ("data.eval_fraction=0", "train.batch_size=2")


@pytest.fixture
def resumed(cli, command, stopped, tokenizer):
    """Train ./old wholly under `patch`, and ./run only for step 1. Gives the resume's log."""

    def run(kind, patch, *keys, **changes):
        save_model(tiny_checkpoint(kind, **changes), tokenizer, "base")
        with pytest.MonkeyPatch.context() as earlier:
            patch(earlier)
            status, _, err = cli("train", *KEYS, *keys, "output=old")
            assert status == 0, err
            stopped(1, *KEYS, *keys)
        assert command("export", "old/checkpoints/step-2", "--to", "exported")[0] == 0
        torch.testing.assert_close(tensors("exported"), tensors("old/model"), atol=0, rtol=0)
        status, _, err = cli("train", *KEYS, *keys)
        assert status == 0, err
        old, new = (series(curves(folder), "train/loss") for folder in ("old", "run"))
        assert new == pytest.approx(old, abs=1e-6)
        return err

    return run


def tensors(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def as_earlier_version(patch, **inputs):
    """Leave out of a run's identity what earlier versions lacked, and change its `inputs`."""
    identify, new_keys = job.identify, ("quantizes_experts", "aux_loss_coefficient")
    patch.setattr(job, "inputs_as_begun", lambda given, _: given._replace(**inputs))
    patch.setattr(
        job, "identify", lambda *a: {k: v for k, v in identify(*a).items() if k not in new_keys}
    )


def test_a_text_only_and_unpacked_run_stays_so(resumed):
    def patch(earlier):
        earlier.setattr("finetune.training.inputs.can_pack", lambda *_: False)
        earlier.setattr("finetune.models.load.auto_class", lambda _: AutoModelForCausalLM)

    log = resumed("llama4", patch)
    assert "each row holds one example" in log and "its result has no towers" in log
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == "llama4_text"


def test_a_trained_tower_returns_to_the_base_s_values(resumed):
    log = resumed("gemma3", lambda p: p.setattr(multimodal, "non_text_weights", lambda _: set()))
    assert "frozen at the base model's values" in log
    base, old, new = map(tensors, ("base", "old/model", "run/model"))
    towers = [name for name in base if "language_model" not in name]
    assert all(torch.equal(base[name], new[name]) for name in towers)
    assert not all(torch.equal(base[name], old[name]) for name in towers)


def test_matrices_that_were_trained_in_fp32_stay_so(resumed):
    def patch(earlier):
        earlier.setattr(storage, "is_look_up", lambda module: type(module) is torch.nn.Embedding)

    log = resumed("gemma3_text", patch, "train.weight_dtype=bf16")
    assert "keeping model.embed_tokens.weight in fp32" in log
    assert tensors("run/model")["model.embed_tokens.weight"].dtype == torch.float32


def test_unquantized_experts_stay_so(resumed):
    keys = "lora.rank=2", "model.quantization=nf4"
    log = resumed("mixtral", lambda p: as_earlier_version(p, quantizes_experts=False), *keys)
    assert "the experts stay unquantized" in log
    for folder in ("old/model", "run/model"):
        model = open_stored(Path(folder)).model
        assert {name for _, name in storage.quantizable(model)} == {"weight"}


def test_what_cannot_go_on_as_it_began_must_be_allowed(cli, stopped, tokenizer):
    save_model(tiny_checkpoint("mixtral", output_router_logits=True), tokenizer, "base")
    keys = (*KEYS, "lora.rank=2", "train.weight_dtype=bf16")
    with pytest.MonkeyPatch.context() as earlier:
        as_earlier_version(earlier)
        stopped(1, *keys)
    status, _, err = cli("train", *keys)
    assert status == 2
    assert "adds the routers' load-balancing loss" in err and "rounds frozen experts" in err
    assert cli("train", *keys, "checkpoint.allow_changes=true")[0] == 0
