import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from finetune.utils.errors import InputError
from tests.data.preferences import answer, load_file, load_records, messages, pair, shown
from tests.data.support import findings, load, write

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = "### User:\nQ?\n\n### Assistant:\n"
BRIEF = f"### System:\nBe brief.\n\n{ASKED}"
AFTER_HISTORY = f"### User:\nHi\n\n### Assistant:\nHello</s>{ASKED}"
HISTORY = messages("Hi", "Hello", "Q?")
SHAREGPT = [
    {"from": f, "value": m["content"]}
    for f, m in zip(("human", "gpt", "human"), HISTORY, strict=True)
]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q?\n\nAssistant:"
WHOLE = {"chosen": [*HISTORY, answer("good")], "rejected": [*HISTORY, answer("bad")]}
TEXTS = {"chosen": "good", "rejected": "bad"}
CHATS = {
    "messages": (pair(HISTORY, [answer("good")], [answer("bad")]), AFTER_HISTORY),
    "text sides": (pair(HISTORY, **TEXTS), AFTER_HISTORY),
    "text prompt": (pair("Q?", [answer("good")], "bad"), ASKED),
    "whole": (WHOLE, AFTER_HISTORY),
    "one whole": (WHOLE | {"rejected": "bad"}, AFTER_HISTORY),
    "repeated messages": (pair(HISTORY, **WHOLE), AFTER_HISTORY),
    "ultrafeedback": (pair("Q?", **WHOLE, messages=WHOLE["chosen"], score=8), AFTER_HISTORY),
    "copy as prompt": (WHOLE | {"messages": WHOLE["chosen"]}, AFTER_HISTORY),
    "copy of the answer": (TEXTS | {"messages": WHOLE["chosen"]}, AFTER_HISTORY),
    "system apart": (pair([SYSTEM], messages("Q?", "good"), messages("Q?", "bad")), BRIEF),
    "sharegpt": (
        {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "good"}, "rejected": "bad"},
        AFTER_HISTORY,
    ),
    "orca": (TEXTS | {"system": "Be brief.", "question": "Q?"}, BRIEF),
    "orca without system": (TEXTS | {"system": "", "question": "Q?"}, ASKED),
    "alpaca": (TEXTS | {"instruction": "Do", "input": "it"}, ASKED.replace("Q?", "Do\n\nit")),
    "argilla": (
        {"instruction": "Q?", "chosen_response": "good", "rejected_response": "bad"},
        ASKED,
    ),
}


def saved(record, suffix):
    name = f"p.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), name)
    elif suffix == "csv":
        cells = [v if isinstance(v, str) else json.dumps(v) for v in record.values()]
        with open(name, "w", newline="") as file:  # noqa: PTH123
            csv.writer(file).writerows([record, cells])
    else:
        write(name, json.dumps([record], indent=1) if suffix == "json" else json.dumps(record))
    return name


@pytest.mark.parametrize("name", CHATS)
def test_every_form_of_a_chat_pair_trains_the_last_answers_in_every_file_type(tokenizer, name):
    record, prompt = CHATS[name]
    for suffix in ("jsonl", "json", "csv", "parquet"):
        data = load_file(tokenizer, saved(record, suffix))
        assert shown(tokenizer, data.train) == [f"+{prompt}[good</s>]", f"-{prompt}[bad</s>]"]
        assert data.sources[0]["notes"] == []


@pytest.mark.parametrize(
    ("record", "prompt", "sides"),
    [
        (pair(), "Q?", (" good", " bad")),
        ({"chosen": f"{HH} It is", "rejected": f"{HH} It isn't"}, HH, (" It is", " It isn't")),
        (pair("Q?", f"{HH} good", f"{HH} bad"), HH, (" good", " bad")),
        ({"chosen": "Sky is blue", "rejected": "Sky is black"}, "Sky is", (" blue", " black")),
        (pair("Hi", "Hi there", "Hi."), "Hi", ("Hi there", "Hi.")),
        (pair("Q?", '{"value": 1}', '{"role": "x"}'), "Q?", ('{"value": 1}', '{"role": "x"}')),
    ],
)
def test_text_pairs_are_bare_text(tokenizer, record, prompt, sides):
    expected = [f"{sign}{prompt}[{side}</s>]" for sign, side in zip("+-", sides, strict=True)]
    assert shown(tokenizer, load_records(tokenizer, record).train) == expected


def test_a_prompt_that_both_texts_repeat_is_read_once_and_counted(tokenizer):
    prompt = "The sky above us is"
    data = load_records(tokenizer, pair(prompt, f"{prompt} blue", f"{prompt} red"))
    assert shown(tokenizer, data.train) == [f"+{prompt}[ blue</s>]", f"-{prompt}[ red</s>]"]
    assert findings(data.sources[0]) == {("repeated_prompt", ""): 1}


def test_a_chat_model_warns_of_bare_pairs_and_the_chat_format_reads_transcripts(tokenizer):
    chatty = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, eos_token="</s>")
    chatty.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    whole = {"chosen": f"{HH} good", "rejected": f"{HH} bad"}
    for record in (whole, pair(HH)):
        assert findings(load_records(chatty, record).sources[0]) == {("bare_prompt", ""): 1}
        data = load_records(tokenizer, record, format="chat")
        assert shown(tokenizer, data.train)[1] == f"-{AFTER_HISTORY}[bad</s>]"
    assert not findings(load_records(chatty, {"chosen": "a b", "rejected": "a c"}).sources[0])


def test_the_user_names_the_columns(tokenizer):
    record = {"about": "A.", "ask": "Q?", "Win": " good", "lose": " bad", "why": "it is nicer"}
    columns = {"prompt": ["about", "ask"], "chosen": "win", "rejected": "lose"}
    data = load_records(tokenizer, record, columns=columns)
    assert shown(tokenizer, data.train) == ["+A.\n\nQ?[ good</s>]", "-A.\n\nQ?[ bad</s>]"]
    assert findings(data.sources[0]) == {("unused_column", "why"): 1}


def test_each_side_has_the_tokens_that_it_has_for_sft(any_tokenizer):
    call = {"function": {"name": "stock", "arguments": {"item": "saw"}}}
    sides = answer("", tool_calls=[call]), answer("No </s> saws", reasoning_content="guess")
    shared = {"tools": [{"name": "stock", "parameters": {}}], "system": "Be brief."}
    settings = {"reasoning": "inline", "train_on": "last_answer"}
    data = load_records(any_tokenizer, pair(HISTORY, *sides, **shared), reasoning="inline")
    for example, side in zip(data.train, sides, strict=True):
        record = {"messages": [*HISTORY, side], **shared}
        [alone] = load_records(any_tokenizer, record, objective="sft", **settings).train
        assert example.input_ids.tolist() == alone.input_ids.tolist()
        assert example.labels.tolist() == alone.labels.tolist()
    assert data.sources[0]["check"] == {"records": 2, "failed": 0, "faults": []}


def test_a_side_of_several_turns_is_one_example_or_is_refused(tokenizer):
    record = {"chosen": messages("Q?", "Which?", "That", "good"), "rejected": messages("Q?", "bad")}
    later = "### User:\nThat\n\n### Assistant:\n"
    assert shown(tokenizer, load_records(tokenizer, record).train) == [
        f"+{ASKED}[Which?</s>]{later}[good</s>]",
        f"-{ASKED}[bad</s>]",
    ]
    no_end = write("t.jinja", "{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(InputError, match=r"p.jsonl:1: a side has several answers.*last_answer"):
        load_records(tokenizer, record, chat_template=no_end)
    data = load_records(tokenizer, record, WHOLE, chat_template=no_end, on_error="skip")
    assert (len(data.train), data.sources[0]["skipped_broken"]) == (2, 1)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_equal_and_empty_sides_drop_the_pair(tokenizer, objective):
    equal = [pair(rejected=" good"), pair(rejected=" good</s>"), pair(HISTORY, "a", [answer("a")])]
    empty = [pair(chosen=" "), pair(HISTORY, "a", []), pair(HISTORY, "a", answer("b", loss=False))]
    data = load_records(tokenizer, *equal, pair(), *empty, objective=objective)
    assert shown(tokenizer, data.train) == ["+Q?[ good</s>]", "-Q?[ bad</s>]"]
    assert (data.sources[0]["dropped_equal"], data.sources[0]["dropped_empty"]) == (3, 3)


@pytest.mark.parametrize(
    ("record", "error"),
    [
        (pair(rejected=None), "'rejected' is null"),
        ({"prompt": "Q?", "chosen": "a"}, "no column 'rejected'"),
        (pair(None), "'prompt', the prompt, is empty"),
        (pair("Q?", messages("Q?", "a"), messages("Q? No.", "b")), "differ in message 1, a user"),
        (pair("Other", **WHOLE), "'prompt' is not in it.*data.columns.ignore"),
        (pair("", f"{HH} a", "\n\nHuman: Ho\n\nAssistant: b"), "differ in a Human turn"),
        (pair(messages("Q?", "c"), "a", "b"), "'prompt' ends with an answer"),
        (pair([], [answer("a")], [answer("b")]), "no prompt before the two answers"),
        (pair(chosen=str([answer("a")])), "'chosen' is not valid JSON"),
        (pair(chosen=[{"role": "robot", "content": "a"}]), "in 'chosen', message 1: unknown role"),
        ({"question": "Q?", **TEXTS}, "laid out as"),
    ],
)
def test_a_broken_pair_is_named_or_skipped(tokenizer, record, error):
    with pytest.raises(InputError, match=f"p.jsonl:2: .*{error}"):
        load_records(tokenizer, pair(), record)
    data = load_records(tokenizer, pair(), record, on_error="skip")
    assert (len(data.train), data.sources[0]["skipped_broken"]) == (2, 1)


LABELLED = {"prompt": "Q?", "completion": " a", "label": False}


@pytest.mark.parametrize(
    ("record", "settings", "error"),
    [
        (LABELLED, {}, "p.csv:1: .*train.objective=kto.*data.columns.chosen"),
        ({"prompt": "Q?", "completion": "a"}, {}, "p.csv:1: .*train.objective=sft.*columns.chosen"),
        ({"prompt": "Q?", "answer": "a"}, {"objective": "kto"}, "no label.*data.columns.label"),
        ({"text": "a", "label": 1}, {"objective": "kto"}, "a label, but no prompt"),
        (
            LABELLED | {"label": "meh"},
            {"objective": "kto"},
            "p.csv:2: 'label', the label, is 'meh'",
        ),
        (
            LABELLED | {"prompt": ""},
            {"objective": "kto"},
            "p.csv:2: 'prompt', the prompt, is empty",
        ),
        ({"ask": "Q?", **TEXTS}, {}, "share no start.*data.columns.prompt"),
        (pair(question="Q?"), {}, "could be read as.*data.columns.prompt"),
        (pair(), {"columns": {"chosen": "win"}}, "without the 'win' of data.columns.chosen"),
        (pair(), {"columns": {"completion": "chosen"}}, "data.columns.completion: dpo reads pairs"),
        (pair(), {"columns": {"rejected": "chosen"}}, "data.columns.rejected: that is the chosen"),
        (pair(), {"format": "text"}, "data.format is text"),
        ({"chosen": "a b", "rejected": "a c"}, {"format": "chat"}, "unset data.format"),
        (pair(rejected=" good"), {}, "Give pairs whose sides differ"),
        (pair(), {"objective": "sft"}, "a preference pair.*train.objective=dpo"),
        (LABELLED | {"label": 0}, {"objective": "sft"}, "train.objective=kto"),
    ],
)
def test_data_that_does_not_suit_the_objective_names_the_key(tokenizer, record, settings, error):
    with pytest.raises(InputError, match=error):
        load_file(tokenizer, saved(record, "csv"), **settings)


@pytest.mark.parametrize("objective", ["orpo", "kto"])
def test_a_text_file_is_refused_even_if_errors_are_skipped(tokenizer, objective):
    with pytest.raises(InputError, match=r"a.txt:1: .*plain text.*train.objective=sft"):
        load_file(tokenizer, write("a.txt", "Some words."), objective, on_error="skip")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_kto_trains_the_last_answer_with_its_label(tokenizer, suffix):
    conversation = [*HISTORY, answer("a"), {"role": "user", "content": "Thanks"}]
    cases = [
        (LABELLED, {}, "-Q?[ a</s>]"),
        (LABELLED | {"label": 1}, {}, "+Q?[ a</s>]"),
        ({"messages": conversation, "label": 0}, {}, f"-{AFTER_HISTORY}[a</s>]"),
        (LABELLED | {"prompt": HISTORY, "completion": "a"}, {}, f"-{AFTER_HISTORY}[a</s>]"),
        (LABELLED | {"completion": messages("Q?", "a")}, {}, f"-{ASKED}[a</s>]"),
        ({"instruction": "Q?", "output": "a", "kto_tag": True}, {}, f"+{ASKED}[a</s>]"),
        ({"prompt": "Q?", "answer": " a", "ok": "FALSE"}, {"label": "ok"}, "-Q?[ a</s>]"),
    ]
    for record, columns, expected in cases:
        data = load_file(tokenizer, saved(record, suffix), "kto", columns=columns)
        assert shown(tokenizer, data.train) == [expected]
        assert data.sources[0]["notes"] == []


def test_a_label_never_passes_to_an_earlier_answer(tokenizer):
    records = [{"messages": [*HISTORY, answer(text)], "label": False} for text in ("", "a")]
    data = load_records(tokenizer, *records, objective="kto")
    assert (len(data.train), data.sources[0]["dropped_empty"]) == (1, 1)


def test_each_objective_has_its_own_cached_tokens(tokenizer):
    record = pair(completion=" a", label=False)
    paired = load_records(tokenizer, record)
    assert ("label_beside_pair", "label") in findings(paired.sources[0])
    assert load_records(tokenizer, record, objective="simpo").sources[0]["cached"]
    assert shown(tokenizer, load_file(tokenizer, "p.jsonl", "kto").train) == ["-Q?[ a</s>]"]
    with pytest.raises(InputError, match="their label calls the answer bad"):
        load(tokenizer, "p.jsonl")


def spots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from spots(value[key])


def test_any_value_in_any_place_gives_whole_pairs_or_a_counted_record(tokenizer):
    values = [None, "", 7, [], {}, [[]], ["a"], [{}], HH, "system", "assistant", "tool", SYSTEM]
    values += [[SYSTEM], [answer("a")], HISTORY, WHOLE["chosen"], json.dumps(HISTORY), "\ud800"]
    rng = random.Random(0)
    for name in ("messages", "ultrafeedback", "one whole", "sharegpt", "orca", "alpaca"):
        records = [CHATS[name][0]]
        for _ in range(150):
            records.append(record := json.loads(json.dumps(records[0])))
            for holder, key in rng.sample(list(spots(record)), rng.randint(1, 2)):
                holder[key] = rng.choice(values)
        data = load_records(tokenizer, *records, on_error="skip")
        [stats] = data.sources
        lost = stats["dropped_empty"] + stats["dropped_equal"] + stats["skipped_broken"]
        assert data.train.desirable.tolist() == [True, False] * (len(records) - lost)
        prompts = [e.input_ids[: (e.labels >= 0).argmax()].tolist() for e in data.train]
        assert all(prompts) and prompts[::2] == prompts[1::2]
