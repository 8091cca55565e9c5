"""Training on several real CPU processes, under `accelerate launch` or started directly."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from finetune.cli import main
from tests.forks import fork_python
from tests.processes import (
    ON_CPU,
    PYTHON,
    TIMEOUT_S,
    free_port,
    has_stepped_twice,
    launch_ranks,
    run,
    run_forked,
    run_ranks,
    running_command,
    training,
)
from tests.support import (
    MEMORY_OPTIONS,
    PYTHIA,
    assert_same_losses,
    checkpoints,
    curves,
    load_stock,
    read_metrics,
    save_model,
    series,
    tiny_model,
    weights,
)


def succeed(arguments, ranks=2):
    status, out, err = run_ranks(arguments, ranks)
    assert status == 0, err
    return out


def assert_same_run(folder, other, tolerance=1e-4):
    """Assert that two runs have the same curves, and end with models that compute the same."""
    actual, expected = curves(folder), curves(other)
    for key in ("step", "train/lr", "train/tokens"):
        assert series(actual, key) == series(expected, key)
    for key in ("train/loss", "eval/loss", "eval/accuracy"):
        assert series(actual, key) == pytest.approx(series(expected, key), abs=tolerance)
    norms = [series(records, "train/grad_norm") for records in (actual, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)
    ids = torch.arange(2, 50)[None]
    logits = [load_stock(f"{name}/model").cpu()(ids).logits for name in (folder, other)]
    torch.testing.assert_close(*logits, atol=100 * tolerance, rtol=0)


def test_two_processes_match_one_on_real_pythia(cli, base):
    """With three rows a step one rank gets fewer, and in an epoch's last step it gets none."""
    keys = [f"model.name={PYTHIA}", "train.steps=4", "train.lr=1e-4", "train.warmup_steps=2"]
    keys += ["parity.tokens=1"]
    assert cli("train", *keys, "output=one")[0] == 0
    # DDP's launcher and ranks are new interpreters, so that a run is tested up to their exit.
    for strategy, start in (("ddp", run), ("fsdp", run_forked)):
        own = f"distributed.strategy={strategy}", f"output={strategy}", "--json"
        status, out, err = start([*launch_ranks(), *training(base, *keys, *own)])
        assert status == 0, err
        summary = json.loads(out)
        assert (summary["choices"]["processes"], summary["choices"]["strategy"]) == (2, strategy)
        assert (summary["parity"]["checks"], summary["parity"]["failed"]) == (2, 0)
        assert summary["parity"]["worst_grad_cosine"] > 0.9999
        assert_same_run(strategy, "one", 1e-3)


def test_a_run_moves_between_process_counts_and_strategies(cli, stopped, base, tokenizer):
    """No size of this model divides by three, and its lm_head is tied to its embedding."""
    llama = tiny_model("llama", tie_word_embeddings=True)
    base |= {"model.name": save_model(llama, tokenizer, Path("llama")), "train.steps": 6}
    base |= {"eval.prompts": "Note", "eval.max_new_tokens": 5, "eval.every": 1}
    one_step = "train.max_minutes=0.001"
    stopped(1)
    succeed(training(base, one_step, "distributed.strategy=fsdp"), ranks=3)
    assert len(list(Path("run/checkpoints/step-2").glob("weights-*"))) == 3
    succeed(training(base, one_step))
    stopped(4)
    succeed(training(base, "distributed.strategy=fsdp"))
    assert cli("train", "output=one")[0] == 0
    assert_same_run("run", "one")
    assert [r["step"] for r in read_metrics() if r.get("parity/grad_cosine", 0) > 0.9999] == [
        *range(1, 7)
    ]
    assert Path("run/samples.jsonl").read_text() == Path("one/samples.jsonl").read_text()
    model = load_stock("run/model")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_several_processes_resume_bit_for_bit(base, tokenizer, strategy):
    model = save_model(tiny_model(hidden_dropout=0.1), tokenizer, Path("model"))
    keys = [f"model.name={model}", f"distributed.strategy={strategy}", "train.steps=5"]
    keys += ["checkpoint.every=2", "train.precision=bf16", "train.block_precision=fp16"]
    succeed(training(base, *keys, "output=unbroken", "checkpoint.keep=3"))
    shutil.copytree("unbroken/checkpoints/step-2", "run/checkpoints/step-2")
    assert "after step 2" in succeed(training(base, *keys))
    assert (curves(), weights()) == (curves("unbroken"), weights("unbroken"))


@pytest.mark.parametrize(
    ("keys", "strategy"),
    [
        (MEMORY_OPTIONS["qlora"], "ddp"),
        (MEMORY_OPTIONS["together"], "ddp"),
        (("lora.rank=3", "train.optimizer_state=8bit", "memory.offload=all"), "fsdp"),
    ],
)
def test_memory_options_resume_on_two_processes(cli, stopped, base, tokenizer, keys, strategy):
    base["model.name"] = save_model(tiny_model().half(), tokenizer, Path("half"))
    keys = (*keys, "memory.checkpointing=1", "train.steps=4")
    stopped(1, *keys)
    strategy_key = f"distributed.strategy={strategy}"
    summary = json.loads(succeed(training(base, *keys, strategy_key, "--json")))
    assert (summary["parity"]["checks"], summary["parity"]["failed"]) == (3, 0)
    assert cli("train", *keys, "output=one")[0] == 0
    assert_same_losses("run", "one")
    # Each rank saves its shard, but the exported model is rank 0's. They match only if all ranks
    # have rounded alike.
    assert main(["export", "run/checkpoints/step-4", "--to", "joined/model"]) == 0
    assert weights("joined") == weights()


def two_machines(base, *folders):
    port, machines = free_port(), []
    logs = [Path(f"log-{rank}").absolute() for rank in range(len(folders))]
    for rank, folder in enumerate(folders):
        launcher = [
            *launch_ranks(2, port),
            "--num_machines=2",
            f"--machine_rank={rank}",
            "--same_network",
        ]
        command = [*launcher, *training(base, "distributed.strategy=fsdp")]
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "keys.yaml").write_text(Path("keys.yaml").read_text())
        with chdir(folder), logs[rank].open("w") as log:
            machines.append(fork_python(command[1:], ON_CPU, log, log))
    try:
        statuses = [machine.wait(TIMEOUT_S) for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    return [(log.read_text(), status) for log, status in zip(logs, statuses, strict=True)]


def test_two_machines_train_into_a_folder_that_they_share_and_refuse_any_other(cli, base):
    (log, status), (_, other_status) = two_machines(base, ".", ".")
    assert (status, other_status) == (0, 0), log
    assert cli("train", "output=one")[0] == 0
    assert_same_run("run", "one")
    (log, status), _ = two_machines(base, "a", "b")
    assert status and "a file system that all machines share" in log


def test_bad_input_is_reported_once(base):
    status, _, err = run_forked([*launch_ranks(), *training(base, "data.train=none.jsonl")])
    assert (bool(status), err.count("error: data.train: no file at")) == (True, 1)
    assert "finetune/" not in err  # A traceback would name our source files.


def test_the_death_of_one_process_ends_the_others_and_loses_no_checkpoint(cli, base):
    keys = ("train.steps=1000000", "checkpoint.every=1")
    command = [*launch_ranks(), *training(base, *keys)]

    def has_saved():
        return has_stepped_twice() and any(Path("run/checkpoints").glob("step-*[0-9]"))

    with running_command(command, until=has_saved, forked=True) as (launcher, trainers):
        trainers[-1].kill()
        assert launcher.wait(TIMEOUT_S)
    assert "cannot reach the others" in Path("log").read_text()
    status, _, err = cli("train", *keys, "train.max_minutes=0.001")
    assert (status, "resume: from" in err, "damaged" in err) == (0, True, False)
    assert not any(name.endswith("partial") for name in checkpoints())


# Rank 1's gradients are zeroed, so they never reach rank 0.
LOST_GRADIENTS = """
import os, sys
from finetune.cli import main
from finetune.models import CausalLM
forward = CausalLM.forward
def faulty(model, *arguments):
    output = forward(model, *arguments)
    if os.environ["RANK"] == "1" and output.loss.requires_grad:
        output.loss.register_hook(lambda grad: 0 * grad)
    return output
CausalLM.forward = faulty
sys.exit(main(["train", *sys.argv[2:]]))
"""


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_parity_notices_a_fault_in_another_process(base, strategy):
    Path("faulty.py").write_text(LOST_GRADIENTS)
    keys = (f"distributed.strategy={strategy}", "parity.tokens=1", "parity.on_fail=stop")
    _, _, err = run_ranks(["faulty.py", *training(base, *keys)])
    assert "error: step 1: parity failed: the gradient's cosine" in err
    assert json.loads(Path("run/run.json").read_text())["status"] == "parity_failed"


def test_the_parity_command_gives_the_same_metrics_on_a_sharded_model(cli, base):
    keys = ("train.precision=bf16", "parity.min_grad_cosine=1", "--tokens=200", "--json")
    command = ["-m", "finetune", "parity", *training(base, *keys)[1:]]
    sharded = json.loads(run_ranks([*command, "distributed.strategy=fsdp"])[1])
    single = json.loads(cli("parity", *keys)[1])
    for key in ("loss", "reference_loss", "grad_cosine", "grad_norm_ratio"):
        assert sharded[key] == pytest.approx(single[key], abs=1e-4)
        assert sharded["stock"][key] == pytest.approx(single["stock"][key], abs=1e-4)
    assert len(sharded["trials"]) > 1


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("ACCELERATE_USE_DEEPSPEED", "true", "asks for DeepSpeed"), ("WORLD_SIZE", "2", "Start ")],
)
def test_a_launch_that_cannot_be_obeyed_is_refused(base, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    status, _, err = run_forked([*PYTHON, *training(base)])
    assert (status, message in err, "Traceback" in err) == (2, True, False)
