import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.schema import DataConfig
from finetune.data.formats import format_records
from finetune.data.read import find_files, read_records
from finetune.errors import InputError

CLEAN = '{"prompt": "2 é", "completion": "b"}\n{"prompt": "c", "completion": "d"}\n'


def read(content, name="d.jsonl", **config):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    pairs = format_records(read_records(Path(name)), DataConfig(train=name, **config))
    return [(pair.prompt, pair.completion) for pair in pairs]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    assert read(content) == [("2 é", "b"), ("c", "d")]


@given(st.lists(st.text(), min_size=1, max_size=4), st.booleans())
def test_any_text_survives(texts, ascii_only):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=ascii_only) + "\n" for text in texts)
    assert read(lines) == [(None, text) for text in texts]


def test_numbers_keep_their_spelling():
    lines = "".join(f'{{"question": "q", "answer": {a}}}\n' for a in ("42", "1.50", "true"))
    assert [answer for _, answer in read(lines)] == ["42", "1.50", "true"]


def test_a_text_file_is_one_document():
    assert read("one\r\n\r\ntwo\r\n", "d.txt") == [(None, "one\n\ntwo\n")]


def test_the_users_columns_come_before_the_usual_ones():
    line = '{"text": "t", "prompt": "p", "in": "i", "out": "o"}'
    assert read(line, columns={"prompt": "in", "completion": "out"}) == [("i", "o")]
    assert read(line, columns={"completion": "out"}) == [("p", "o")]
    assert read(line, columns={"text": "out"}) == [(None, "o")]


def test_the_format_settles_a_file_that_fits_two():
    line = '{"text": "t", "prompt": "p", "completion": "c"}'
    with pytest.raises(InputError, match=r"could be read as text or prompt\+completion"):
        read(line)
    assert read(line, format="completion") == [("p", "c")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '\n{"prompt": "a",\n', r"d.jsonl:4: not valid JSON"),
        (CLEAN + "[1]", r"d.jsonl:3: each line must be one object"),
        (CLEAN + '{"prompt": "a"}', r"d.jsonl:3: no column 'completion'"),
        (CLEAN + '{"prompt": "a", "completion": null}', r"d.jsonl:3: 'completion' is null"),
        (CLEAN + '{"prompt": ["a"], "completion": "b"}', r"d.jsonl:3: 'prompt' is a list"),
        ('{"text": "a", "text": "b"}', r"d.jsonl:1: .*'text' occurs twice"),
        ('{"text": "\\ud83d"}', r"d.jsonl:1: .*surrogate"),
        ('{"a": "x", "b": "y"}', r"d.jsonl:1: the columns are \['a', 'b'\].*data.columns.text"),
        (CLEAN.encode("cp1252"), r"d.jsonl:1: not UTF-8"),
        (CLEAN.encode("utf-16-le"), r"d.jsonl:1: not UTF-8"),
        pytest.param("[" * 100_000, r"d.jsonl:1: not valid JSON", id="deep"),
    ],
)
def test_a_broken_record_is_named_by_file_and_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_folders_and_globs_give_their_files_in_order():
    names = ["set[1]/a.jsonl", "set[1]/b.txt", "set[1]/deep/c.txt"]
    Path("set[1]/deep").mkdir(parents=True)
    for name in [*reversed(names), "set[1]/.hidden"]:
        Path(name).touch()
    assert find_files(["set[1]"], "data.train") == list(map(Path, names))
    assert find_files(["*/*.txt", names[0]], "data.train") == [Path(names[1]), Path(names[0])]


def test_a_file_of_another_kind_is_not_passed_over():
    Path("set").mkdir()
    Path("set/a.csv").touch()
    with pytest.raises(InputError, match=r"data.eval: cannot read set/a.csv"):
        find_files(["set"], "data.eval")
