import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.utils.errors import InputError
from tests.data.support import chat, jsonl, load, show, write

EXCHANGE = "### User:\n{}\n\n### Assistant:\n[{}</s>]"


@pytest.fixture
def read(tokenizer):
    return lambda *records, **config: show(tokenizer, write("d.jsonl", jsonl(*records)), **config)


@pytest.mark.parametrize(
    "columns",
    [
        "prompt completion",
        "prompt generation",
        "prompt response",
        "question answer",
        "input output",
    ],
)
def test_prompts_and_completions_are_found_under_their_usual_names(read, columns):
    prompt, completion = columns.split()
    assert read({"id": 1, completion: "a", prompt: "q"}) == ["q[a</s>]"]


def test_the_users_columns_come_before_the_usual_ones(read):
    record = {
        "text": "t",
        "prompt": "p",
        "in": "i",
        "My Out": "q o",
        "turns": chat("q", "a")["messages"],
    }
    assert read(record, columns={"prompt": "in", "completion": "My Out"}) == ["i[q o</s>]"]
    assert read(record, columns={"completion": "my out"}) == ["p[q o</s>]"]
    assert read(record, columns={"text": "my_out"}) == ["q[ o</s>]"]
    assert read(record, columns={"messages": "turns"}) == [EXCHANGE.format("q", "a")]
    assert read(record, columns={"prompt": ["in", "prompt"], "completion": "text"}) == [
        "i\n\np[t</s>]"
    ]
    with pytest.raises(InputError, match=r"no layout with data.columns.text='body'"):
        read(record, columns={"text": "body"})


def test_a_file_that_fits_two_layouts_names_its_columns_and_the_key(read):
    record = {"text": "t", "prompt": "p", "completion": "c"}
    message = r"\['text', 'prompt', 'completion'\].* text \(text\) or completion.*Set data.format"
    for on_error in ("stop", "skip"):
        with pytest.raises(InputError, match=message):
            read(record, on_error=on_error)
    assert read(record, format="completion") == ["p[c</s>]"]
    record = {"question": "q", "answer": "a", "solution": "s"}
    with pytest.raises(InputError, match=r"answer\) or .*solution\).*data.columns.completion"):
        read(record)
    assert read(record, columns={"completion": "solution"}) == ["q[s</s>]"]


def test_a_column_that_the_answer_may_need_is_not_left_out_in_silence(read, caplog):
    read({"context": "c", "question": "q", "answer": "a"})
    assert "leaves out the column 'context'" in caplog.text


def test_alpaca_is_a_conversation(read):
    records = [{"instruction": "i", "input": value, "output": "o"} for value in ("x", "", None)]
    assert read(*records, {"instruction": "i", "output": 7}) == [
        EXCHANGE.format("i\n\nx", "o"),
        *[EXCHANGE.format("i", "o")] * 2,
        EXCHANGE.format("i", "7"),
    ]
    assert read({"instruction": "i", "context": "x", "response": "o"}) == read(records[0])
    assert read(records[1] | {"system": "s", "history": [["q", "a"]]}) == [
        "### System:\ns\n\n" + EXCHANGE.format("q", "a") + EXCHANGE.format("i", "o")
    ]


def test_each_nested_instance_is_an_example(read):
    instances = [{"input": "x", "output": "1"}, {"input": "", "output": "2"}]
    assert read({"instruction": "i", "instances": instances}) == [
        EXCHANGE.format("i\n\nx", "1"),
        EXCHANGE.format("i", "2"),
    ]


@pytest.mark.parametrize("roles", ["human gpt", "user assistant", "Human ChatGPT", "USER model"])
def test_sharegpt_roles_are_understood(read, roles):
    turns = zip(["system", *roles.split()], "sqa", strict=True)
    record = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    assert read(record) == ["### System:\ns\n\n" + EXCHANGE.format("q", "a")]


def test_one_conversation_reads_the_same_in_every_spelling(read, tokenizer):
    expected = [EXCHANGE.format("q r", "a")]
    question, answer = messages = chat("q r", "a")["messages"]
    parts = [{"type": "text", "text": "q"}, {"type": "input_text", "text": " r"}]
    assert read(chat(parts, [{"type": "text", "text": "a"}])) == expected
    assert read(messages, messages) == expected * 2
    assert read({"prompt": [question], "completion": [answer]}) == expected
    assert read({"question": "q r", "answer": "a"}, format="chat") == expected
    cell = json.dumps(messages).replace('"', '""')
    assert show(tokenizer, write("d.csv", f'id,messages\n1,"{cell}"\n')) == expected


def test_tool_calls_are_trained_and_their_results_are_not(read):
    tool = {"name": "stock", "parameters": {"maximum": 9}}
    call = {"name": "stock", "arguments": {"shelf": 3, "item": "saw"}}
    spelled = {"id": "1", "function": call | {"arguments": json.dumps(call["arguments"])}}
    openai = chat("q", None, tools=[{"type": "function", "function": tool}])
    openai["messages"][1]["tool_calls"] = [spelled]
    openai["messages"] += [{"role": "tool", "content": 12}, {"role": "assistant", "content": "a"}]
    turns = {"human": "q", "function_call": json.dumps(call), "observation": "12", "gpt": "a"}
    sharegpt = {
        "conversations": [{"from": role, "value": text} for role, text in turns.items()],
        "tools": json.dumps([tool]),
    }
    expected = (
        f"### Tools:\n{json.dumps(tool)}\n\n"
        + EXCHANGE.format("q", f"### Call:\n{json.dumps(call)}")
        + "### Tool:\n12\n\n### Assistant:\n[a</s>]"
    )
    assert read(openai) == read(sharegpt) == [expected]


def test_which_answers_are_trained(read):
    record, last = chat("q", "a", "r", "b"), EXCHANGE.format("r", "b")
    untrained = "### User:\nq\n\n### Assistant:\na</s>"
    assert read(record) == [EXCHANGE.format("q", "a") + last]
    assert read(record, train_on="last_answer") == [untrained + last]
    assert read(record, train_on="all") == ["#[" + untrained[1:] + last.replace("[", "")]
    record["messages"][1]["weight"] = 0
    assert read(record) == [untrained + last]


def test_a_conversation_with_no_answer_to_a_prompt_is_dropped_and_counted(tokenizer):
    greeting = {"messages": [{"role": "assistant", "content": "hello"}]}
    name = write("d.jsonl", jsonl(chat("q"), chat("q", " "), chat(), greeting, chat("q", "a")))
    [stats] = load(tokenizer, name).sources
    assert (stats["examples"], stats["dropped_empty"]) == (1, 4)


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"role": "narrator", "content": "a"}, "unknown role 'narrator'"),
        ({"role": "assistant"}, "no key 'content'"),
        ({"role": "assistant", "content": None}, "'content' is null"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "a part of type 'image_url'"),
        ({"role": "assistant", "content": "a", "weight": 0.5}, "a weight of 0.5"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "'arguments' is"),
        ("a", "it must be an object"),
    ],
)
def test_a_broken_message_is_named(read, message, fault):
    with pytest.raises(InputError, match=f"d.jsonl:2: message 2: {fault}"):
        read(chat("q", "a"), {"messages": [*chat("q")["messages"], message]})


def test_instances_cannot_multiply_a_record_past_the_limit(read):
    with pytest.raises(InputError, match="before each instance, the record is larger"):
        read({"instruction": "i" * 2**20, "instances": [{"output": "o"}] * 33})


def test_a_conversation_past_the_limit_is_refused(read):
    with pytest.raises(InputError, match=r"d.jsonl:1: more messages than the limit of 2,000"):
        read(chat(*"qa" * 1001))


ANYTHING = st.recursive(
    st.sampled_from([None, True, 0, 1.5, float("nan"), "", "a", "{}", "[1]", "user", "tool_call"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "name", "text", "function"]), inner)
    ),
    max_leaves=5,
)


def places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(max_examples=300)
@given(data=st.data(), value=ANYTHING)
def test_any_value_in_any_place_is_read_or_refused_with_its_line(tokenizer, data, value):
    calling = chat([{"type": "text", "text": "q"}], "a", system="s", tools=[{"name": "f"}])
    call = {"id": "1", "function": {"name": "f", "arguments": {"a": 1}}}
    calling["messages"][1] |= {"tool_calls": [call], "weight": 1, "name": "n"}
    nested = {
        "instruction": "i",
        "history": [["q", "a"]],
        "instances": [{"input": "", "output": "o"}],
    }
    pair = {"prompt": chat("q")["messages"], "completion": "a"}
    records = [calling, nested, pair]
    record = records[data.draw(st.integers(0, 2))]
    whole, spots = jsonl(record), list(places(record))
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    holder[key] = value
    try:
        [stats] = load(tokenizer, write("d.jsonl", whole + jsonl(record))).sources
    except InputError as error:
        assert str(error).startswith("d.jsonl:2: ")
    else:
        assert stats["examples"] + stats["dropped_empty"] >= stats["records"] == 2
