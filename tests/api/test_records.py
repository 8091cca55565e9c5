"""Data in memory reaches its file with all that it says, or is refused in one line."""

import datetime
import enum
import io
import json
from collections import namedtuple
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Json, List, Value

from finetune import InputError
from finetune.api.process import in_callers_terms
from finetune.api.records import write_records
from finetune.api.sources import separate
from finetune.utils.text import join_names

RECORDS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
CHATS = [
    {"messages": [{"role": "user", "content": "Add."}, {"role": "assistant", "tool_calls": [call]}]}
    for call in ({"name": "add", "arguments": {"a": 1}}, {"name": "neg", "arguments": {"b": 2}})
]


def written(data):
    write_records(data, "data", file := io.BytesIO())
    return [line.decode() for line in file.getvalue().splitlines()]


def records(data):
    return list(map(json.loads, written(data)))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "null"),
        (float("nan"), "NaN"),
        (pd.NA, "null"),
        (pd.NaT, "null"),
        (np.datetime64("NaT", "s"), "null"),
        ("007", '"007"'),
        ("é\r\n\0\u2028\ud800", '"é\\r\\n\\u0000\u2028\\ud800"'),
        (2**70, str(2**70)),
        (0.1 + 0.2, "0.30000000000000004"),
        (np.float32(0.1), "0.1"),
        (np.uint64(2**64 - 1), str(2**64 - 1)),
        (np.True_, "true"),
        (np.str_("a"), '"a"'),
        (np.array([[0.1], [2]], np.float16), "[[0.1], [2.0]]"),
        (Decimal("1.50"), '"1.50"'),
        (datetime.date(2024, 2, 3), '"2024-02-03"'),
        (pd.Timestamp("2024-02-03 04:05:06.000000007Z"), '"2024-02-03T04:05:06.000000007+00:00"'),
        (np.datetime64("2024-02-03T04:05:06.000000007"), '"2024-02-03T04:05:06.000000007"'),
        (enum.Enum("Role", {"USER": "user"}).USER, '"user"'),
        (namedtuple("Message", "role")("user"), '{"role": "user"}'),
        ({1: (None, Path("a"))}, '{"1": [null, "a"]}'),
    ],
)
def test_a_value_keeps_what_it_says(value, text):
    assert written([{"x": value}]) == [f'{{"x": {text}}}']


def test_records_need_not_agree_in_their_keys_or_types():
    data = [{"a": 1}, {"a": "1", "b": [1]}, *CHATS]
    assert records(data) == data
    assert records([CHATS[0]["messages"]]) == CHATS[:1]


def test_a_dataframe_keeps_each_columns_type_and_marks_what_is_missing():
    frame = pd.DataFrame(
        {
            "id": [2**60 + 1, 2],
            0: np.array([0.1, np.nan], np.float32),
            "arrow": pd.array([0.1, None], pd.ArrowDtype(pa.float32())),
            "count": pd.array([3, None], "Int64"),
            "kind": pd.Categorical(["x", None]),
            "day": pd.to_datetime(["2024-02-03 04:05", None]),
            "mixed": [[{"role": "user", "content": None}], "text"],
        },
        index=[7, 3],
    )
    assert written(frame) == [
        f'{{"id": {2**60 + 1}, "0": 0.1, "arrow": 0.1, "count": 3, "kind": "x", '
        '"day": "2024-02-03T04:05:00", "mixed": [{"role": "user", "content": null}]}',
        '{"id": 2, "0": null, "arrow": null, "count": null, "kind": null, "day": null, '
        '"mixed": "text"}',
    ]


def test_an_index_that_holds_data_is_a_column():
    frame = pd.DataFrame(RECORDS)
    assert records(frame.set_index("prompt")) == RECORDS
    assert records(frame.set_index("prompt", drop=False)) == RECORDS
    assert records(frame.set_axis(["x", "y"]))[1] == RECORDS[1] | {"index": "y"}
    grouped = frame.groupby("prompt").agg(["first"]).reset_index()
    assert records(grouped)[0] == {"prompt": "a", "completion.first": "b"}


def test_a_dataset_gives_its_records_as_they_were_put_in(capsys):
    assert records(Dataset.from_list(CHATS)) == CHATS
    label = ClassLabel(names=["no", "yes"])
    features = {"label": label, "tags": List(label), "p": Value("float32"), "free": Json()}
    columns = {"label": [1, -1], "tags": [[0], []], "p": [0.1, None], "free": [{"a": None}, [1]]}
    dataset = Dataset.from_dict(columns, Features(features))
    expected = [
        {"label": "yes", "tags": ["no"], "p": 0.1, "free": {"a": None}},
        {"label": None, "tags": [], "p": None, "free": [1]},
    ]
    assert records(dataset) == expected
    assert "'label' is a ClassLabel" in capsys.readouterr().err
    assert records(dataset.select([1, 0]).with_format("torch")) == expected[::-1]
    assert records(dataset.with_format("numpy", ["p"])) == [{"p": 0.1}, {"p": None}]
    assert records(dataset.with_transform(lambda rows: {"n": rows["label"]}))[0] == {"n": 1}


def circular():
    record = {}
    record["self"] = record
    return record


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([*RECORDS, {"a": [{"b": b"\0"}]}], r"data\[2\]: 'a' holds a value of type bytes"),
        ([{"a": {1, 2}}], r"data\[0\]: 'a' holds a value of type set"),
        ([{"a": np.clongdouble(1)}], "of type complex"),
        ([*RECORDS, "text"], r"data\[2\]: it is of type str"),
        ([{1: "a", "1": "b"}], r"data\[0\]: the name '1' occurs twice"),
        ([circular()], r"data\[0\] cannot be saved \(it holds itself"),
        ([{"a": 10**5000}], r"data\[0\] cannot be saved"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "data: the name 'a' occurs twice"),
        (pd.DataFrame(RECORDS)[:0], "data holds no records"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_its_index(data, message):
    with pytest.raises(InputError, match=message):
        written(data)


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (DatasetDict(dev=Dataset.from_list(RECORDS)), "data['dev']"),
        (Dataset.from_list(RECORDS).to_iterable_dataset(), "data.take(N)"),
        (iter(RECORDS), "list(data)"),
        ({"prompt": ["a"] * 9999, "completion": ["b"] * 9999}, "pandas.DataFrame(data)"),
        (pa.Table.from_pylist(RECORDS), "cannot be a pyarrow.Table"),
        (["a.jsonl", pd.Series(["a"])], "data[1] cannot be a pandas.Series"),
        ({"path": iter(RECORDS), "weight": 1}, "list(data)"),
        (["Two red ladders."] * 9999, "{'text': text}"),
    ],
)
def test_other_containers_are_refused_in_one_line(value, fix):
    with pytest.raises(InputError) as raised:
        separate(value, "data")
    assert fix in (message := str(raised.value))
    assert len(message) < 200
    assert "\n" not in message


def test_a_list_holds_sources_or_records_as_its_first_item_does():
    Path("my data.jsonl").touch()
    sources = ["my data.jsonl", "my *.jsonl", {"path": "owner/set", "split": "dev"}]
    assert separate(sources, "data") == (sources, [])
    assert separate([{"path": Path("a"), "weight": 2}], "data") == (
        [{"path": "a", "weight": 2}],
        [],
    )
    code = [{"path": "a.py", "text": "pass"}]
    assert [(s.name, s.data) for s in separate(code, "data")[1]] == [("data", code)]
    mixed = [pd.DataFrame(RECORDS), "a.jsonl", {"path": code, "format": "text"}, code]
    assert [s.name for s in separate(mixed, "data")[1]] == ["data[0]", "data[2]", "data[3]"]


def test_a_message_names_the_record_by_its_index_even_if_its_path_was_shortened():
    path = Path("/a (long) folder" * 5, "train-0123456789ab.jsonl")
    text = f"data.train: {path}: 2 dropped ({join_names([f'{path}:1', f'{path}:20'])}); {path}:3: x"
    expected = "data.train: 2 dropped (data.train[0], data.train[19]); data.train[2]: x"
    assert in_callers_terms(text, {path: "data.train"}) == expected
