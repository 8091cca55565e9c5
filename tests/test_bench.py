import json

import pytest

from finetune.bench.race import render
from finetune.cli import main

SMALL = ["--shape=pythia-14m", "data.max_length=64", "train.batch_size=2", "train.compile=false"]


def test_both_contenders_train_the_same_model_on_the_same_batches(capfd):
    quick = ["train.steps=3", "train.lr=1e-3", "attention.backend=sdpa"]
    assert main(["bench", *SMALL, *quick, "--lengths=mixed", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    ours, peer = report["results"].values()
    assert ours["last_loss"] == pytest.approx(peer["last_loss"], abs=0.005)
    assert ours["micro_batch_size"] == peer["micro_batch_size"]
    assert f"{ours['tokens_per_s'] / peer['tokens_per_s']:.2f}x the tokens/s" in render(report)


def test_a_run_too_short_to_time_is_refused(capfd):
    assert main(["bench", *SMALL, "train.steps=2"]) == 2
    assert "train.steps" in capfd.readouterr().err
