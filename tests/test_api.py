import json
import signal
import threading
from pathlib import Path

import pytest

import finetune
from tests.processes import wait_for
from tests.support import checkpoints, load_stock, read_metrics


def test_a_run_is_interrupted_resumed_prompted_and_exported(base, capsys, command):
    def interrupt():
        wait_for(lambda: Path("run/metrics.jsonl").exists() and read_metrics()[2:])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            finetune.train("neox.yaml", base | {"train.steps": 10**6})
    finally:
        signal.signal(signal.SIGINT, before)
    step = finetune.Run("run").summary["steps"]
    assert checkpoints() == [f"step-{step}"]

    run = finetune.train("neox.yaml", base | {"train.steps": step + 1})
    assert "resume: from" in capsys.readouterr().err
    assert (run.summary["status"], run.metrics()) == ("finished", read_metrics())
    assert run.report.is_file()
    prompt = "--Note:\né\n"
    expected = command("generate", run.model, f"--prompt={prompt}", "--max-new-tokens=5", "--json")
    assert run.generate(prompt, max_new_tokens=5) == json.loads(expected[1])["answer"]
    assert str(load_stock(run.export("out", dtype="bf16"), "auto").dtype) == "torch.bfloat16"


def test_failures_are_raised_with_the_commands_message(base):
    with pytest.raises(finetune.InputError, match=r"unknown key train\.lrr"):
        finetune.train(overrides=base | {"train.lrr": 1})
    with pytest.raises(finetune.InputError, match=r"^argument --temperature: '-1'"):
        finetune.Run("run").generate("a", temperature=-1)
    with pytest.raises(finetune.InputError, match=r"has no whole run\.json"):
        _ = finetune.Run("run").summary


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.generate(5), "prompt cannot be 5"),
        (lambda run: run.generate("a", system=["b"]), "system cannot be"),
        (lambda run: run.generate("a", system="\0"), "NUL"),
        (lambda run: run.generate("a", max_new_tokens=True), "max_new_tokens cannot be True"),
        (lambda run: run.generate("a", temperature="1"), "temperature cannot be"),
        (lambda run: run.generate("a", seed=None), "seed cannot be None"),
        (lambda run: run.generate("a", base_model=3), "base_model cannot be 3"),
        (lambda run: run.generate(["a", None]), r"prompt\[1\] cannot be None"),
        (lambda run: run.generate({"role": "user"}), "prompt cannot be {"),
        (lambda run: run.generate("a", precision=16), "precision cannot be 16"),
        (lambda run: run.evaluate(metric=5), "metric cannot be 5"),
        (lambda run: run.evaluate(metric=lambda answer: 1), "must take the answer and the record"),
        (lambda run: run.evaluate(base="yes"), "base cannot be 'yes'"),
        (lambda run: run.evaluate(max_examples=1.5), "max_examples cannot be 1.5"),
        (lambda run: run.evaluate(5), "data cannot be 5"),
        (lambda run: run.evaluate(["a.jsonl", "b.jsonl"]), "Give one path"),
        (lambda run: run.export("out", ollama=1), "ollama cannot be 1"),
        (lambda run: run.export(None), "to cannot be None"),
        (lambda run: run.export("out", merge="no"), "merge cannot be 'no'"),
        (lambda run: run.export("~nosuchuser/out"), "no such user"),
        (lambda _: finetune.Run(5), "folder cannot be 5"),
        (lambda _: finetune.Run("~nosuchuser"), "no such user"),
        (lambda _: finetune.train({"train.lr": 1}), "config cannot be"),
        (lambda _: finetune.train("~nosuchuser/c.yaml"), "no such user"),
        (lambda _: finetune.train("neox", ["train.lr=1"]), "overrides cannot be"),
        (lambda _: finetune.train("neox", {1: 2}), "a key of overrides cannot be 1"),
    ],
)
def test_an_argument_of_the_wrong_type_is_an_input_error(call, message):
    with pytest.raises(finetune.InputError, match=message):
        call(finetune.Run("run"))


def test_the_summary_of_a_newer_version_is_refused():
    Path("run.json").write_text('{"version": 3, "status": "finished", "summary": {"steps": 1}}')
    with pytest.raises(finetune.InputError, match="newer version"):
        _ = finetune.Run(".").summary
