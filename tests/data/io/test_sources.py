import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import datasets
import pytest

from finetune.data.io.files import find_files
from finetune.data.io.sources import is_hub_name
from finetune.utils.errors import InputError
from tests.data.io.mock_hub import commit_of, serve
from tests.data.io.test_readers import parquet
from tests.data.support import chat, jsonl, load, show, write


def names(source):
    return [file.name for file in find_files(Path(source))]


def test_folders_and_globs_give_their_files_in_order():
    expected = ["set[1]/a.jsonl", "set[1]/b.txt", "set[1]/deep/c.txt"]
    for name in [*reversed(expected), "set[1]/.hidden", "set[1]/README.md"]:
        write(name, "")
    assert names("set[1]") == expected
    assert names("set[1]/*.jsonl") == names("set[1]/[a].jsonl") == [expected[0]]
    assert names(Path("set[1]/deep/*").absolute()) == [str(Path(expected[2]).absolute())]
    assert names("*/*.txt") == [expected[1]]
    assert names("set[1]/README.md") == ["set[1]/README.md"]


def test_a_file_of_an_unknown_type_is_an_error(tokenizer):
    write("set/a.pdf", "")
    with pytest.raises(InputError, match=r"data.eval: cannot read set/a.pdf"):
        load(tokenizer, write("d.txt", "send it"), eval="set")


def test_sources_of_any_kind_and_layout_come_in_the_order_given(tokenizer):
    write("set/b.csv", "question,answer\nq,b\n")
    write("set/c.txt", "q c")
    custom = {"path": write("a.jsonl", jsonl({"x": "q", "y": "a"}))}
    custom["columns"] = {"prompt": "x", "completion": "y"}
    assert show(tokenizer, ["set", custom]) == ["q[b</s>]", "q[ c</s>]", "q[a</s>]"]


def test_a_folder_that_holds_its_test_set_gets_a_warning(tokenizer, caplog):
    for name in ("test_run/train.txt", "test_run/test.txt"):
        write(name, "send it")
    load(tokenizer, "test_run")
    assert "takes in test_run/test.txt. If" in caplog.text


def test_a_mistyped_path_is_not_looked_up_on_the_hub():
    Path("data").mkdir()
    assert is_hub_name("owner/set-1.0")
    assert not any(map(is_hub_name, ["data/set", "other/a.jsonl", "set", "./a", "a/b/c", "a/*"]))


def test_a_saved_dataset_gives_the_split_asked_for(tokenizer):
    parts = {n: datasets.Dataset.from_dict({"text": ["q x", f"q {n}"]}) for n in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk("both")
    parts["test"].select([1]).save_to_disk("one")
    assert show(tokenizer, "both")[1:] == ["q[ train</s>]"]
    assert show(tokenizer, "both", split="test")[1:] == show(tokenizer, "one") == ["q[ test</s>]"]
    assert tokenizer.decode(load(tokenizer, "both", eval="both").eval[1].input_ids) == "q test</s>"
    with pytest.raises(InputError, match=r"no split 'dev'. Set data.split to one of: train, test"):
        load(tokenizer, "both", split="dev")
    with pytest.raises(InputError, match="one has no splits"):
        load(tokenizer, "one", split="test")


@pytest.mark.parametrize("as_json", [False, True])
def test_messages_come_out_of_a_schema_as_they_went_in(tokenizer, as_json):
    records = [chat("q", "a") for _ in range(3)]
    for record, arguments in zip(records, ({"a": 1}, {"b": "x"}), strict=False):
        record["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
    if as_json:
        features = datasets.Features({"messages": datasets.List(datasets.Json())})
        saved = datasets.Dataset.from_list(records, features=features)
    else:
        saved = datasets.Dataset.from_list(records)
    saved.save_to_disk("saved")
    saved.to_parquet("d.parquet")
    expected = show(tokenizer, write("d.jsonl", jsonl(*records)))
    assert show(tokenizer, "saved") == show(tokenizer, "d.parquet") == expected


@pytest.mark.parametrize("key", ["subset", "split"])
def test_a_key_that_no_source_can_use_is_refused(tokenizer, key):
    name = write("d.txt", "send it")
    with pytest.raises(InputError, match=f"data.{key}: "):
        load(tokenizer, name, **{key: "x"})
    with pytest.raises(InputError, match=f"has no {key}"):
        load(tokenizer, {"path": name, key: "x"})


CARD = """---
configs:
- config_name: table
  data_files:
  - {split: train, path: table/train.csv}
  - {split: test, path: table/test.csv}
- config_name: more
  data_files: more.csv
---
"""
HUB = {
    "shop/tables": {
        "README.md": CARD.encode(),
        "table/train.csv": b"question,answer\nq,007\nq,NA\n",
        "table/test.csv": b"question,answer\nq,1.50\n",
        "more.csv": b"text\nq more\n",
    },
    "shop/packed": {"data/train-00000-of-00001.parquet": parquet({"text": ["q packed"]})},
}
# The commands run in a subprocess, since the Hub's address is read on import. Turning off the
# Parquet export keeps every request on the mock.
COMMANDS = """
import json, sys, datasets
from finetune.cli import main
datasets.config.USE_PARQUET_EXPORT = False
for keys in json.loads(sys.argv[1]):
    if main(["data", "--config", "neox.yaml", "--json", *keys]):
        print("null")
"""


@pytest.fixture
def isolated_hub_cache(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_hub_datasets_are_read_by_subset_and_split(tiny, monkeypatch, isolated_hub_cache):
    commands = [
        ["data.train=shop/tables", "data.subset=table", "data.eval=shop/tables"],
        ["data.train=[{path: shop/tables, subset: table, split: test}, shop/packed]"],
        ["data.train=shop/tables"],
        ["data.train=shop/tables", "data.subset=more", "data.split=dev"],
        ["data.train=shop/missing"],
    ]
    with serve(HUB) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        keys = json.dumps([[f"model.name={tiny}", *command] for command in commands])
        done = subprocess.run(
            [sys.executable, "-c", COMMANDS, keys], capture_output=True, text=True
        )
    first, second, *failed = map(json.loads, done.stdout.splitlines())
    assert first and second, done.stderr
    assert [spans[1]["text"] for spans in first["samples"]] == ["007</s>", "NA</s>"]
    assert first["eval_examples"] == 1
    assert [spans[1]["text"] for spans in second["samples"]] == ["1.50</s>", " packed</s>"]
    assert failed == [None] * 3
    assert "['table', 'more'] Set data.subset" in done.stderr
    assert "no split 'dev'. Set data.split to one of: train" in done.stderr
    assert "shop/missing is no file or folder here, and cannot be loaded from" in done.stderr
    assert "Traceback" not in done.stderr


FIRST, SECOND = ({"train.csv": f"text\n{word} a\n{word} b\n".encode()} for word in ("red", "two"))
RESUMES = """
import json, sys, datasets, huggingface_hub
from finetune.cli import main
datasets.config.USE_PARQUET_EXPORT = False
for line in sys.stdin:
    huggingface_hub.HfFileSystem.clear_instance_cache()
    print(main([*json.loads(line), "--json"]), flush=True)
"""


def test_a_run_keeps_its_commit_of_a_hub_dataset_and_resumes_offline(
    base, monkeypatch, isolated_hub_cache
):
    Path("c.json").write_text(json.dumps(base | {"data.train": "shop/moving"}, default=str))
    commits = [FIRST]

    def command(name, *keys):
        process.stdin.write(json.dumps([name, "--config=c.json", "parity.every=0", *keys]) + "\n")
        process.stdin.flush()
        report = json.loads(process.stdout.readline())
        assert report and process.stdout.readline() == "0\n"
        return report

    def first_word(*keys):
        return "".join(span["text"] for span in command("data", *keys)["samples"][0]).split()[0]

    with ExitStack() as online:
        monkeypatch.setenv("HF_ENDPOINT", online.enter_context(serve({"shop/moving": commits})))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", RESUMES], **pipes) as process:
            command("train", "train.steps=1")
            commits.append(SECOND)
            shutil.rmtree("cache")  # as on another machine
            assert (first_word(), first_word("output=other")) == ("red", "two")
            older = f"data.train={{path: shop/moving, revision: {commit_of(FIRST)}}}"
            assert first_word("output=other", older) == "red"
            online.close()
            assert command("train", "train.steps=2")["resumes"]
    pins = json.loads(Path("run/run.json").read_text())["identity"]["pins"]
    assert pins["revisions"] == {"shop/moving@main": commit_of(FIRST)}
