"""Runs on data in memory. The commands run in this process, which saves starting an interpreter."""

import json
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset

import finetune
from finetune.api.process import Ended, in_callers_terms
from tests.support import curves, snapshot, weights


@pytest.fixture
def calls(command, monkeypatch):
    """The command lines that the API has run."""

    def run(arguments, stdin, names, metric):
        lines.append(list(map(str, arguments)))
        status, out, err = command(*arguments, "--json")
        return Ended(status, out.encode(), in_callers_terms(err, names))

    lines = []
    monkeypatch.setattr("finetune.api.run_process", run)
    return lines


@pytest.fixture
def records(orders):
    return list(map(json.loads, orders.read_text().splitlines()))


@pytest.fixture
def train(base, calls):
    return lambda keys: finetune.train(overrides=base | {"parity.every": 0} | keys)


def test_a_list_a_dataset_and_a_dataframe_train_and_resume_as_the_file_does(train, records):
    keys = {"train.schedule": "constant", "train.steps": 2}
    train(keys | {"output": "file"})
    first = train(keys | {"data.train": records, "train.steps": 1}).summary
    run = train(keys | {"data.train": pd.DataFrame(records)})
    assert (weights(), curves()[-1]) == (weights("file"), curves("file")[-1])
    assert (run.summary["data"][0]["cached"], len(run.summary["resumes"])) == (True, 1)
    [saved] = Path("run/records").iterdir()
    assert first["data"][0]["path"] == str(saved.absolute())

    before = snapshot()
    assert train(keys | {"data.train": Dataset.from_list(records)}) == run
    with pytest.raises(finetune.InputError, match="the data has changed"):
        train(keys | {"data.train": records[1:]})
    assert snapshot() == before


def test_sources_mix_and_a_run_is_trained_further_and_prompted(train, records, orders, calls):
    sources = [{"path": records[:8], "weight": 2}, {"path": orders, "weight": 1}]
    keys = {"data.train": sources, "data.eval": pd.DataFrame(records[20:]), "train.steps": 1}
    first = train(keys | {"lora.rank": 2, "output": "first"})
    assert [source["examples"] for source in first.summary["data"]] == [8, 24, 4]
    run = train(keys | {"model.name": first})
    assert run.metrics()[0]["eval/loss"] == pytest.approx(first.metrics()[1]["eval/loss"], abs=1e-5)

    calls.clear()
    prompts = pd.Series(["Note:\né", "-", "Two red"], [5, 3, 1])
    answers = run.generate(prompts, max_new_tokens=3, precision="fp32")
    assert (len(calls), len(set(answers))) == (1, 3)
    assert run.generate(["Two red"], max_new_tokens=3) == answers[2:]
    assert run.generate([]) == []
    with pytest.raises(finetune.InputError, match=r"^prompt\[1\]"):
        run.generate(["a", "ladder " * 9999])


def test_a_broken_record_is_named_by_its_index_and_nothing_is_left(train, records):
    records[5]["completion"] = None
    with pytest.raises(finetune.InputError, match=r"^data\.eval\[5\]: 'completion' is null"):
        train({"data.eval": records, "output": "new/run"})
    assert not Path("new").exists()


def test_records_are_never_written_among_a_users_data_or_over_a_file(train, records, calls):
    Path("run/records").mkdir(parents=True)
    Path("run/records/mine.jsonl").write_text(json.dumps(records[0]))
    before = snapshot()
    for held_out in ("run/records", "run/*/*.jsonl", "run"):
        with pytest.raises(finetune.InputError, match=r"^output: .* data\.eval"):
            train({"data.train": records, "data.eval": held_out})
    with pytest.raises(finetune.InputError, match=r"^output: cannot make"):
        train({"data.train": records, "output": "run/records/mine.jsonl"})
    assert (snapshot(), calls) == (before, [])

    train({"data.train": records, "train.steps": 1})
    [saved] = Path("run/records").glob("train-*")
    saved.write_text("edited")
    with pytest.raises(finetune.InputError, match="was changed after it was saved"):
        train({"data.train": records})
    assert saved.read_text() == "edited"


def test_a_run_is_evaluated_on_what_it_saved_and_on_other_records(train, records, command):
    train({"data.train": records, "train.steps": 1})
    run, options = finetune.Run("run"), {"metric": "exact", "max_new_tokens": 2}
    printed = json.loads(
        command("eval", "run", "--metric=exact", "--max-new-tokens=2", "--json")[1]
    )
    report = run.evaluate(**options)
    assert report | {"answers": None} == printed
    [saved] = Path("run/records").iterdir()
    for answer in report["answers"]:
        file, line = answer["where"].rsplit(":", 1)
        assert saved.samefile(file)
        assert answer["reference"].strip() == records[int(line) - 1]["completion"].strip()

    saved.unlink()
    again = run.evaluate(overrides={"data.train": records}, **options)["answers"]
    assert [a["answer"] for a in again] == [a["answer"] for a in report["answers"]]

    frame = pd.DataFrame(records[:2]).set_axis(["q", "a"], axis=1)
    columns = {"data.columns.prompt": ["q"], "data.columns.completion": "a"}
    report = run.evaluate(frame, columns, answers="answers.jsonl", **options)
    assert [answer["where"] for answer in report["answers"]] == ["data[0]", "data[1]"]
    assert (
        list(map(json.loads, Path("answers.jsonl").read_text().splitlines())) == report["answers"]
    )
