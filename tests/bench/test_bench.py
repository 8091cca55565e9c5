import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from finetune.artifacts.ownership import is_foreign
from finetune.bench.tables import render
from finetune.cli import main
from tests.support import save_model, tiny_model

QUICK = ["train.batch_size=2", "train.compile=false", "train.steps=3", "attention.backend=sdpa"]
SMALL = ["--shape=pythia-14m", "data.max_length=64", *QUICK]


def bench(capfd, *arguments):
    assert main(["bench", *arguments, "train.lr=1e-3", "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_ours_and_the_peers_train_the_same_model_on_the_same_batches(capfd):
    report = bench(capfd, *SMALL, "--lengths=mixed", "--peers=sdpa,eager", "--attention=32,64")
    ours, *peers = report["results"].values()
    assert list(report["results"]) == ["finetune", "sdpa", "eager"]
    assert ours["parity_checks"] and ours["first_step_s"] > 0
    for peer in peers:
        assert ours["last_loss"] == pytest.approx(peer["last_loss"], abs=0.005)
        assert peer["speed_ratio"] == ours["tokens_per_s"] / peer["tokens_per_s"]
        assert f"{peer['speed_ratio']:.2f}x" in render(report)
    times = report["attention"]["times"]
    timed = {
        (t["rows"], t["length"]) for t in times if t["backend"] == "sdpa" and t["milliseconds"]
    }
    assert timed == {(rows, length) for rows in ("full", "packed") for length in (32, 64)}
    assert all(bool(t["milliseconds"]) != bool(t["failure"]) for t in times)
    assert json.loads(Path("runs/bench/bench.json").read_text()) == report
    assert not any(map(is_foreign, Path("runs/bench").iterdir()))  # A rerun may replace them.
    labels = set(ElementTree.parse("runs/bench/bench.svg").getroot().itertext())
    assert {
        "finetune",
        "transformers SDPA",
        "packed rows",
        f"{ours['tokens_per_s']:,.0f}",
    } <= labels


def test_a_users_model_and_data_are_benchmarked_with_lora(capfd, tokenizer, orders):
    folder = save_model(tiny_model("llama"), tokenizer, "a $x^$ model")
    inputs = f"model.name={folder}", f"data.train={orders}", "data.max_length=256", "lora.rank=4"
    report = bench(capfd, *inputs, *QUICK, "--peers=sdpa,sdpa-bf16", "--attention=none")
    ours, *peers = (result["last_loss"] for result in report["results"].values())
    assert peers == pytest.approx([ours, ours], abs=0.005)
    assert "attention" not in report
    assert "a $x^$ model with LoRA 4" in Path("runs/bench/bench.svg").read_text()


def test_a_benchmark_that_fails_parity_says_so(capfd):
    alone = "--peers=none", "--attention=none", "train.precision=bf16", "parity.max_loss_delta=0"
    assert main(["bench", *SMALL, *alone]) == 3
    assert "parity FAILED" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.steps=2"], "train.steps"),
        (["data.train=my.jsonl"], "Give model.name too"),
        (["model.name=some/model"], "it only tokenizes"),
        (["--peers=liger"], "Leave liger out"),  # Even if installed, Liger has no NeoX.
    ],
)
def test_what_cannot_be_timed_is_refused(capfd, arguments, message):
    assert main(["bench", *SMALL, *arguments]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("option", ["--peers=sdpa,other", "--attention=8", "--attention=²"])
def test_a_bad_list_is_refused(capfd, option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", option])
    assert " is not " in capfd.readouterr().err
