"""Opening a run's model or checkpoint after edits, moves, damage and roll-backs."""

import json
import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel

from finetune.artifacts.checkpoint.store import checksum
from finetune.artifacts.export.provenance import read_provenance
from finetune.training.step import StepRunner
from tests.support import ROOT, checkpoints, load_adapted, save_model, tiny_model, weights

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
ASK = "--prompt=a", "--max-new-tokens=4"


@pytest.fixture
def base(base):
    return base | {"parity.every": 0}


@pytest.fixture
def chat(orders):
    shutil.copy(orders, "d.jsonl")
    Path("t.jinja").write_text(TEMPLATE)
    keys = "data.train=d.jsonl", "data.format=chat", "data.chat_template=t.jinja"
    return *keys, "data.special_tokens=<|end|>"


def edit_json(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


def test_a_checkpoint_exports_and_answers_without_its_data_or_template(cli, command, chat):
    assert cli("train", *chat)[0] == 0
    expected = command("generate", "run", *ASK)[1]
    shutil.move("run/checkpoints/step-3", "step-3")
    Path("t.jinja").write_text("edited")
    Path("d.jsonl").unlink()
    assert command("generate", "step-3", *ASK)[:2] == (0, expected)
    assert command("export", "step-3", "--to=out")[0] == 0
    for file in Path("run/model").iterdir():
        assert Path("out", file.name).read_bytes() == file.read_bytes(), file.name
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert "<|end|>" in tokenizer.chat_template
    assert tokenizer.vocab["<|end|>"] in GenerationConfig.from_pretrained("out").eos_token_id


@pytest.fixture
def format_1():
    """Copy the stored checkpoint of format 1, with its paths pointing at this folder."""
    shutil.copytree(ROOT / "tests/artifacts/checkpoint/format-1", ".", dirs_exist_ok=True)
    folder = Path("run/checkpoints/step-3")
    state = folder / "state.json"
    state.write_text(state.read_text().replace("/example", str(Path.cwd())))
    digest = {"state.json": checksum(state)}
    edit_json(folder / "checkpoint.json", lambda m: m | {"xxh3_128": m["xxh3_128"] | digest})
    return folder


def test_a_checkpoint_of_format_1_exports_until_its_data_changes(command, format_1):
    Path("model").rename("moved")
    status, _, err = command("export", format_1, "--to=out")
    assert (status, "--base-model" in err) == (2, True)
    assert command("export", format_1, "--to=out", "--base-model=moved")[0] == 0
    assert read_provenance(Path("out")).step == 3
    data = Path("data.jsonl")
    data.write_text(data.read_text().replace("1", "2"))
    status, _, err = command("export", format_1, "--to=other", "--base-model=moved")
    assert (status, "has changed since the run" in err) == (2, True)
    data.unlink()
    status, _, err = command("generate", format_1, *ASK, "--base-model=moved")
    assert (status, "needs the run's data" in err) == (2, True)


def test_format_1_notices_a_template_edit_that_changes_no_training_token(cli, command, chat):
    assert cli("train", *chat)[0] == 0
    edit_json("run/checkpoints/step-3/checkpoint.json", lambda m: m | {"version": 1})
    edit_json("run/model/finetune.json", lambda saved: saved | {"version": 1})
    assert command("export", "run/checkpoints/step-3", "--to=same")[0] == 0
    Path("t.jinja").write_text("{% if tools %}tools{% endif %}" + TEMPLATE)
    status, _, err = command("export", "run/checkpoints/step-3", "--to=out")
    assert (status, "t.jinja has changed" in err) == (2, True), err
    shutil.rmtree("run/model")
    assert "t.jinja is newer" in command("export", "run", "--to=out")[2]


def test_a_base_that_has_moved_is_named_and_still_compared(cli, command, tiny, tokenizer):
    shutil.copytree(tiny, "base")
    assert cli("train", "model.name=base", "lora.rank=2")[0] == 0
    answers = command("generate", "run", *ASK, "--base")[1]
    assert command("export", "run", "--merge", "--to=before/model")[0] == 0
    Path("base").rename("moved")
    save_model(tiny_model().half(), tokenizer, "other")
    for number, source in enumerate(("run", "run/checkpoints/step-3")):
        merge = "export", source, "--merge", f"--to={number}/model"
        for option, complaint in [
            ((), "Pass --base-model PATH"),
            (("--base-model=other",), "--base-model: the weights of"),
            (("--base-model=./absent",), "--base-model: cannot load"),
        ]:
            status, _, err = command(*merge, *option)
            assert (status, complaint in err) == (2, True), err
        assert command(*merge, "--base-model=moved")[0] == 0
        assert weights(str(number)) == weights("before")
        assert command("generate", source, *ASK, "--base", "--base-model=moved")[1] == answers
    assert command("export", "run", "--to=adapter", "--base-model=moved")[0] == 0
    adapted = load_adapted("moved", "adapter").peft_config["default"]
    assert adapted.base_model_name_or_path == str(Path("moved").absolute())
    assert command("generate", "adapter", *ASK, "--base")[1] == answers
    edit_json("moved/config.json", lambda config: config | {"hidden_act": "relu"})
    status, _, err = command("generate", "run/checkpoints/step-3", *ASK, "--base-model=moved")
    assert (status, "hidden_act" in err) == (2, True)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("kind", ["model", "shards", "adapter"])
def test_a_damaged_model_is_reported_with_the_fix(cli, command, monkeypatch, kind):
    save = PreTrainedModel.save_pretrained
    if kind == "shards":
        monkeypatch.setattr(
            PreTrainedModel,
            "save_pretrained",
            lambda *a, **k: save(*a, **k, max_shard_size="200KB"),
        )
    assert cli("train", f"lora.rank={2 * (kind == 'adapter')}", "output=whole")[0] == 0
    files = sorted(Path("whole/model").glob("*.safetensors"))
    assert (len(files) > 1) == (kind == "shards")
    for version, damage, name in [
        *((version, damage, files[-1].name) for version in (1, 2) for damage in (halve, os.unlink)),
        (2, zero_the_end, files[-1].name),
        (1, halve, "tokenizer.json"),
        (2, os.unlink, "tokenizer.json"),
        (1, os.unlink, "adapter_config.json" if kind == "adapter" else "config.json"),
    ]:
        shutil.copytree("whole", "run")
        if version == 1:
            edit_json("run/model/finetune.json", lambda o: o | {"version": 1, "files": {}})
        damage(Path("run/model", name))
        for arguments in (("export", "run", "--to=out"), ("generate", "run", *ASK)):
            status, _, err = command(*arguments)
            assert (status, f"damaged: {name}" in err) == (2, True), err
            assert "run/checkpoints/step-3 --to DIR" in err
        shutil.rmtree("run")
    assert not Path("out").exists()


def test_the_best_checkpoint_outlives_extensions_without_keep_best(cli, monkeypatch):
    losses = iter([5.0, 3.0, 4.0, 4.1, 4.2, 4.3, 4.4])
    monkeypatch.setattr(StepRunner, "evaluate", lambda *_: {"eval/loss": next(losses)})
    keys = "eval.every=1", "checkpoint.keep=1", "memory.preallocate=false"
    assert cli("train", *keys, "train.steps=2", "checkpoint.keep_best=true")[0] == 0
    for steps in (4, 6):
        assert cli("train", *keys, f"train.steps={steps}", "checkpoint.every=1")[0] == 0
        assert checkpoints() == ["step-1", f"step-{steps}"]


def test_the_best_is_never_taken_from_a_history_that_was_rolled_back(cli, command, monkeypatch):
    losses = iter([5.0, 4.5, 4.4, 4.3, 3.0, 3.5])
    monkeypatch.setattr(StepRunner, "evaluate", lambda *_: {"eval/loss": next(losses)})
    keys = "eval.every=1", "checkpoint.every=1", "checkpoint.keep=9", "memory.preallocate=false"
    assert cli("train", *keys, "train.steps=1")[0] == cli("train", *keys, "train.steps=3")[0] == 0
    shutil.move("run/checkpoints/step-3", "abandoned")
    other = "train.steps=4", "train.lr=5e-3", "checkpoint.allow_changes=true"
    assert cli("train", *keys, *other)[0] == 0
    assert command("export", "run/checkpoints/step-3", "--to=right/model")[0] == 0
    exported = json.loads(command("export", "run", "--best", "--to=best/model", "--json")[1])
    assert (exported["step"], exported["eval_loss"], weights("best")) == (3, 3.0, weights("right"))
    assert Path("run/model-step-3/model.safetensors").read_bytes() != weights("best")
    shutil.rmtree("run/checkpoints/step-3")
    shutil.move("abandoned", "run/checkpoints/step-3")
    exported = json.loads(command("export", "run", "--best", "--to=next", "--json")[1])
    assert (exported["step"], exported["eval_loss"]) == (4, 3.5)
