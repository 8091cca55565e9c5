import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from tests.support import (
    DEVICE,
    MEMORY_OPTIONS,
    checkpoints,
    load_adapted,
    load_stock,
    read_metrics,
    save_model,
    series,
    snapshot,
    tiny_model,
    weights,
)


@pytest.fixture
def export(command):
    return partial(command, "export")


def logits(model):
    return model(torch.arange(2, 40, device=DEVICE)[None]).logits.detach()


@pytest.mark.parametrize("source", ["run", "run/model", "run/checkpoints/step-3"])
def test_a_merged_model_is_the_adapter_on_the_base_in_fp32(
    cli, export, tokenizer, tmp_path, source
):
    base = save_model(tiny_model().bfloat16(), tokenizer, tmp_path / "base")
    assert cli("train", f"model.name={base}", "lora.rank=4", "train.lr=1e-4")[0] == 0
    before = snapshot()
    status, out, err = export(source, "--to", "new/merged", "--merge", "--json")
    assert (status, json.loads(out)["kind"], snapshot()) == (0, "merged model", before), err
    assert {w.dtype for w in load_file("new/merged/model.safetensors").values()} == {torch.float32}
    expected = logits(load_adapted(base, "run/model"))
    assert (logits(load_stock("new/merged", "auto")) - expected).abs().max() < 1e-5
    assert (logits(load_stock(base)) - expected).abs().max() > 1e-3
    assert cli("train", "model.name=new/merged", "output=next", "train.steps=1")[0] == 0


@pytest.mark.parametrize(
    "keys", [("data.special_tokens=<new>",), MEMORY_OPTIONS["qlora"], MEMORY_OPTIONS["together"]]
)
def test_the_last_checkpoint_exports_as_the_runs_own_result(cli, export, keys):
    assert cli("train", *keys)[0] == 0
    assert export("run/checkpoints/step-3", "--to", "last/model")[0] == 0
    assert export("run", "--to", "copy/model")[0] == 0
    assert weights("last") == weights("copy") == weights()
    assert Path("last/model/README.md").read_text() == Path("run/model/README.md").read_text()
    names = [{path.name for path in Path(top, "model").iterdir()} for top in ("last", "run")]
    assert names[0] == names[1]


def test_an_unfinished_run_exports_its_newest_intact_checkpoint(cli, stopped, export):
    stopped(2, "checkpoint.every=1")
    Path("run/checkpoints/step-2/weights-0.safetensors").write_bytes(b"torn")
    status, out, err = export("run", "--to", "out", "--merge")
    assert (status, "step-1" in out, "nothing to merge" in err) == (0, True, True)
    status, _, err = export("run/checkpoints/step-2", "--to", "other")
    assert (status, "fails its checksum" in err, Path("other").exists()) == (2, True, False)


def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(cli, export, tiny, tokenizer):
    shutil.copytree(tiny, "base")
    assert cli("train", "model.name=base", "lora.rank=4")[0] == 0
    before = snapshot(".")
    for arguments, message in [
        (["absent", "--to", "out"], "is not a folder"),
        (["base", "--to", "out"], "holds no run"),
        (["run", "--to", "base"], "already holds something"),
        (["run", "--to", "base.yaml"], "already holds something"),
        (["run", "--to", "run/model/inner"], "inside what it would copy"),
        (["run", "--to", "out", "lora.rank=1"], "no config keys"),
        (["run"], "Add --to DIR"),
        (["run", "--to", "out", "--public"], "Add --push"),
        (["run/model", "--to", "out", "--best"], "has no metrics.jsonl"),
    ]:
        status, _, err = export(*arguments)
        assert (status, message in err) == (2, True), err
    assert snapshot(".") == before
    save_model(tiny_model().half(), tokenizer, "base")
    status, _, err = export("run", "--to", "out", "--merge")
    assert (status, "have changed since the run" in err, Path("out").exists()) == (2, True, False)


@pytest.fixture
def overfitting(monkeypatch):
    """Make the held-out loss lowest at step 2, and return the overrides for such a run."""
    from finetune.training.step import StepRunner

    losses = iter([5.0, 4.0, 3.0, 3.5, 3.7, 3.6, 3.9])
    monkeypatch.setattr(StepRunner, "evaluate", lambda *_: {"eval/loss": next(losses)})
    return "train.steps=6", "eval.every=1", "train.schedule=constant"


def test_the_best_step_is_kept_through_a_resume_and_exported(cli, stopped, export, overfitting):
    keys = *overfitting, "checkpoint.keep_best=true", "checkpoint.keep=1"
    stopped(4, *keys)
    assert cli("train", *keys)[0] == 0
    assert checkpoints() == ["step-2", "step-6"]
    status, out, err = export("run", "--best", "--to", "best/model", "--json")
    assert (status, json.loads(out)["step"], json.loads(out)["eval_loss"]) == (0, 2, 3.0), err
    assert "warning" not in err
    assert "3.0000 at step 2" in Path("best/model/README.md").read_text()
    short = "train.steps=2", "train.schedule=constant", "data.eval_fraction=0.2", "output=short"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.training.step.StepRunner.evaluate", lambda *_: {"eval/loss": 1.0})
        assert cli("train", *short)[0] == 0
    assert weights("best") == weights("short")


def test_a_better_step_that_was_not_kept_is_named(cli, export, overfitting):
    assert cli("train", *overfitting, "checkpoint.every=1")[0] == 0
    status, out, err = export("run", "--best", "--to", "out")
    assert (status, "step-5" in out) == (0, True)
    assert "warning: --best: the loss was lower, 3.0000, at step 2, which was not kept" in err


def test_the_best_step_needs_held_out_data(cli, export):
    status, _, err = cli("train", "data.eval_fraction=0", "checkpoint.keep_best=true")
    assert (status, "keep_best needs held-out data" in err) == (2, True)
    assert cli("train", "data.eval_fraction=0")[0] == 0
    status, _, err = export("run", "--best", "--to", "out")
    assert (status, "has a held-out loss" in err) == (2, True)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_keeps_updates_of_less_than_half_an_ulp(cli, export, tokenizer, name, dtype):
    base = save_model(tiny_model().to(dtype), tokenizer, "base")
    assert cli("train", "model.name=base", f"train.lr={torch.finfo(dtype).eps / 1000}")[0] == 0
    assert export("run", "--to", "out", "--dtype", name)[0] == 0
    assert {w.dtype for w in load_file("out/model.safetensors").values()} == {dtype}
    assert load_stock("out", "auto").dtype == dtype
    start, trained, saved = (
        load_stock(folder).gpt_neox.layers[0].mlp.dense_h_to_4h.weight
        for folder in (base, "run/model", "out")
    )
    change = (trained - start) * (start.abs() > 0.05)
    assert ((saved - start) * change).sum().item() == pytest.approx(
        change.square().sum().item(), rel=0.2
    )
    assert (saved - trained).abs().max() <= torch.finfo(dtype).eps * trained.abs().max()


def test_weights_past_fp16_s_range_are_refused(cli, export, tokenizer):
    model = tiny_model()
    model.get_input_embeddings().weight.data[1] = 1e6
    save_model(model, tokenizer, "base")
    assert cli("train", "model.name=base")[0] == 0
    status, _, err = export("run", "--to", "out", "--dtype", "fp16")
    assert (status, "too large for fp16" in err, Path("out").exists()) == (2, True, False)


def test_an_exported_adapter_merges_without_its_run(cli, export, tiny):
    assert cli("train", "lora.rank=4")[0] == 0
    assert export("run", "--to", "adapter", "--dtype", "fp16")[0] == 0
    stored = load_file("adapter/adapter_model.safetensors")
    assert {weight.dtype for weight in stored.values()} == {torch.float16}
    shutil.rmtree("run")
    assert export("adapter", "--to", "merged", "--merge")[0] == 0
    expected = logits(load_adapted(tiny, "adapter"))
    assert (logits(load_stock("merged", "auto")) - expected).abs().max() < 1e-5


def test_the_card_has_the_run_s_figures_and_no_folder_or_markup_of_the_user_s(cli, orders, tiny):
    shutil.copy(orders, "a|b <i>_x_.jsonl")
    assert cli("train", f"data.train={Path('a|b <i>_x_.jsonl').absolute()}")[0] == 0
    card = ModelCard.load("run/model/README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert r"a\|b \<i\>\_x\_.jsonl: 24 examples" in card.text
    assert f"{series(read_metrics(), 'eval/loss')[-1]:.4f} at step 3" in card.text
    assert "passed all 2 checks" in card.text and "train.lr: 0.001" in card.text
    assert tiny.name in card.text
    assert str(tiny.parent) not in card.text and str(Path.cwd()) not in card.text


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"version": 1}', "is damaged"), ('{"version": 3}', "newer version")],
)
def test_a_finetune_json_that_cannot_be_read_is_named(export, tiny, content, message):
    (shutil.copytree(tiny, Path("model")) / "finetune.json").write_text(content)
    status, _, err = export("model", "--to", "out")
    assert (status, "finetune.json" in err, message in err) == (2, True, True)
