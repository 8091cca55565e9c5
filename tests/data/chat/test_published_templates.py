"""The rule for conversations, checked on every chat template that the `trl` package ships.

Every answer of a record is trained once, after exactly the prompt that inference would give, up to
the token at which inference stops. Nothing else is trained. Whatever cannot be trained as given is
refused or counted.
"""

import json
import re
from collections import defaultdict
from itertools import product
from zlib import crc32

import numpy as np
import pytest

from finetune.config.schema import DataConfig
from finetune.data.load import load_data
from tests.data.chat.conversations import PUBLISHED, Writer, published, stand_in_tokenizer
from tests.data.support import jsonl, write

NAMES = sorted(path.stem for path in PUBLISHED.glob("*.jinja"))
RANDOM_RECORDS = 8
WORD = re.compile(r"(?:ask|rule|say|why|arg|got)\d+x")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The tokens at which these models stop, beside their EOS.
STOPS = {
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|user|>", "<|observation|>", "<|eot|>", "</assistant>", "</s>"),
    *("<|content_model_end_sampling|>", "<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"),
    *("<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|endoftext|>"),
}
CLOSED = ("</think>", "<channel|>")


def words(value):
    return WORD.findall(json.dumps(value))


def dialects(messages, may_join):
    """Yield each form in which a client could pass these messages to a template.

    `may_join` merges the text before a call into its reasoning, as gpt-oss has one slot for both.
    """
    for joined, parts, as_json, null, key in product(*[(0, 1)] * 4, (*REASONING_KEYS, None)):
        converted = []
        for message in json.loads(json.dumps(messages)):
            message.pop("loss", None)
            for reasoning in [message.pop(k) for k in REASONING_KEYS if k in message]:
                if joined and may_join and message["content"] and "tool_calls" in message:
                    reasoning, message["content"] = f"{reasoning}\n\n{message['content']}", ""
                message |= {key: reasoning} if key else {}
            for call in message.get("tool_calls", []) if as_json else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            converted.append(
                message | ({"content": None} if null and not message["content"] else {})
            )
        yield converted


def renderings(tokenizer, record, end, prompting, may_join=False):
    seen = []
    for messages in dialects(record["messages"][:end], may_join):
        if messages not in seen:
            seen.append(messages)
            try:
                yield tokenizer.apply_chat_template(
                    messages,
                    record.get("tools"),
                    add_generation_prompt=prompting,
                    tokenize=False,
                    **record.get("chat_template_kwargs", {}),
                )
            except Exception:
                continue


def trained_answers(tokenizer, data):
    """Map each unique word to the trained spans that contain it, as (prompt, answer) ids."""
    by_word = defaultdict(list)
    for ids, labels, _ in data.train:
        edges = np.flatnonzero(np.diff(labels != -100, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            pair = ids[:start].tolist(), ids[start:end].tolist()
            for word in WORD.findall(tokenizer.decode(pair[1])) or ["none"]:
                by_word[word].append(pair)
    return by_word


def answers_of(record):
    return [
        (turn, message)
        for turn, message in enumerate(record["messages"])
        if message["role"] == "assistant" and message.get("loss", True)
    ]


def template_drops_a_part(tokenizer, record):
    """Return True if some prompt or answer of the record would lose a part in every dialect."""
    for turn, message in enumerate(record["messages"]):
        wanted = [w for w in words(message) if message["role"] != "assistant" or "why" not in w]
        after = [later for later, _ in answers_of(record) if later > turn]
        if message["role"] == "assistant":
            whole = renderings(tokenizer, record, turn + 1, False)
        else:
            whole = renderings(tokenizer, record, after[0], True) if after else None
            wanted += ["Count a part"] if "tools" in record else []
        if whole and not any(all(word in text for word in wanted) for text in whole):
            return True
    return False


def check_answer(tokenizer, record, turn, by_word, stops):
    """Assert the rule for one answer, and return whether its reasoning field was left out."""
    message = record["messages"][turn]
    fields = words([message.get(key) for key in REASONING_KEYS])
    said = [word for word in words(message) if word not in fields]
    [(prompt_ids, ids)] = by_word.pop(said[0])
    for word in said[1:]:
        assert by_word.pop(word) == [(prompt_ids, ids)]
    prompt, answer = tokenizer.decode(prompt_ids), tokenizer.decode(ids)
    assert prompt in renderings(tokenizer, record, turn, prompting=True, may_join=True)
    assert prompt_ids == tokenizer.encode(prompt, add_special_tokens=False)
    assert ids[-1] in stops and stops.isdisjoint(ids[:-1])

    is_inline, is_off = "<think>" in message["content"], prompt.rstrip().endswith(CLOSED)
    if prompt.endswith("<|channel>thought\n"):
        assert WORD.findall(answer[: answer.index("<channel|>")]) == fields
    elif prompt.rstrip().endswith("<think>"):
        opened, _, rest = answer.partition("</think>")
        assert "<think>" not in answer and "</think>" not in rest
        assert WORD.findall(opened) == [word for word in words(message) if "why" in word]
    elif not (is_off and is_inline):
        assert answer.count("<think>") == answer.count("</think>") <= (not is_off)
    if not fields or fields[0] in by_word:
        assert not fields or by_word.pop(fields[0]) == [(prompt_ids, ids)]
        return False
    shown = any(fields[0] in text for text in renderings(tokenizer, record, turn + 1, False))
    assert is_off or not (shown or "</think>" in tokenizer.chat_template)
    return True


def load(template, records):
    tokenizer = stand_in_tokenizer(template)
    config = DataConfig(train=write("d.jsonl", jsonl(*records)), on_error="skip", max_length=2**15)
    return tokenizer, load_data(config, tokenizer)


def test_the_package_has_the_templates():
    assert len(NAMES) > 100


def case_of(name):
    """Leave revisions, and all but one of trl's rewrites for training, to the pinned version."""
    is_variant = re.search(r"_v\d+$|_training$", name) and name != "qwen3_training"
    return pytest.param(name, marks=[pytest.mark.pinned_only] if is_variant else [])


@pytest.mark.parametrize("name", list(map(case_of, NAMES)))
def test_every_answer_is_trained_once_between_its_prompt_and_its_stop(name):
    writer = Writer(crc32(name.encode()))
    records = [*writer.usual().values(), *(writer.any() for _ in range(RANDOM_RECORDS))]
    tokenizer, data = load(published(name), records)
    [stats], by_word = data.sources, trained_answers(tokenizer, data)
    assert set(tokenizer.convert_ids_to_tokens(data.end_tokens)) <= STOPS | {"<eos>"}
    stops = {*data.end_tokens, tokenizer.eos_token_id}
    refused = left_out = 0
    for record in filter(answers_of, records):
        if not any(word in by_word for word in words(record)):
            assert template_drops_a_part(tokenizer, record), (record, stats["broken"])
            refused += 1
            continue
        for turn, _ in answers_of(record):
            left_out += check_answer(tokenizer, record, turn, by_word, stops)
    assert not by_word  # nothing else is trained
    assert stats["skipped_broken"] == refused
    kinds = ("no_place_for_reasoning", "thinking_is_off")
    assert sum(f["count"] for f in stats["findings"] if f["kind"] in kinds) == left_out
    assert stats["check"]["faults"] == []
