import json
import shutil
from pathlib import Path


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


def test_trained_text_is_marked_and_cannot_steer_the_terminal(cli):
    Path("d.jsonl").write_text(json.dumps({"prompt": "a\x1b[2J", "completion": " b"}))
    assert "a\\x1b[2J[[ b</s>]]" in cli("data", "data.train=d.jsonl")[1]


def test_the_dump_never_overwrites_the_data(cli, orders):
    before = orders.read_text()
    assert cli("data", "--dump", orders)[0] == 2
    assert orders.read_text() == before
