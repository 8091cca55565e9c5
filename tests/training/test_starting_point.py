"""`model.name` may be a run or an adapter, which is then trained further."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import constants
from safetensors.torch import load

import finetune
from finetune.artifacts.export.card import render_card
from finetune.artifacts.export.provenance import describe_provenance, read_provenance
from finetune.artifacts.history import History
from finetune.training.inputs import load_inputs
from tests.models.lora.adapters import END, START, TIED, chatml_run, load_with_peft
from tests.processes import run_ranks, training
from tests.support import (
    curves,
    make_config,
    make_trainer,
    save_model,
    series,
    snapshot,
    stock_loss,
    tiny_model,
    weights,
)

FURTHER = ("model.name=first", "train.steps=2")


@pytest.fixture
def first(cli, base, tokenizer):
    """Train ./first on chats. The `base` config is left without the keys that describe it."""

    def train(*keys, kind="llama", markers="new", **changes):
        base.update(chatml_run(tokenizer, kind, markers, **changes))
        base.update({"train.steps": 2, "train.lr": 1e-2, "parity.every": 0, "data.max_length": 96})
        status, _, err = cli("train", "output=first", *keys)
        assert status == 0, err
        del base["lora.rank"]
        base.pop("data.special_tokens", None)

    return train


def held_out(folder):
    return series(curves(folder), "eval/loss")


@pytest.mark.parametrize(
    ("keys", "model"),
    [
        (["lora.also_train=[lm_head, layers.0.attention]"], {"kind": "gpt_neox"}),
        (["lora.also_train=embed_tokens"], TIED | {"dtype": torch.bfloat16}),
        (["lora.rank=0"], {}),
    ],
)
def test_a_run_starts_where_the_first_ended(cli, first, keys, model):
    first(*keys, **model)
    status, out, err = cli("train", *FURTHER, "train.steps=1", "parity.every=1", "--json")
    assert status == 0, err
    assert held_out("run")[0] == pytest.approx(held_out("first")[-1], abs=1e-5)
    assert json.loads(out)["parity"]["failed"] == 0
    before, after = load(weights("first")), load(weights())
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[name], after[name]) for name in before if "lora_" in name)


@pytest.mark.parametrize("markers", ["new", "spare"])
def test_the_result_needs_only_the_original_base(cli, command, base, first, markers):
    """GPT-J's LM head has a frozen bias, whose entries for new tokens are in no checkpoint."""
    first(kind="gptj", markers=markers)
    assert cli("train", *FURTHER, "data.special_tokens=<more>")[0] == 0
    shutil.rmtree("first")
    saved = read_provenance(Path("run/model"))
    assert saved.base.name == str(base["model.name"])
    assert (saved.began_from.name, saved.began_from.step) == ("first/model", 2)
    assert "first/model, at step 2 of sft on chats.jsonl" in Path("run/model/README.md").read_text()
    assert END in json.loads(Path("run/model/generation_config.json").read_text())["eos_token_id"]
    assert command("export", "run/checkpoints/step-2", "--to", "step/model")[0] == 0
    assert weights("step") == weights()
    assert command("export", "run", "--merge", "--to", "merged")[0] == 0
    assert command("generate", "run", "--prompt", "Hi", "--max-new-tokens", 2)[0] == 0
    inputs = load_inputs(make_config(base | {"model.name": "merged"}))
    assert inputs.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<more>"]) == [START, END + 1]
    loss = stock_loss(load_with_peft("run/model"), [inputs.corpus.eval.examples]).item()
    assert loss == pytest.approx(held_out("run")[-1], abs=1e-5)


def test_a_resume_is_exact_and_refuses_another_adapter(cli, command, first, stopped):
    first(kind="gpt_neox")
    assert cli("train", *FURTHER, "output=unbroken")[0] == 0
    stopped(1, *FURTHER)
    shutil.copytree("first", "moved")
    for keys in (["model.name=unbroken"], ["model.name=base", "lora.rank=4", "lora.alpha=8"]):
        status, _, err = cli("train", *FURTHER, *keys, "data.train=chats.jsonl")
        assert (status, "the adapter that it starts from has changed" in err) == (2, True), err
    assert cli("train", *FURTHER, "model.name=moved")[0] == 0
    assert (curves(), weights()) == (curves("unbroken"), weights("unbroken"))
    assert "already finished" in command("train", "--config", "run/config.yaml")[2]
    assert read_provenance(Path("run/model")).began_from.name == "moved/model"


def test_what_contradicts_the_first_run_is_refused_before_any_work(cli, first, tokenizer):
    first("lora.targets=[q_proj, v_proj]", "lora.also_train=norm")
    shutil.copytree("first/checkpoints", "unfinished/checkpoints")
    before = snapshot("first")
    for keys, *messages in [
        ("lora.rank=8", "lora.rank: the config has 8", "--merge --to DIR", "a new adapter"),
        ("lora.rank=0", "lora.rank: the config has 0", "for full training"),
        ("lora.alpha=4", "lora.alpha:", "has 8"),
        ("lora.targets=q_proj", "lora.targets:", '["q_proj", "v_proj"]'),
        ("lora.also_train=lm_head", "lora.also_train:"),
        ("model.quantization=nf4", "model.quantization:"),
        ("model.adapter=first", "Give only one"),
        ("model.name=base model.adapter=base", "found no LoRA adapter"),
        ("model.name=first/checkpoints/step-2", "is a checkpoint", "finetune export"),
        ("model.name=unfinished", "has only checkpoints", "finetune export"),
        ("output=first", "which this run starts from"),
        ("output=first/next", "which this run starts from"),
        ("model.name=first/model output=first/next", "which this run starts from"),
    ]:
        status, _, err = cli("train", *FURTHER, *keys.split())
        assert (status, all(message in err for message in messages)) == (2, True), err
    assert cli("compare", *FURTHER, "output=first/next")[0] == 2
    assert (snapshot("first"), Path("run").exists()) == (before, False)
    same = ("lora.rank=4", "lora.targets=[self_attn.v_proj, q_proj]", "lora.also_train=model.norm")
    assert cli("plan", *FURTHER, *same)[0] == 0

    Path("base").rename("moved")
    status, _, err = cli("train", *FURTHER)
    assert (status, "no longer in" in err, "--base-model PATH" in err) == (2, True, True)
    save_model(tiny_model("llama", initializer_range=0.1), tokenizer, "wrong")
    status, _, err = cli("train", *FURTHER, "--base-model", "wrong")
    assert (status, "differ from those that the adapter" in err) == (2, True), err
    assert cli("train", *FURTHER, "--base-model", "moved")[0] == 0
    assert read_provenance(Path("run/model")).base.name == str(Path("moved").absolute())


def test_the_other_commands_take_it(cli, command, base, first, monkeypatch):
    first("model.quantization=nf4", "lora.alpha=3")

    def report(*arguments):
        status, out, err = cli(*arguments, *FURTHER, "--json")
        assert status == 0, err
        return json.loads(out)

    plan = report("plan")
    assert 0 < plan["trained_weights"] < plan["weights"] / 10
    assert "<|im_end|>" in report("data")["stop_tokens"]
    assert report("parity", "--tokens", 32)["passed"]
    monkeypatch.setattr("finetune.cli.compare.in_new_process", lambda work, config: work(config))
    assert report("compare", "parity.max_loss_delta=10")["passed"]
    assert not read_provenance(Path("run/fp32/model")).trained_in_nf4
    assert held_out("run/fast")[0] == pytest.approx(held_out("first")[-1], abs=1e-5)
    assert command("init", "--model", "first", "--data", base["data.train"])[0] == 0
    written = yaml.safe_load(Path("finetune.yaml").read_text())
    assert (written["model"]["adapter"], written["lora"]["rank"]) == ("first/model", 4)
    assert command("plan", "--config", "finetune.yaml")[0] == 0

    monkeypatch.setattr("finetune.api._run_command", lambda *line, **_: command(*line))
    Path("base").rename("moved")
    run = finetune.train(None, base | {"model.name": "first", "output": "api"}, base_model="moved")
    assert held_out(run.folder)[0] == pytest.approx(held_out("first")[-1], abs=1e-5)


def test_an_adapter_on_the_hub(cli, first, monkeypatch):
    first()
    repository, commit = Path("hub/models--someone--adapter"), "0" * 40
    shutil.copytree("first/model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    status, _, err = cli("train", "model.name=someone/adapter")
    assert status == 0, err
    assert held_out("run")[0] == pytest.approx(held_out("first")[-1], abs=1e-5)
    assert read_provenance(Path("run/model")).began_from.name == "someone/adapter"


def test_two_processes_start_from_the_weights_that_only_one_has_read(base, first):
    first("lora.also_train=[k_proj, norm]", dtype=torch.bfloat16)
    keys = (*FURTHER, "train.steps=1", "distributed.strategy=fsdp", "checkpoint.keep=0")
    status, _, err = run_ranks(training(base, *keys))
    assert status == 0, err
    assert held_out("run")[0] == pytest.approx(held_out("first")[-1], abs=1e-5)


def test_provenance_records_only_the_settings_of_its_objective(base, tmp_path):
    plan, data = make_trainer(base).plan, load_inputs(make_config(base)).data
    origin = {"name": "owner/model", "dtype": "fp32", "digest": ""}
    for keys, sections, sentence in [
        ({}, set(), "full fine-tune of owner/model. The base"),
        ({"train.objective": "dpo"}, {"preference"}, "trained with DPO."),
        (
            {"train.objective": "distill", "distill.teacher": tmp_path / "large"},
            {"distill"},
            "distillation from large.",
        ),
    ]:
        saved = describe_provenance(make_config(base | keys), origin, data, plan, History())
        assert {key.split(".")[0] for key in saved.settings} & {"preference", "distill"} == sections
        assert sentence in render_card(saved)
        assert str(tmp_path) not in saved.model_dump_json()
