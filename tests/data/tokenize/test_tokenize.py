import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from finetune.data.io import document
from finetune.utils.errors import InputError
from tests.data.support import WORDS, encode, load, trained_text, write


@pytest.fixture(scope="module")
def adds_bos_and_eos(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 0)]
    )
    return tokenizer


@given(seam=st.integers(1, len(WORDS) - 3))
def test_the_prompt_is_as_inference_sees_it_and_the_whole_answer_is_trained(any_tokenizer, seam):
    tokenizer = any_tokenizer
    prompt, answer = WORDS[:seam], WORDS[seam:]
    [(ids, labels)], _ = encode(tokenizer, {"prompt": prompt, "completion": answer})
    alone = tokenizer(prompt)["input_ids"]
    assert ids[: len(alone)] == alone
    assert labels == [-100] * len(alone) + ids[len(alone) :]
    assert tokenizer.decode(ids) == tokenizer.decode(alone) + answer + "</s>"


@pytest.mark.parametrize("record", [("send", " red"), ("<s>send", " red</s>")])
def test_there_is_one_bos_and_one_eos(adds_bos_and_eos, record):
    [(ids, labels)], _ = encode(adds_bos_and_eos, {"prompt": record[0], "completion": record[1]})
    assert adds_bos_and_eos.decode(ids) == "<s>send red</s>"
    assert trained_text(adds_bos_and_eos, labels) == " red</s>"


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


PARTS = st.sampled_from(
    [WORDS, " ", "\n", "\n\n", "    ", "ladder", "</s>", "é", "梯子", "1", ", "]
)


@given(parts=st.lists(PARTS, min_size=30, max_size=150), size=st.integers(100, 300))
def test_a_text_that_is_tokenized_in_parts_has_the_tokens_of_the_whole(any_tokenizer, parts, size):
    text = "".join(parts) + "end"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "PASSAGE_CHARACTERS", size)
        patch.setattr("finetune.data.tokenizer.MAX_PART_CHARACTERS", size)
        [from_file] = load(any_tokenizer, write("d.txt", text), max_length=9999).train
        [(from_record, _)], _ = encode(any_tokenizer, {"text": text}, max_length=9999)
    assert from_file.input_ids.tolist() == from_record == [*any_tokenizer(text).input_ids, 0]


def test_padding_and_truncation_that_a_tokenizer_was_saved_with_are_ignored(tokenizer):
    saved = copy.deepcopy(tokenizer)
    saved.backend_tokenizer.enable_truncation(3)
    saved.backend_tokenizer.enable_padding(length=99)
    assert encode(saved, {"text": WORDS})[0][0][0] == [*tokenizer(WORDS).input_ids, 0]
