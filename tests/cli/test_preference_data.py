import json
from pathlib import Path

import pytest

from finetune.config import load_config
from finetune.config.schema import DataConfig
from finetune.data.suggest import suggest_objective
from tests.data.preferences import messages, pair
from tests.data.support import WORDS, jsonl, write

PAIRS = [pair(f"Q{n}?") for n in range(6)]


def labelled(*labels):
    return [{"prompt": f"Q{n}?", "completion": " a", "label": v} for n, v in enumerate(labels)]


@pytest.mark.parametrize(
    ("sources", "columns", "objective"),
    [
        ([PAIRS], {}, "dpo"),
        ([[pair(messages=messages("Q?", " good"))]], {}, "dpo"),
        ([[{"prompt": "Q?", "a": "x", "b": "y"}]], {"chosen": "a", "rejected": "b"}, "dpo"),
        ([PAIRS], {"completion": "chosen"}, "sft"),
        ([labelled(*[True] * 200, False)], {}, "kto"),
        ([labelled(1, None, 0)], {}, "kto"),
        ([labelled(True, True)], {}, "sft"),
        ([labelled(0, 1, 2)], {}, "sft"),
        ([labelled(True, False)], {"ignore": "label"}, "sft"),
        ([[{"text": "a", "label": False}]], {}, "sft"),
        ([PAIRS, labelled(True)], {}, "kto"),
        ([PAIRS, [{"prompt": "Q?", "completion": "a"}]], {}, "sft"),
    ],
)
def test_the_objective_follows_from_the_data(sources, columns, objective):
    files = [write(f"{n}.jsonl", jsonl(*records)) for n, records in enumerate(sources)]
    assert suggest_objective(DataConfig(train=files, columns=columns)) == objective


@pytest.mark.parametrize(
    ("records", "overrides", "objective", "lr"),
    [
        (PAIRS, [], "dpo", 1e-6),
        (PAIRS, ["train.objective=orpo", "lora.rank=4"], "orpo", 8e-5),
        (labelled(True, False, False), ["lora.rank=4"], "kto", 1e-5),
        (labelled(True, False, True), ["train.objective=sft"], "sft", 5e-5),
    ],
)
def test_init_writes_the_objective_and_its_rate(command, tiny, records, overrides, objective, lr):
    source = write("p.jsonl", jsonl(*records))
    status, _, err = command("init", "--model", tiny, "--data", source, *overrides)
    assert status == 0, err
    train = load_config("finetune.yaml").train
    assert (train.objective, train.lr) == (objective, lr)


def test_data_shows_pairs_and_dumps_their_sides(cli):
    source = write("p.jsonl", jsonl(*PAIRS, pair(rejected=" good")))
    arguments = f"data.train={source}", "train.objective=dpo", "--dump=d.jsonl"
    _, out, _ = cli("data", *arguments)
    assert "pair 1, chosen, trained text in [[ ]]:\nQ0?[[ good</s>]]" in out
    assert "pair 2, rejected, trained text in [[ ]]:\nQ1?[[ bad</s>]]" in out
    assert "6, each of two examples" in out and "1 dropped as both sides" in out
    report = json.loads(cli("data", *arguments, "--json")[1])  # This replaces the first dump.
    assert (report["examples"], report["preference"]["pairs"], report["dropped_equal"]) == (
        12,
        6,
        1,
    )
    lines = map(json.loads, Path("d.jsonl").read_text().splitlines())
    sides = [(line["side"], line["desirable"]) for line in lines]
    assert sides == [("chosen", True), ("rejected", False)] * 6


def test_data_counts_labels_and_shows_one_of_each(cli):
    source = write("p.jsonl", jsonl(*labelled(*[True] * 9, False)))
    arguments = f"data.train={source}", "data.eval_fraction=0"
    _, out, _ = cli("data", *arguments, "train.objective=kto", "--dump=d.jsonl")
    assert "example 3, labelled bad" in out and "9 good and 1 bad" in out
    assert "preference.undesirable_weight=7.7" in out
    lines = map(json.loads, Path("d.jsonl").read_text().splitlines())
    assert [line["desirable"] for line in lines] == [True] * 9 + [False]
    status, _, err = cli("data", *arguments, "train.objective=dpo")
    assert status == 2 and "p.jsonl:1" in err and "train.objective=kto" in err


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_data_shows_what_shared_prefixes_save(cli, objective):
    prompt = WORDS * 4
    records = {"dpo": [pair(prompt)], "sft": [{"prompt": prompt, "answer": a} for a in "xy"]}
    source = write("p.jsonl", jsonl(*records[objective]))
    arguments = f"data.train={source}", "data.eval_fraction=0", f"train.objective={objective}"
    saved = json.loads(cli("data", *arguments, "--json")[1])["shared_prefixes"]["saved_fraction"]
    assert 0.4 < saved < 0.5  # Nearly all of the second example repeats the first.
    assert f"{saved:.1%} of a step's tokens" in cli("data", *arguments)[1]
