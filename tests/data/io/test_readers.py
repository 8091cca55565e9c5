import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.schema import Columns
from finetune.data.formats.records import columns_of
from finetune.data.io import json_records
from finetune.data.io.files import files_at
from finetune.data.io.layouts import LayoutDetector
from finetune.data.io.readers import READERS
from finetune.data.io.records import MAX_CHARACTERS, ReadContext
from finetune.utils.errors import InputError
from tests.data.support import load, show, write

RECORDS = [{"prompt": "2 é", "completion": "b, “x”"}, {"prompt": "c", "completion": "d\ne"}]
EXPECTED = ["2 é[b, “x”</s>]", "c[d\ne</s>]"]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, ensure_ascii=False, indent=2)
TABLE = 'prompt,completion\n2 é,"b, “x”"\nc,"d\ne"\n'
TABS = 'prompt\tcompletion\n2 é\tb, “x”\nc\t"d\ne"\n'
CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\x00\r\ufeff"))


def parquet(table):
    pq.write_table(pa.table(table) if isinstance(table, dict) else table, file := io.BytesIO())
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def read(name, content):
    [file] = files_at(Path(write(name, content)))
    records = READERS[file.kind](ReadContext(file, LayoutDetector("auto", Columns())))
    return [(record.line, columns_of(record.content)) for record in records]


@pytest.mark.parametrize(
    ("name", "text"), [("d.jsonl", CLEAN), ("d.json", ARRAY), ("d.csv", TABLE), ("d.tsv", TABS)]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_file_reads_the_same_however_it_was_saved(tokenizer, name, text, newline, encoding):
    assert show(tokenizer, write(name, text.replace("\n", newline).encode(encoding))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", CLEAN.replace("\n", "\n \n")),
        ("d.jsonl", CLEAN.rstrip()),
        ("d.jsonl", "\ufeff" + CLEAN.replace("\n", "\n\ufeff")),
        ("d.jsonl", CLEAN.replace('"prompt"', '" Prompt"', 1)),
        ("d.jsonl", ARRAY),
        ("d.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("d.json", CLEAN),
        ("d.json", json.dumps(RECORDS)),
        ("d.json", json.dumps({"version": 2, "by": 'a "b"', "data": RECORDS, "count": 2})),
        ("D.JSONL.GZ", gzip.compress(CLEAN.encode())),
        ("d.jsonl.gz", CLEAN),
        ("d.json.bz2", bz2.compress(ARRAY.encode())),
        ("d.csv.xz", lzma.compress(TABLE.encode("utf-16"))),
        ("d.jsonl.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
        ("d.csv.lz4", pa.compress(TABLE.encode(), "lz4", asbytes=True)),
        ("d.zip", zipped(**{"a/d.csv": TABLE, "README.md": "x", "__MACOSX/d.csv": "\0"})),
        ("d.parquet", parquet(pa.Table.from_pylist(RECORDS))),
        ("d.parquet.gz", gzip.compress(parquet(pa.Table.from_pylist(RECORDS)))),
        ("d.csv", TABS.replace("\t", ";")),
        ("d.csv", TABS),
        ("d.txt", TABS.encode("utf-16")),
        ("d.csv", "sep=;\n" + TABS.replace("\t", ";")),
        ("d.csv", "Orders, by week\n\n,\n" + TABLE),
        ("d.csv", "Text\n" + TABLE),
        ("d.csv", TABLE.replace("prompt,completion", " PROMPT , Completion ")),
        ("d.csv", 'prompt, completion\n2 é, "b, “x”"\nc, "d\ne"\n'),
        ("d.csv", TABLE.replace("\nc,", "\n\n,\nprompt,completion\nc,") + ",\n"),
        ("d.csv", ',prompt,completion,,\n0,2 é,"b, “x”",,\n1,c,"d\ne"\n'),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_every_form_gives_the_tokens_of_the_clean_file(tokenizer, name, content):
    assert show(tokenizer, write(name, content)) == EXPECTED


@given(st.lists(st.text(), min_size=1, max_size=4), st.booleans())
def test_any_text_survives_json_lines(texts, ascii_only):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=ascii_only) + "\n" for text in texts)
    assert read("d.jsonl", lines) == [(n, {"text": text}) for n, text in enumerate(texts, 1)]


@given(st.lists(st.text(), max_size=5), st.sampled_from([None, 1]), st.integers(1, 40))
def test_an_array_reads_the_same_through_any_buffer(texts, indent, buffer):
    records = [{"text": text, "flags": [True, None]} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "BUFFER_CHARACTERS", buffer)
        actual = read("d.json", json.dumps(records, indent=indent, ensure_ascii=buffer % 2))
    assert actual == [(2 + 7 * n if indent else 1, record) for n, record in enumerate(records)]


@given(
    st.lists(st.tuples(CELLS, CELLS.filter(str.strip)), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_cells_survive_a_table(rows, delimiter, quoting):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("question", "answer"), *rows])
    assert [tuple(record.values()) for _, record in read("d.csv", file.getvalue())] == rows


def test_numbers_keep_their_spelling(tokenizer):
    lines = "".join(f'{{"question": "q", "answer": {a}}}\n' for a in ("42", "1.50", "true"))
    assert show(tokenizer, write("d.jsonl", lines)) == ["q[42</s>]", "q[1.50</s>]", "q[true</s>]"]


def test_cells_are_text(tokenizer):
    cells = ["NA", "null", "007", "1e3", "TRUE", "=1+1", " 4"]
    table = "question,answer\n" + "".join(f"q,{cell}\n" for cell in cells)
    assert show(tokenizer, write("d.csv", table)) == [f"q[{cell}</s>]" for cell in cells]


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([42]), "42"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([True]), "true"),
        (pa.array([Decimal("1.50")]), "1.50"),
        (pa.array([datetime.date(2026, 1, 2)]), "2026-01-02"),
        (pa.array(["yes"]).dictionary_encode(), "yes"),
    ],
)
def test_a_typed_column_is_trained_as_text(tokenizer, column, text):
    content = parquet({"question": ["q"], "answer": column, "picture": [b"\xff"]})
    assert show(tokenizer, write("d.parquet", content)) == [f"q[{text}</s>]"]


def test_an_empty_cell_is_an_empty_text(tokenizer):
    name = write("d.csv", "question,answer\nq,\n,q it\nq,a\n")
    assert show(tokenizer, name) == ["q[ it</s>]", "q[a</s>]"]
    assert load(tokenizer, name).sources[0]["dropped_empty"] == 1


def test_a_space_that_only_some_cells_have_is_kept_with_a_warning(tokenizer, caplog):
    name = write("d.csv", "question, answer\nq, a\nq,b\n")
    assert show(tokenizer, name) == ["q[ a</s>]", "q[b</s>]"]
    assert "only some cells have a space" in caplog.text


def test_a_space_after_every_delimiter_is_removed_with_a_warning(tokenizer, caplog):
    name = write("d.csv", 'question, answer\nq, a\nq, " b"\n')
    assert show(tokenizer, name) == ["q[a</s>]", "q[ b</s>]"]
    assert "has a space after it, which was removed" in caplog.text


def test_a_single_column_may_hold_any_delimiter(tokenizer):
    name = write("d.csv", 'text\n"q, r"\nq, s; t\n')
    assert show(tokenizer, name) == ["q[, r</s>]", "q[, s; t</s>]"]


def test_a_tsv_without_quoting_keeps_its_quotation_marks(tokenizer):
    name = write("d.tsv", 'question\tanswer\nq\t"No," she said\nq\t"Yes"\n')
    assert show(tokenizer, name) == ['q["No," she said</s>]', 'q["Yes"</s>]']


def test_a_text_file_is_one_document(tokenizer):
    assert show(tokenizer, write("d.txt", "q\r\n\r\ntwo\r\n")) == ["q[\n\ntwo\n</s>]"]


@pytest.mark.parametrize("text", [TABLE, CLEAN])
def test_records_in_a_text_file_get_a_warning(tokenizer, caplog, text):
    assert len(show(tokenizer, write("d.txt", text), format="text")) == 1
    assert "starts like" not in caplog.text
    assert len(show(tokenizer, "d.txt")) == 1
    assert "d.txt: it starts like" in caplog.text


def test_a_guess_is_logged_on_every_start(tokenizer, caplog):
    name = write("d.csv", ("Orders\n" + TABLE).encode("cp1252"))
    for _ in range(2):
        caplog.clear()
        load(tokenizer, name)
        assert "d.csv: not UTF-8, so it was read as Windows-1252" in caplog.text
        assert "'Orders' was taken for a title" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Пожалуйста пришлите четыре лестницы", "cp1251"),
        ("こんにちは世界", "shift_jis"),
        ("Zażółć gęślą jaźń", "cp1250"),
    ],
)
def test_another_code_page_must_be_named_and_leaves_utf8_files_alone(tokenizer, text, encoding):
    table = f"question,answer\nq,{text}\n"
    names = [write("a.csv", table.encode(encoding)), write("b.csv", table)]
    with pytest.raises(InputError, match=r"a.csv:2: not UTF-8.*data.encoding"):
        load(tokenizer, names)
    assert show(tokenizer, names, encoding=encoding) == [f"q[{text}</s>]"] * 2


@pytest.mark.parametrize(("text", "encoding"), [("Привет мир", "cp1251"), ("mały", "cp1250")])
def test_a_few_words_that_pass_for_windows_1252_get_a_warning(tokenizer, caplog, text, encoding):
    table = f"question,answer\nq,{text}\n"
    names = [write("a.csv", table.encode(encoding)), write("b.csv", table)]
    load(tokenizer, names)
    assert "a.csv: not UTF-8, so it was read as Windows-1252. If it is not, set" in caplog.text
    assert show(tokenizer, names, encoding=encoding) == [f"q[{text}</s>]"] * 2


BROKEN_RECORDS = [
    ("d.jsonl", CLEAN + '\n{"prompt": "a",\n', r"d.jsonl:4: not valid JSON"),
    ("d.jsonl", '{"prompt": "a\n' + CLEAN, r"d.jsonl:1: not valid JSON"),
    ("d.jsonl", CLEAN + "[1]", r"d.jsonl:3: each record must be one object"),
    ("d.jsonl", CLEAN + '{"prompt": "a"}', r"d.jsonl:3: no column 'completion'"),
    ("d.jsonl", '{"prompt": "a"}\n' + CLEAN, r"d.jsonl:1: the columns are \['prompt'\]"),
    ("d.jsonl", CLEAN + '{"text": "a"}', r"d.jsonl:3: this record is laid out as text"),
    ("d.jsonl", CLEAN + '{"prompt": "a", "completion": null}', r"d.jsonl:3: 'completion' is null"),
    ("d.jsonl", CLEAN + '{"prompt": "a", "completion": NaN}', r"d.jsonl:3: 'completion' is NaN"),
    ("d.jsonl", CLEAN + '{"prompt": ["a"], "completion": "b"}', r"d.jsonl:3: 'prompt' is a list"),
    ("d.jsonl", '{"text": "a", "text": "b"}\n' + CLEAN, r"d.jsonl:1: .*'text' occurs twice"),
    ("d.jsonl", CLEAN + '{"prompt": "\\ud83d", "completion": "b"}', r"d.jsonl:3: .*surrogate"),
    ("d.jsonl", CLEAN.encode() + b'{"prompt": "\xe9"}', r"d.jsonl:3: not UTF-8"),
    ("d.jsonl", CLEAN + "[" * 100_000, r"d.jsonl:3: nested deeper than the limit of 64"),
    ("d.jsonl", CLEAN + '{"a":' * 65 + "1" + "}" * 65, r"d.jsonl:3: nested deeper"),
    ("d.json", ARRAY[:-2] + ",\n7]", r"d.json:10: each record must be one object"),
    ("d.csv", TABLE + "f,g,h\n", r"d.csv:5: the row has 3 cells, but the header has 2"),
    ("d.csv", TABLE + "total\n", r"d.csv:5: the row has 1 cells"),
    ("d.csv", TABLE + 'f,"g" h\n', r"d.csv:5: a quoted cell is not closed"),
    ("d.csv", TABLE + 'f,"g\nh,i\n', r"d.csv:5: a quoted cell .* up to 6"),
    (
        "d.parquet",
        parquet(pa.Table.from_pylist([*RECORDS, {"prompt": "f"}])),
        r"d.parquet:3: 'completion' is null",
    ),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), BROKEN_RECORDS, ids=[case[2] for case in BROKEN_RECORDS]
)
def test_a_broken_record_is_named_by_file_and_line_or_skipped_and_counted(
    tokenizer, name, content, message
):
    with pytest.raises(InputError, match=message):
        load(tokenizer, write(name, content))
    assert show(tokenizer, name, on_error="skip") == EXPECTED
    [account] = load(tokenizer, name, on_error="skip").sources
    assert (account["records"], account["skipped_broken"]) == (3, 1)
    assert account["broken"][0].startswith(message.partition(" ")[0])


BROKEN_FILES = [
    ("d.json", ARRAY[:-20], r"d.json:8: not valid JSON"),
    ("d.json", ARRAY.replace("},", "}"), r"d.json:6: not valid JSON \(expected a comma"),
    ("d.json", json.dumps({"train": RECORDS, "test": RECORDS}), r"d.json:1: more follows"),
    ("d.jsonl", "[" * 100_000, r"d.jsonl:1: nested deeper"),
    ("d.jsonl", '{"a": "x", "b": "y"}', r"d.jsonl:1: the columns are \['a', 'b'\].*columns.text"),
    ("d.jsonl", "\n", r"d.jsonl holds no records"),
    ("d.jsonl", CLEAN.encode("utf-16")[:-1], r"d.jsonl:1: not UTF-8.*data.encoding"),
    ("d.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], r"d.jsonl.gz: damaged, cut short"),
    ("d.jsonl.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-9], r"zst: damaged"),
    ("d.zip", zipped(**{"d.csv": TABLE})[:-9], r"d.zip: damaged"),
    ("d.parquet", parquet({"text": ["a"]})[:-9], r"d.parquet: damaged"),
    ("d.csv", "Title\na;b\n1;2\n", r"d.csv:2: the columns are \['a', 'b'\].*header row"),
    ("d.csv", "kind,body\ntext,send it\n", r"d.csv:1: the columns are \['kind', 'body'\]"),
    ("d.csv", "question,answer,answer\n1,2,3\n", r"d.csv:2: two columns are named 'answer'"),
    ("d.parquet", parquet({"text": pa.array([b"a", b"\xff"]).view("string")}), ":2: 'text' is bin"),
    ("d.txt", "one\ntwo\0" + "three" * 20, r"d.txt:2: not UTF-8"),
    ("d.xlsx", b"PK", r"cannot read d.xlsx. Save it as CSV"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), BROKEN_FILES, ids=[case[2] for case in BROKEN_FILES]
)
def test_a_broken_file_stops_the_run_with_the_cause(tokenizer, name, content, message):
    with pytest.raises(InputError, match=message):
        load(tokenizer, write(name, content))


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("d.jsonl", '{"text": "a"}\n{"text": "', '"}'),
        ("d.json", '[{"text": "a"},\n{"text": "', '"}]'),
        ("d.csv", 'text\n"', '"'),
    ],
)
def test_a_record_past_the_limit_is_refused(tokenizer, name, start, end):
    with pytest.raises(InputError, match=rf"{name}:2: .*limit of 33,554,432 characters"):
        load(tokenizer, write(name, start + "x" * (MAX_CHARACTERS + 1) + end))


def test_a_parquet_record_past_the_limit_is_refused(tokenizer):
    name = write("d.parquet", parquet({"text": ["a", "x" * (MAX_CHARACTERS + 1)]}))
    with pytest.raises(InputError, match=r"d.parquet:2: .*limit of 33,554,432 characters"):
        load(tokenizer, name)


@pytest.mark.parametrize("encoding", ["iso2022_jp", "hz", "utf-7"])
def test_a_named_7_bit_encoding_is_used(tokenizer, encoding):
    table = "prompt,completion\nq,\u65e5\u672c\n"
    names = [write("a.csv", table.encode(encoding)), write("b.csv", table)]
    assert show(tokenizer, names, encoding=encoding) == ["q[\u65e5\u672c</s>]"] * 2


def test_utf_16_that_is_cut_short_is_an_error_when_it_is_named(tokenizer):
    with pytest.raises(InputError, match=r"d.jsonl: broken utf-16"):
        load(tokenizer, write("d.jsonl", CLEAN.encode("utf-16")[:-1]), encoding="utf-16")


def test_utf_16_without_a_bom_gets_a_warning_unless_it_is_named(tokenizer, caplog):
    name = write("d.csv", TABLE.encode("utf-16-be"))
    assert show(tokenizer, name, encoding="utf-16-be") == EXPECTED
    assert "not UTF-8" not in caplog.text
    assert show(tokenizer, name) == EXPECTED
    assert "d.csv: not UTF-8, so it was read as UTF-16BE. If it is not, set" in caplog.text


def test_western_text_that_looks_odd_is_refused_until_it_is_named(tokenizer):
    name = write("d.txt", "½ cup\n".encode("cp1252"))  # valid UTF-16 as well
    with pytest.raises(InputError, match=r"d.txt:1: not UTF-8.*data.encoding"):
        load(tokenizer, name)
    assert show(tokenizer, name, encoding="cp1252") == show(tokenizer, write("e.txt", "½ cup\n"))


def test_an_ascii_file_is_not_read_as_the_utf_16_that_is_named(tokenizer):
    name = write("a.csv", "prompt,completion\nq,a\n")
    assert show(tokenizer, name, encoding="utf-16-le") == ["q[a</s>]"]
