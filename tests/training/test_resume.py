import json
import math
import shutil
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from finetune.artifacts.checkpoint.store import Checkpoint, TrainState
from finetune.artifacts.history import History
from finetune.optim.loss_scale import LossScale
from finetune.training import checkpoint_manager
from finetune.training.resume import prefer_previous_backend
from finetune.training.step import StepRunner
from tests.processes import run
from tests.support import (
    COMPILED_FP16,
    PYTHIA,
    ROOT,
    assert_as_unbroken,
    assert_same_losses,
    checkpoints,
    curves,
    make_config,
    read_metrics,
    save_model,
    series,
    snapshot,
    spoil_gradients,
    tiny_model,
    wandb_history,
    weights,
)


@pytest.fixture
def base(base):
    """Train for over three epochs, each of which ends in a short step."""
    return base | {"train.steps": 10, "train.warmup_steps": 2, "train.weight_decay": 0.1}


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (PYTHIA, ["attention.backend=auto", "data.max_length=128", "train.steps=6"]),
        ({"hidden_dropout": 0.1, "attention_dropout": 0.1}, ["train.micro_batch_size=2"]),
        ({}, ["train.precision=bf16", "train.block_precision=fp16", "data.special_tokens=[<a>]"]),
        ({"model_type": "llama", "tie_word_embeddings": True}, []),
    ],
    ids=["pythia", "dropout", "fp16-blocks", "tied-llama"],
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(cli, stopped, tokenizer, model, keys):
    name = model if model == PYTHIA else save_model(tiny_model(**model), tokenizer, Path("model"))
    for step in (2, 3, 5):
        stopped(step, f"model.name={name}", *keys)
    assert_as_unbroken(cli, f"model.name={name}", *keys)
    summary = json.loads(Path("run/run.json").read_text())["summary"]
    assert summary["resumes"] == ["after step 2", "after step 3", "after step 5"]
    assert (
        summary["tokens"] == json.loads(Path("unbroken/run.json").read_text())["summary"]["tokens"]
    )


def test_random_kills_end_on_the_unbroken_weights(tokenizer):
    model = save_model(tiny_model(hidden_dropout=0.1), tokenizer, Path("model").absolute())
    status, out, err = run(
        [sys.executable, ROOT / "benchmarks/faults.py", "--runs=5", f"model.name={model}"]
    )
    assert (status, "5 of 5 runs ended" in out) == (0, True), out + err


def test_the_loss_scale_and_a_skipped_step_carry_over(cli, stopped, during):
    def disturb():
        hooks = []
        during(1, lambda trainer: hooks.append(spoil_gradients(trainer)))
        during(2, lambda _: hooks.pop().remove())
        during(3, lambda trainer: setattr(trainer.runner, "loss_scale", LossScale(2**-9, 497)))

    keys = ("train.precision=bf16", "train.block_precision=fp16", "parity.every=0")
    disturb()
    stopped(4, *keys)
    assert cli("train", *keys)[0] == 0
    disturb()
    assert cli("train", *keys, "output=unbroken")[0] == 0
    assert (curves(), weights()) == (curves("unbroken"), weights("unbroken"))
    state = json.loads(Path("run/checkpoints/step-10/state.json").read_text())
    assert state["loss_scale"] == {"value": 2**-8, "clean_steps": 5}


@pytest.mark.parametrize("step", [0, 4, 10])
def test_an_evaluation_that_a_stop_interrupted_is_repeated_on_resume(cli, monkeypatch, step):
    keys, evaluate, calls = ("eval.every=4", "wandb.mode=offline"), StepRunner.evaluate, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == [0, 4, 8, 10].index(step) + 1:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments)

    monkeypatch.setattr(StepRunner, "evaluate", interrupted)
    assert cli("train", *keys, "memory.preallocate=false")[0] == 143
    assert "eval/loss" not in read_metrics()[-1]
    if not step:
        shutil.rmtree("run/wandb")  # with nothing to resume, the next is a run of its own
    assert_as_unbroken(cli, *keys)
    assert wandb_history("run") == read_metrics()


def test_another_micro_batch_sees_the_same_batches(cli, stopped):
    stopped(4)
    status, _, err = cli("train", "train.micro_batch_size=3")
    assert (status, 'train.micro_batch_size was "auto" and is now 3' in err) == (0, True)
    assert cli("train", "output=unbroken")[0] == 0
    for actual, expected in zip(curves(), curves("unbroken"), strict=True):
        assert actual == pytest.approx(expected, rel=1e-4)


def test_the_checkpoint_alone_resumes_elsewhere_from_moved_files(cli, stopped, base):
    stopped(4, "output=first")
    shutil.copytree("first/checkpoints", "run/checkpoints")
    model, data = (
        shutil.copytree(base["model.name"], "m"),
        shutil.copy(base["data.train"], "d.jsonl"),
    )
    assert_as_unbroken(cli, f"model.name={model}", f"data.train={data}")
    assert json.loads(Path("run/run.json").read_text())["summary"]["resumes"]


def test_steps_after_the_checkpoint_are_logged_once_whatever_the_crash_left(cli, stopped):
    stopped(5, "checkpoint.every=2")
    Path("run/checkpoints/step-5").rename("run/checkpoints/step-5.partial")
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 6, "tra\0\0\0')
    assert_as_unbroken(cli, "checkpoint.every=2")
    assert checkpoints() == ["step-10", "step-8"]


def test_more_steps_extend_a_finished_run_and_keep_its_model(cli):
    constant = "train.schedule=constant", "eval.every=4"
    assert cli("train", *constant, "train.steps=4")[0] == 0
    earlier = weights()
    assert_as_unbroken(cli, *constant)
    assert Path("run/model-step-4/model.safetensors").read_bytes() == earlier


def test_a_finished_run_stays_as_it_is_under_settings_that_change_no_result(cli):
    assert cli("train")[0] == 0
    before = snapshot()
    status, _, err = cli("train", "train.micro_batch_size=2")
    assert (status, snapshot()) == (0, before)
    assert "already finished" in err and "has no effect now" in err


def test_a_lost_model_is_written_again_from_the_last_checkpoint(cli):
    assert cli("train")[0] == 0
    before = weights(), read_metrics()
    shutil.rmtree("run/model")
    assert cli("train")[0] == 0
    assert (weights(), read_metrics()) == before


def edit_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["gpt_neox.final_layer_norm.bias"][0] += 1e-3
    save_file(tensors, folder / "model.safetensors")


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: edit_weights(Path("m")), "the model has changed: its weights differ"),
        (lambda: edit("m/config.json", '"gelu"', '"relu"'), 'hidden_act was "gelu" and is now'),
        (lambda: edit("d.jsonl", "1", "2"), "d.jsonl gives other tokens"),
        ("data.max_length=200", "data.max_length was 256 and is now 200"),
        ("data.eval_fraction=0.3", "data.eval_fraction was 0.2 and is now 0.3"),
        ("train.batch_size=2", "train.batch_size was 3 and is now 2"),
        ("train.seed=1", "train.seed was 0 and is now 1"),
        ("train.lr=0.5", "train.lr was 0.001 and is now 0.5"),
        ("train.precision=bf16", 'train.precision was "fp32" and is now "bf16"'),
        ("train.steps=1", "steps, and this one has 1|this run ends at 1"),
    ],
)
def test_another_run_is_refused_with_the_difference(cli, stopped, base, finished, change, message):
    shutil.copytree(base["model.name"], "m")
    shutil.copy(base["data.train"], "d.jsonl")
    keys = ["model.name=m", "data.train=d.jsonl", "train.steps=3", "parity.every=0"]
    cli("train", *keys) if finished else stopped(2, *keys)
    before = snapshot()
    change() if callable(change) else keys.append(change)
    status, _, err = cli("train", *keys)
    assert (status, snapshot()) == (2, before)
    assert any(wording in err.rpartition("error: ")[2] for wording in message.split("|"))


def test_a_setting_of_a_later_version_is_named(cli, stopped):
    stopped(2)
    edit("run/run.json", '"shuffle"', '"novelty": 1, "shuffle"')
    status, _, err = cli("train")
    assert (status, "lacks (train.novelty). Upgrade finetune" in err) == (2, True)


def test_a_damaged_record_of_the_run_can_be_removed(cli, stopped):
    stopped(2)
    Path("run/run.json").write_text("")
    status, _, err = cli("train")
    assert (status, "Remove that file" in err) == (2, True)
    Path("run/run.json").unlink()
    assert "after step 2" in cli("train")[1]


def test_a_run_that_was_not_centred_cannot_go_on_as_if_it_were(cli, stopped):
    stopped(2, "train.fast_path=false")
    status, _, err = cli("train", "checkpoint.allow_changes=true")
    assert (status, "not centred" in err) == (2, True)


def test_divergence_keeps_the_last_good_checkpoint_and_a_lower_rate_goes_on(cli, during):
    keys = ("train.steps=30", "checkpoint.every=2", "checkpoint.keep=1", "parity.every=0")
    during(6, spoil_gradients)
    status, _, err = cli("train", *keys)
    assert (status, checkpoints(), Path("run/model").exists()) == (1, ["step-4"], False)
    assert "step 17: the run has diverged" in err and "after step 4" in err
    assert cli("train", *keys, "train.lr=1e-4", "checkpoint.allow_changes=true")[0] == 0
    rates = series(read_metrics(), "train/lr")
    assert (len(rates), rates[1], rates[4] < 1e-4) == (30, 1e-3, True)


def test_a_checkpoint_replaces_the_one_before_only_after_a_finite_step(cli, during):
    during(5, spoil_gradients)
    keys = ("train.steps=30", "checkpoint.every=2", "checkpoint.keep=1", "parity.every=0")
    assert (cli("train", *keys)[0], checkpoints()) == (1, ["step-2", "step-4"])


@pytest.mark.parametrize(
    "value", [math.inf, math.nan, pytest.param(math.nan, marks=pytest.mark.gpu)]
)
def test_weights_that_are_not_finite_are_never_saved(cli, during, value):
    def spoil_an_unused_row(trainer):
        trainer.runner.model.model.get_input_embeddings().weight.data[1, 0] = value

    during(3, spoil_an_unused_row)
    status, _, err = cli("train", "checkpoint.every=2", "parity.every=0")
    assert (status, checkpoints(), "weights are not finite" in err) == (1, ["step-2"], True)


def test_a_run_that_parity_stopped_goes_on_from_the_step_before(cli, during):
    def tighten(trainer):
        limits = trainer.config.parity.model_copy(update={"max_layer_error": 0})
        trainer.config = trainer.config.model_copy(update={"parity": limits})

    keys = ("parity.every=4", "parity.on_fail=stop")
    during(2, tighten)
    assert (cli("train", *keys)[0], checkpoints()) == (3, ["step-3"])
    assert_as_unbroken(cli, *keys)
    assert Path("run/model-step-3").exists()


def test_a_time_limit_saves_and_every_start_gets_further(cli):
    keys = ("train.steps=3", "train.max_minutes=0.001")
    summaries = [json.loads(cli("train", *keys, "--json")[1]) for _ in range(4)]
    assert [(s["status"], s["steps"]) for s in summaries[:2]] == [("stopped", 1), ("stopped", 2)]
    assert "model" not in summaries[0] and summaries[-1]["status"] == "finished"
    assert_as_unbroken(cli, "train.steps=3", "train.max_minutes=60")
    assert cli("train", *keys, "checkpoint.keep=0", "output=other")[0] == 2


def test_auto_saves_by_the_clock(cli, during, monkeypatch):
    during(4, lambda _: monkeypatch.setattr(checkpoint_manager, "AUTO_INTERVAL_S", 1e-9))
    during(5, lambda _: monkeypatch.setattr(checkpoint_manager, "AUTO_INTERVAL_S", 1e9))
    monkeypatch.setattr(checkpoint_manager, "AUTO_WRITES_APART", 0)
    assert (cli("train")[0], checkpoints()) == (0, ["step-10", "step-4"])


def test_with_no_checkpoints_kept_a_run_cannot_be_extended(cli, stopped):
    assert "No checkpoint was saved" in stopped(2, "checkpoint.keep=0")
    assert cli("train", "checkpoint.keep=0")[0] == 0
    assert not Path("run/checkpoints").exists()
    status, _, err = cli("train", "checkpoint.keep=0", "train.steps=11")
    assert (status, "no whole checkpoint to extend" in err) == (2, True)


def test_a_start_waits_for_a_run_that_is_saving(cli, stopped, caplog):
    stopped(2)
    lock = FileLock("run/.lock", thread_local=False)
    lock.acquire()
    Path("run/.stopping").touch()
    caplog.handler.addFilter(
        lambda record: "waiting for" in record.msg and threading.Timer(0.2, lock.release).start()
    )
    try:
        assert (cli("train")[0], lock.is_locked) == (0, False)
    finally:
        caplog.handler.filters.clear()


def test_auto_keeps_the_backend_that_it_took_although_another_was_a_little_faster(base):
    config = make_config(base | {"attention.backend": "auto"})
    times = {"cudnn": 1.02, "flash": 1.0, "flex": 1.5}
    trials = [{"backend": name, "milliseconds": ms, "failure": None} for name, ms in times.items()]
    plan = SimpleNamespace(device="GPU", attention="cudnn", attention_trials=trials)
    state = TrainState(config.model_dump(), {}, plan, None, LossScale(), History())
    resumed = prefer_previous_backend(config, Checkpoint(Path(), 1, state), "GPU")
    assert resumed.attention.backend == ["cudnn", "flash", "flex", "sdpa", "eager"]


def test_a_run_that_began_with_its_mlps_in_bf16_keeps_them_so(cli, stopped, monkeypatch):
    keys = "train.precision=bf16", "train.steps=2", "parity.every=0"
    monkeypatch.setattr("finetune.models.precision.MAX_ATTENTION_ERROR", 0)
    monkeypatch.setattr("finetune.models.precision.MAX_MLP_ERROR", 1)
    stopped(1, *keys)
    monkeypatch.setattr("finetune.models.precision.MAX_MLP_ERROR", 0)
    assert "block precision: fp16-attention, as when the run began" in cli("train", *keys)[2]
    assert "block precision: fp16, " in cli("train", *keys, "output=new")[2]


@pytest.mark.gpu
def test_a_compiled_gpu_run_follows_the_unbroken_curve(cli, stopped):
    keys = (*COMPILED_FP16, "train.steps=10", "attention.backend=auto", "checkpoint.every=2")
    stopped(5, *keys)
    first = json.loads(Path("run/run.json").read_text())["summary"]["choices"]["attention"]
    shutil.rmtree("run/checkpoints/step-5")  # step 4 was written in the background
    summary = json.loads(cli("train", *keys, "--json")[1])
    assert (summary["choices"]["attention"], summary["parity"]["failed"]) == (first, 0)
    assert cli("train", *keys, f"attention.backend={first}", "output=unbroken")[0] == 0
    assert_same_losses("run", "unbroken")
