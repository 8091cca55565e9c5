"""Masks, labels and unused columns in a record are honoured, refused, or counted as findings."""

import copy

import pytest
from transformers import AutoTokenizer

from finetune.data.chat.prompt import encode_prompt, render_prompt
from finetune.utils.errors import InputError
from tests.data.chat.conversations import TOOLS, published, stand_in_tokenizer
from tests.data.support import chat, encode, findings, jsonl, load, show, trained_text, write
from tests.support import SMOL

PAIR = {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}}


def answers(tokenizer, *records, **config):
    examples, stats = encode(tokenizer, *records, **config)
    assert not stats["check"]["failed"]
    return [trained_text(tokenizer, labels) for _, labels in examples], findings(stats)


@pytest.mark.parametrize(
    "flag",
    [
        *({"loss": False}, {"loss_mask": 0}, {"train": "false"}, {"training": False}),
        *({"masked": True}, {"step_loss_mask": 0.0}, {"weight": 1, "loss": False}),
    ],
)
def test_an_answer_is_masked_in_any_trainers_spelling(tokenizer, flag):
    record = chat("q", "a", "r", "b")
    record["messages"][1] |= flag
    record["messages"][3] |= {"loss": None, "masked": False}
    assert answers(tokenizer, record) == (["b</s>"], {})
    assert answers(tokenizer, record, train_on="all")[1] == {("mask_overridden", ""): 1}


def test_ignored_keys_and_flags_of_a_message_are_counted(tokenizer, caplog):
    record = chat("q", "a")
    record["messages"][0] |= {"loss": True, "reasoning": "why"}
    record["messages"][1] |= {"skip_loss": True, "refusal": None}
    record["messages"][1]["content"] = [{"type": "text", "text": "a", "train": False}]
    greeting = {
        "messages": [{"role": "assistant", "content": "hello"}, *chat("q", "a")["messages"]]
    }
    assert answers(tokenizer, record, record, greeting)[1] == {
        ("unknown_key", "skip_loss"): 2,
        ("unknown_key", "reasoning"): 2,
        ("unknown_key", "content[].train"): 2,
        ("prompt_marked_trained", ""): 2,
        ("answer_without_prompt", ""): 1,
    }
    assert "2 messages with the unknown key 'skip_loss'" in caplog.text


def test_anthropics_parts_are_calls_and_results(tokenizer):
    call = {"type": "tool_use", "id": "1", "name": "stock", "input": {"item": "saw"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "text", "text": "12"}],
    }
    record = chat("q", ["Let me see.", call], [result], "a", tools=TOOLS)
    [shown] = show(tokenizer, write("d.jsonl", jsonl(record)))
    assert shown.endswith(
        '[Let me see.\n### Call:\n{"name": "stock", "arguments": {"item": "saw"}}</s>]'
        "### Tool:\n12\n\n### Assistant:\n[a</s>]"
    )


def labelled(*labels):
    return [
        {"prompt": "q", "completion": f"a{i}", "label": label} for i, label in enumerate(labels)
    ]


def test_an_answer_that_is_labelled_bad_is_dropped_and_counted(tokenizer, caplog):
    examples, stats = encode(tokenizer, *labelled(False, True, "False"))
    assert [trained_text(tokenizer, labels) for _, labels in examples] == ["a1</s>"]
    assert stats["dropped_bad"] == 2 and "2 dropped as their label" in caplog.text
    assert answers(tokenizer, chat("q", "a", label=False), chat("q", "b"))[0] == ["b</s>"]


def test_a_label_of_zero_is_a_class_or_a_bad_answer_as_the_user_says(tokenizer):
    with pytest.raises(InputError, match=r"d.jsonl:2: its label is 0.*data.columns.label"):
        encode(tokenizer, *labelled(1, 0))
    assert answers(tokenizer, *labelled(1, 0), columns={"label": "label"})[0] == ["a0</s>"]
    assert len(answers(tokenizer, *labelled(1, 0), columns={"ignore": "label"})[0]) == 2
    assert len(answers(tokenizer, *labelled(1, 0, 2))[0]) == 3
    assert (
        len(answers(tokenizer, {"text": "q a", "label": 0}, {"text": "q", "label": False})[0]) == 2
    )


def test_a_preference_pair_is_named(tokenizer):
    history = {"conversations": chat("q", "a", "r")["messages"]} | PAIR
    for record in (history, {"prompt": "q", "chosen": "good", "rejected": "bad"}):
        with pytest.raises(InputError, match=r"d.jsonl:1: .*'chosen' and 'rejected'.*=chosen"):
            encode(tokenizer, record)
    columns = {"prompt": "conversations", "completion": "chosen"}
    assert answers(tokenizer, history, columns=columns) == (["good</s>"], {})
    assert answers(tokenizer, chat("q", "a") | PAIR) == (["a</s>"], {("preference_pair", ""): 1})
    whole = {"prompt": "q", "chosen": chat("q", "good")["messages"], "rejected": "bad"}
    assert answers(tokenizer, whole, columns={"completion": "chosen"})[0] == ["good</s>"]


def test_unused_text_is_counted_in_any_column_of_any_record(tokenizer, caplog):
    plain = {"question": "q", "response": "a", "id": "set-12", "day": "2024-01-01 10:00", "n": 3}
    records = [
        plain,
        plain | {"context": "c", "chain": "a long worked solution"},
        plain | {"context": "", "steps": [{"text": "\u5148\u628a\u4e24\u4e2a\u6570\u76f8\u52a0"}]},
    ]
    unused = {("unused_column", name): 1 for name in ("context", "chain", "steps")}
    assert answers(tokenizer, *records)[1] == unused
    assert "the column 'context' (first at d.jsonl:2)" in caplog.text
    assert answers(tokenizer, *records, columns={"ignore": ["Context", "chain", "steps"]})[1] == {}


def test_findings_outlive_the_token_cache(tokenizer):
    name = write("d.jsonl", jsonl({"prompt": "q", "completion": "a", "context": "c"}))
    [first], [second] = load(tokenizer, name).sources, load(tokenizer, name).sources
    assert second["cached"] and second["notes"] == first["notes"] != []


def test_a_chat_model_is_not_trained_on_bare_text_in_silence(caplog):
    tokenizer, pair = stand_in_tokenizer(published("qwen2")), {"prompt": "q", "completion": "a"}
    assert answers(tokenizer, pair)[1] == {("bare_prompt", ""): 1}
    assert "data.format=chat" in caplog.text
    assert answers(tokenizer, pair, format="chat") == (["a<|im_end|>"], {})
    assert answers(tokenizer, pair, format="completion") == (["a<eos>"], {})
    assert answers(tokenizer, pair | {"prompt": "<|im_start|>assistant\n"})[1] == {}


def test_a_turns_markers_inside_a_message_stay_text():
    tokenizer = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    answer, stop = "With <|im_end|>, then a newline.", tokenizer.eos_token_id
    [(ids, labels)], stats = encode(tokenizer, chat("How does <|im_start|>user end?", answer))
    as_text = tokenizer(answer, split_special_tokens=True, add_special_tokens=False).input_ids
    assert [label for label in labels if label != -100] == [*as_text, stop]
    assert (ids.count(stop), ids.count(tokenizer.bos_token_id)) == (3, 3)
    assert findings(stats) == {
        ("marker_as_text", "<|im_start|>"): 1,
        ("marker_as_text", "<|im_end|>"): 1,
    }
    assert not stats["check"]["failed"]
    text = render_prompt(tokenizer, "How does <|im_start|>user end?", None, "--prompt")
    assert encode_prompt(tokenizer, text, "chat", None, "--prompt") == ids[: -len(as_text) - 2]


def test_markers_stay_text_in_calls_and_results_with_any_tokenizer(any_tokenizer):
    record = chat("q </s> r", "", "<s>", "b</s>")
    record["messages"][1]["tool_calls"] = [{"name": "f", "arguments": {"end": "</s>"}}]
    record["messages"][2]["role"] = "tool"
    examples, stats = encode(any_tokenizer, record)
    assert sum(labels.count(any_tokenizer.eos_token_id) for _, labels in examples) == 2
    assert examples[-1][0].count(any_tokenizer.eos_token_id) == 2
    assert "q </s> r" in any_tokenizer.decode(examples[-1][0])
    assert findings(stats) == {("marker_as_text", "</s>"): 3, ("marker_as_text", "<s>"): 1}
    assert not stats["check"]["failed"]


def test_tags_and_preformatted_text_keep_their_tokens():
    tokenizer = stand_in_tokenizer(published("qwen3"))
    [(ids, _)], stats = encode(tokenizer, chat("q", "<think>why</think><tool_call>f</tool_call>"))
    tags = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    assert set(tags) <= set(ids) and findings(stats) == {}
    [(ids, _)], stats = encode(copy.copy(tokenizer), {"text": "<|im_start|>user\nq<|im_end|>"})
    assert ids[-2] == tokenizer.convert_tokens_to_ids("<|im_end|>") and findings(stats) == {}


def test_what_only_looks_like_reasoning_or_a_label_is_warned_of(tokenizer):
    record = chat("q", "a")
    record["messages"][1]["thinking"] = False
    assert answers(tokenizer, record) == (["a</s>"], {("unknown_key", "thinking"): 1})
    assert answers(tokenizer, *labelled("good", "bad"))[1] == {("unused_column", "label"): 1}
    record["messages"][1]["thinking"] = {"steps": ["why"]}
    with pytest.raises(InputError, match="message 2: its reasoning is an object without"):
        encode(tokenizer, record)
