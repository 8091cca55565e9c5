import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.utils.errors import InputError
from tests.data.support import WORDS, chat, encode, marked, trained_text


@given(limit=st.integers(4, 70))
def test_a_long_text_is_split_with_no_token_lost(tokenizer, limit):
    pieces, _ = encode(tokenizer, {"text": WORDS * 4}, max_length=limit)
    assert [token for ids, _ in pieces for token in ids] == [*tokenizer(WORDS * 4)["input_ids"], 0]
    assert all(2 <= len(ids) <= limit and labels == [-100, *ids[1:]] for ids, labels in pieces)


def test_a_long_prompt_loses_its_oldest_part_and_keeps_bos_and_answer(adds_bos_and_eos):
    record = {"prompt": WORDS * 4 + "Record:", "completion": " red"}
    [(ids, labels)], stats = encode(adds_bos_and_eos, record, max_length=12)
    assert (len(ids), ids[0], stats["cut"]) == (12, 1, 1)
    assert adds_bos_and_eos.decode(ids).endswith("Monday. Record: red</s>")
    assert trained_text(adds_bos_and_eos, labels) == " red</s>"


def test_what_cannot_be_trained_is_dropped_and_counted(tokenizer):
    records = [{"prompt": "send", "completion": text} for text in (" red", " ", WORDS * 4)]
    examples, stats = encode(tokenizer, *records, max_length=12)
    assert (len(examples), stats["dropped_empty"], stats["dropped_overlong"]) == (1, 1, 1)


def test_overlong_can_drop_or_stop(tokenizer):
    records = {"text": "send"}, {"text": WORDS * 4}
    examples, stats = encode(tokenizer, *records, max_length=12, overlong="drop")
    assert (len(examples), stats["dropped_overlong"]) == (1, 1)
    with pytest.raises(InputError, match=r"d.jsonl:2: \d+ tokens, but data.max_length is 12"):
        encode(tokenizer, *records, max_length=12, overlong="error")
    with pytest.raises(InputError, match=r"0 examples.*Raise data.max_length"):
        encode(tokenizer, records[1], max_length=12, overlong="drop")


def test_a_long_conversation_loses_its_oldest_part_and_keeps_the_last_answer(sentencepiece):
    record = chat("send " * 20, "red " * 20, "send " * 3, "two", "send", "more")
    [(whole, _)], _ = encode(sentencepiece, record)
    for limit in range(12, len(whole)):
        [(ids, labels)], stats = encode(sentencepiece, record, max_length=limit)
        assert ids == [1, *whole[1 - limit :]]
        answers = trained_text(sentencepiece, labels).split("</s>")[:-1]
        assert answers == ["red " * 20, "two", "more"][stats["cut_answers"] :]
        assert marked(sentencepiece, ids, labels).endswith("[more</s>]")
        assert (stats["cut"], labels[1]) == (1, -100)


def test_a_last_answer_that_cannot_fit_leaves_the_earlier_ones(tokenizer):
    [example], stats = encode(tokenizer, chat("q", "a", "r", "red " * 99), max_length=64)
    assert marked(tokenizer, *example[:2]) == "### User:\nq\n\n### Assistant:\n[a</s>]"
    assert (stats["cut"], stats["cut_answers"]) == (1, 1)
