import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

from finetune.artifacts.checkpoint.store import checksum
from finetune.cli import main
from finetune.cli.eval import render
from tests.data.support import WORDS, chat, jsonl, write
from tests.support import ROOT, read_metrics, snapshot

# A tiny model learns this rule in a few steps, and can apply it to notes that it has not seen.
RECORDS = [
    {"note": f"{n} {colour}?", "reply": reply}
    for n in range(20)
    for colour, reply in (("red", "ladder"), ("blue", "mill"))
]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COLUMNS = "data.columns.prompt=note", "data.columns.completion=reply"
BRIEF = "--max-new-tokens=6"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    """Train `raw` in full, and `chat` as an adapter with new tokens, a sample and `data.eval`."""
    folder = tmp_path_factory.mktemp("runs")
    keys = [f"model.name={tiny}", "data.train=d.jsonl", *COLUMNS, "data.eval_fraction=0.25"]
    keys += ["train.lr=5e-3", "train.precision=fp32", "train.compile=false", "train.batch_size=1"]
    keys += ["attention.backend=sdpa", "wandb.mode=disabled", "eval.every=0", "parity.every=0"]
    adapter = ["data.format=chat", "data.chat_template=t.jinja", "lora.rank=4", "train.steps=2"]
    adapter += ["data.special_tokens=[<|user|>, <|assistant|>, <|end|>]", "data.eval=e.jsonl"]
    adapter += ["data.max_examples=10", "eval.metric=exact", "eval.max_new_tokens=6"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(folder / "cache"))
        patch.setattr("finetune.artifacts.report.charts._draw", lambda *_: "<svg></svg>")
        patch.chdir(folder)
        write("d.jsonl", jsonl(*RECORDS))
        write(
            "e.jsonl", jsonl(*(record | {"note": "a " + record["note"]} for record in RECORDS[:3]))
        )
        write("t.jinja", TEMPLATE)
        for name, more in (("raw", ["train.steps=40"]), ("chat", adapter)):
            assert main(["train", "--config=neox", *keys, *more, f"output={name}"]) == 0
        Path("t.jinja").unlink()
    return folder


@pytest.fixture
def evaluate(command):
    def run(*arguments):
        status, out, err = command("eval", *arguments, "--json")
        assert status == 0, err
        return json.loads(out), err

    return run


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def test_a_run_is_scored_on_its_held_out_examples_beside_its_base(runs, evaluate, command):
    before = snapshot(runs / "raw")
    report, err = evaluate(runs / "raw", "--base", "--answers=a.jsonl")
    assert (report["metric"], report["examples"], report["trained_on"]) == ("exact", 10, 0)
    assert (report["score"], report["unfinished"], report["lowest"]) == (1, 0, [])
    assert report["interval"] == {"low": pytest.approx(0.722, abs=1e-3), "high": 1}
    assert [report["base"][key] for key in ("score", "examples", "unfinished")] == [0, 10, 10]
    assert (report["comparison"]["outcome"], report["worse"]) == ("better", [])
    assert "metric: exact, which suits" in err and "up to 32 tokens" in err
    assert "Difference: +100.0 points" in render(report) and "Part of the gain" in render(report)
    for line in (lines := lines_of("a.jsonl")):
        record = RECORDS[int(line["where"].rpartition(":")[2]) - 1]
        assert (line["prompt"], line["answer"]) == (record["note"], record["reply"])
        assert (line["score"], line["base"]["score"]) == (1, 0)
    ask = "generate", runs / "raw", "--base", "--max-new-tokens=32", "--json"
    generated = json.loads(command(*ask, "--prompt", lines[0]["prompt"])[1])
    assert generated["base"]["answer"] == lines[0]["base"]["answer"]
    [checkpoint] = (runs / "raw/checkpoints").iterdir()
    assert evaluate(checkpoint, "--answers=a.jsonl", "--max-examples=4")[0]["score"] == 1
    assert len(lines_of("a.jsonl")) == 4 and snapshot(runs / "raw") == before


def test_examples_that_got_worse_and_failures_are_shown(runs, command):
    source = "def f(answer, record):\n    assert record['reply'] != 'mill', 'no \\x1b[2J mills'\n"
    write("m.py", source + "    return answer != record['reply']")
    status, out, _ = command("eval", runs / "raw", "--base", "--metric=m.py:f", BRIEF)
    assert status == 0 and "Got worse" in out and "'ladder' (0.000)" in out
    assert "(1.000, never stopped)" in out and "Part of the gain" not in out
    assert "fine-tuned answers, which count as wrong" in out and "no \\x1b[2J mills (m.py:2)" in out


def test_answers_that_were_cut_off_are_counted_with_advice(runs, command):
    _, out, err = command("eval", runs / "raw", "--max-new-tokens=1")
    assert "10 of the 10 reference answers do not fit" in err
    assert "10 of 10 answers never stopped" in out and "Raise --max-new-tokens" in out


def test_an_adapter_with_new_tokens_repeats_the_answers_of_training(runs, evaluate):
    report, err = evaluate(runs / "chat", "--base", "--answers=a.jsonl", BRIEF)
    assert "the run's eval.metric" in err and report["examples"] == report["base"]["examples"] == 3
    assert report["score"] == read_metrics(runs / "chat")[-1]["eval/score"]
    lines = lines_of("a.jsonl")
    assert lines[0]["prompt"] == "<|user|>a 0 red?<|end|><|assistant|>"
    checkpoint = runs / "chat/checkpoints/step-2"
    trained = json.loads((checkpoint / "state.json").read_text())["history"]["task"]["after"]
    for answers in lines, evaluate(checkpoint, BRIEF)[0]["lowest"]:
        assert [each["answer"] for each in answers] == [each["answer"] for each in trained]


@pytest.mark.parametrize(("name", "trained_on"), [("raw", 30), ("chat", 10)])
def test_other_data_that_was_trained_on_is_counted(runs, evaluate, name, trained_on):
    report, err = evaluate(runs / name, "--data", write("copy.jsonl", jsonl(*RECORDS)), BRIEF)
    assert (report["examples"], report["trained_on"]) == (40, trained_on)
    assert f"{trained_on} of the 40 examples are in the run's training set" in err


def test_an_exported_model_needs_data_and_prompts_it_as_in_training(runs, command, evaluate):
    assert command("export", runs / "chat", "--to=out", "--merge")[0] == 0
    status, _, err = command("eval", "out")
    assert status == 2 and "Pass --data FILE" in err
    report, err = evaluate("out", "--data", runs / "d.jsonl", *COLUMNS, "--max-examples=2", BRIEF)
    assert report["lowest"][0]["prompt"].endswith("?<|end|><|assistant|>")
    assert report["trained_on"] is None and "a source of this name and size" in err


@pytest.mark.parametrize(
    ("record", "reference"),
    [(chat("a?", "1", "b?", "2"), "2"), ({"prompt": "a?", "chosen": "3", "rejected": "4"}, "3")],
)
def test_a_model_from_elsewhere_is_scored_on_any_layout(tiny, evaluate, record, reference):
    report, _ = evaluate(tiny, "--data", write("d.jsonl", jsonl(record)), BRIEF)
    assert (report["metric"], report["lowest"][0]["reference"]) == ("number", reference)


def test_a_split_of_other_data_can_be_named(runs, evaluate):
    splits = {"train": Dataset.from_list(RECORDS), "hard": Dataset.from_list(RECORDS[:2])}
    DatasetDict(splits).save_to_disk("saved")
    assert evaluate(runs / "raw", "--data=saved", "data.split=hard")[0]["examples"] == 2


def test_data_that_has_moved_can_be_named_and_data_that_has_changed_is_refused(
    runs, command, evaluate
):
    (runs / "d.jsonl").rename("moved.jsonl")
    try:
        status, _, err = command("eval", runs / "raw")
        assert status == 2 and "no file at" in err and "Pass data.train=PATH" in err
        assert evaluate(runs / "raw", "data.train=moved.jsonl")[0]["examples"] == 10
        assert evaluate(runs / "chat", BRIEF)[0]["trained_on"] is None
    finally:
        shutil.move("moved.jsonl", runs / "d.jsonl")
    write("reordered.jsonl", jsonl(*reversed(RECORDS)))
    status, _, err = command("eval", runs / "raw", "data.train=reordered.jsonl")
    assert status == 2 and "reordered.jsonl has changed since the run" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.lr=1"], "eval does not take 'train.lr'"),
        (["data.eval_fraction=0.5"], "eval does not take 'data.eval_fraction'"),
        (["data.max_length=8"], "read as the run read them"),
        (["data.max_examples=2"], "takes that as --max-examples"),
        (["data.eval=notes.jsonl"], "the run had 0 such sources"),
        (["--metric=bleu"], "'bleu' is no metric"),
        (["--metric=number"], "number cannot score 10 of the 10"),
        (["--data=gone.jsonl"], "--data: no file at"),
        (["--data="], "--data: it is empty"),
        (["--data=text.txt"], "--data: the examples are plain text"),
        (["--data=notes.jsonl"], "look like free-form text"),
        (["--data=notes.jsonl", "data.format=chat", "data.chat_template=chatml"], "lacks its"),
        (["--data=notes.jsonl", "--answers=notes.jsonl"], "one of the data files"),
        (["--answers=notes.jsonl"], "holds no earlier answers"),
        (["--answers=."], "holds no earlier answers"),
        (["--answers=nowhere/a.jsonl"], "cannot write in"),
        (["--answers=text.txt/a.jsonl"], "cannot write in"),
        (["--base", "--base-model=/nowhere/model"], "--base-model: "),
    ],
)
def test_bad_input_is_refused_before_weights_load(runs, command, monkeypatch, arguments, message):
    write("notes.jsonl", notes := jsonl({"note": "Say:", "reply": WORDS}))
    write("text.txt", WORDS)
    monkeypatch.setattr("finetune.cli.eval.StoredAnswerer", lambda *_: pytest.fail("it loaded"))
    status, out, err = command("eval", runs / "raw", *arguments)
    assert (status, out) == (2, "") and message in err, err
    assert Path("notes.jsonl").read_text() == notes


@pytest.mark.parametrize(
    ("fixture", "run"), [("format-1", "run"), ("format-1-corrected", "reasoning")]
)
def test_a_run_of_format_1_is_scored(evaluate, fixture, run):
    shutil.copytree(ROOT / "tests/artifacts/checkpoint" / fixture, ".", dirs_exist_ok=True)
    for path in Path(run).rglob("*.json"):  # as if it had been made here
        path.write_text(path.read_text().replace("/example", str(Path.cwd())))
    for path in Path(run).glob("checkpoints/*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        manifest["xxh3_128"]["state.json"] = checksum(path.with_name("state.json"))
        path.write_text(json.dumps(manifest))
    report, _ = evaluate(run, "--metric=exact", "--base", BRIEF)
    assert report["examples"] == report["base"]["examples"] == 2
    [checkpoint] = Path(run).glob("checkpoints/*")
    assert evaluate(checkpoint, "--metric=exact", BRIEF)[0]["lowest"] == report["lowest"]
    assert evaluate(run, "--data", *report["data"], "--metric=exact", BRIEF)[0]["examples"] == 12
