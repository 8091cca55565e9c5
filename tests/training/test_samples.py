"""The answers that a run generates to `eval.prompts`."""

import json
import signal
from pathlib import Path

import pytest

from finetune.training.samples import SampleGenerator
from tests.support import (
    MEMORY_OPTIONS,
    curves,
    read_metrics,
    read_page,
    read_wandb,
    series,
    weights,
)

PROMPT = "<script>Note:</script>"
KEYS = f"eval.prompts=['{PROMPT}', Record]", "eval.max_new_tokens=6", "eval.every=2"


def samples(folder="run"):
    return list(map(json.loads, Path(folder, "samples.jsonl").read_text().splitlines()))


def test_answers_reach_the_folder_the_report_and_wandb_and_change_nothing(cli):
    assert cli("train", *KEYS, "wandb.mode=offline")[0] == 0
    assert [(s["step"], s["prompt"]) for s in samples()] == [
        (step, prompt) for step in (0, 2, 3) for prompt in (PROMPT, "Record")
    ]
    page = read_page("run/report.html")
    assert "script" not in page.tags
    assert all(s["prompt"] in page.text and s["answer"] in page.text for s in samples())
    rows = [record["history"]["item"] for record in read_wandb("run") if "history" in record]
    tabled = [row for row in rows if any(key.startswith("eval/samples") for key in row)]
    assert [row["step"] for row in tabled] == [0, 2, 3]
    [table] = Path("run/wandb").glob("offline-*/files/media/table/eval/samples_3_*.json")
    assert json.loads(table.read_text())["data"] == [list(s.values())[:3] for s in samples()]
    assert cli("train", "eval.every=2", "output=plain")[0] == 0
    assert (curves(), weights()) == (curves("plain"), weights("plain"))


@pytest.mark.parametrize("option", ["lora", "qlora", "bf16"])
def test_the_last_answer_is_the_saved_model_s(cli, command, option):
    keys = *KEYS, *MEMORY_OPTIONS[option], "parity.every=0", "data.eval_fraction=0", "train.lr=2e-2"
    assert cli("train", *keys)[0] == 0
    out = command("generate", "run", "--prompt=Record", "--max-new-tokens=6", "--json")[1]
    assert json.loads(out)["answer"] == samples()[-1]["answer"] != samples()[1]["answer"]


def test_answers_that_a_stop_interrupted_are_generated_on_resume(cli, monkeypatch):
    assert cli("train", *KEYS, "output=unbroken")[0] == 0
    generate = SampleGenerator.samples

    def interrupted(sample_generator, step, must_stop):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return generate(sample_generator, step, must_stop)

    with monkeypatch.context() as patch:
        patch.setattr(SampleGenerator, "samples", interrupted)
        assert cli("train", *KEYS)[0] == 143
    assert samples() == samples("unbroken")[:2]
    assert cli("train", *KEYS)[0] == 0
    assert (samples(), curves()) == (samples("unbroken"), curves("unbroken"))


def test_a_prompt_that_is_too_long_is_refused_before_the_weights_load(cli):
    status, _, err = cli("train", f"eval.prompts=[a, {'red ladders ' * 3000}]")
    assert (status, "eval.prompts, number 2: it has" in err, "centring" in err) == (2, True, False)


@pytest.mark.gpu
def test_answers_take_no_memory_from_the_driver(cli):
    assert cli("train", *KEYS, "eval.max_new_tokens=300", "train.precision=bf16")[0] == 0
    assert series(read_metrics(), "memory/driver_allocations")[-1] == 0
