import json
import shutil
from pathlib import Path

import pytest

from tests.data.support import WORDS, jsonl, write
from tests.support import save_model, tiny_model


def test_the_dump_has_each_example_in_input_order(cli, orders, tokenizer, tiny):
    shutil.copytree(tiny, "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    status, out, _ = cli(
        "data", "model.name=no-weights", "--dump", "d.jsonl", "--json", "train.seed=5"
    )
    dumped = list(map(json.loads, Path("d.jsonl").read_text().splitlines()))
    records = list(map(json.loads, orders.read_text().splitlines()))
    for line, record in zip(dumped, records, strict=True):
        assert tokenizer.decode(line["input_ids"]) == "".join(record.values()) + "</s>"
        trained = [i for i, label in zip(*line.values(), strict=True) if label != -100]
        assert tokenizer.decode(trained) == record["completion"] + "</s>"
    assert (status, json.loads(out)["tokens"]) == (0, sum(len(d["labels"]) for d in dumped))


def test_trained_text_is_marked_and_control_characters_are_escaped(cli):
    Path("d.jsonl").write_text(json.dumps({"prompt": "a\x1b[2J", "completion": " b"}))
    assert "a\\x1b[2J[[ b</s>]]" in cli("data", "data.train=d.jsonl")[1]


def test_the_dump_never_overwrites_the_data(cli, orders):
    before = orders.read_text()
    assert cli("data", "--dump", orders)[0] == 2
    assert orders.read_text() == before


def test_the_dump_replaces_only_an_earlier_dump(cli):
    assert cli("data", "--dump", "d.jsonl")[0] == cli("data", "--dump", "d.jsonl")[0] == 0
    for name in ("base.yaml", write("notes.jsonl", Path("d.jsonl").read_text() + "mine\n")):
        before = Path(name).read_text()
        status, _, err = cli("data", "--dump", name)
        assert (status, Path(name).read_text()) == (2, before)
        assert "is no earlier dump" in err


def test_a_model_that_cannot_pack_is_shown_with_one_example_per_row(cli, tokenizer):
    save_model(tiny_model("bloom"), tokenizer, "bloom")
    status, out, err = cli("data", "model.name=bloom", "data.eval_fraction=0", "--json")
    report = json.loads(out)
    assert (status, report["packing"], report["train_rows"]) == (0, False, report["examples"])
    assert "data.packing: turned off" in err


@pytest.mark.parametrize("key", ["model.name", "data.train", "data.chat_template", "output"])
def test_the_home_of_an_unknown_user_is_named(cli, key):
    status, _, err = cli("data", f"{key}=~nosuchuser/x")
    assert status == 2 and f"{key} cannot be" in err and "no such user" in err


def test_trained_text_is_green_on_a_terminal(cli, monkeypatch):
    write("d.jsonl", jsonl({"prompt": "a\x1b", "completion": " b"}))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "a\\x1b\x1b[0m\x1b[32m b</s>\x1b[0m" in cli("data", "data.train=d.jsonl")[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli("data", "data.train=d.jsonl")[1]


def test_the_histogram_and_the_rows_agree_with_the_dump(cli):
    report = json.loads(cli("data", "--json", "--dump", "d", "data.eval_fraction=0")[1])
    dumped = list(map(json.loads, Path("d").read_text().splitlines()))
    lengths = [len(line["input_ids"]) for line in dumped]
    for row in report["histogram"]:
        assert row["examples"] == sum(row["from"] <= length <= row["to"] for length in lengths)
    assert sum(row["examples"] for row in report["histogram"]) == len(lengths)
    assert report["row_fill"] == round(sum(lengths) / report["train_rows"] / 256, 4)
    assert report["trained_tokens"] == sum(t != -100 for line in dumped for t in line["labels"])


def test_every_change_is_reported_by_the_preview_and_by_a_run(cli):
    pairs = [("send", " red"), (WORDS * 9, " red"), ("send", WORDS * 9), ("send", "")]
    write("d.jsonl", jsonl(*({"prompt": p, "completion": c} for p, c in pairs)) + "{")
    keys = "data.train=d.jsonl", "data.max_length=32", "data.on_error=skip"
    for command in ("data", "train"):
        status, out, err = cli(command, *keys)
        for change in ("cut at the start", "dropped as too long", "dropped as empty", "skipped"):
            assert f"1 {change}" in out
        assert (status, "skipped d.jsonl:5: not valid JSON" in err) == (0, True)
        assert "1 cut at the start (d.jsonl:2), 1 dropped as too long (d.jsonl:3)" in err


def test_eval_examples_that_are_trained_on_get_a_warning(cli, orders):
    lines = orders.read_text().splitlines(keepends=True)
    write("e.jsonl", "".join(lines[3:5]) + jsonl({"prompt": "q", "completion": "a"}))
    _, out, err = cli("data", "data.eval=e.jsonl", "--json")
    assert json.loads(out)["eval_overlap"] == 2
    assert "warning: 2 of the 3 eval examples also occur in the training set" in err
    assert "warning" not in cli("data")[2]


def test_a_broken_record_stops_a_run_before_the_weights_are_loaded(cli, tiny):
    shutil.copytree(tiny, "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    write("d.csv", "question,answer\nq,a\nq,a,b\n")
    status, _, err = cli("train", "model.name=no-weights", "data.train=d.csv")
    assert (status, "error: d.csv:3: " in err, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_sample_is_what_is_shown_and_dumped_and_keeps_pairs_whole(cli, objective):
    pairs = [{"prompt": f"Pick {n}:", "chosen": " this", "rejected": " that"} for n in range(20)]
    keys = [f"data.train={write('p.jsonl', jsonl(*pairs))}", f"train.objective={objective}"]
    _, out, err = cli("data", *keys, "data.max_examples=3", "--dump=d.jsonl")
    dumped = list(map(json.loads, Path("d.jsonl").read_text().splitlines()))
    assert [line["side"] for line in dumped] == ["chosen", "rejected"] * 3
    assert "a sample of 3 of 16 training pairs" in err and "6 of the 40 examples" in out
