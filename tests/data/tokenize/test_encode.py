import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.io import document
from tests.data.support import WORDS, encode, load, trained_text, write


@given(cut=st.integers(1, len(WORDS) - 3))
def test_the_prompt_is_as_inference_sees_it_and_the_whole_answer_is_trained(any_tokenizer, cut):
    tokenizer = any_tokenizer
    prompt, answer = WORDS[:cut], WORDS[cut:]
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


PARTS = st.sampled_from(
    [WORDS, " ", "\n", "\n\n", "    ", "ladder", "</s>", "é", "梯子", "1", ", "]
)


@given(parts=st.lists(PARTS, min_size=30, max_size=150), size=st.integers(100, 300))
def test_a_text_that_is_tokenized_in_parts_has_the_tokens_of_the_whole(any_tokenizer, parts, size):
    text = "".join(parts) + "end"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "CHUNK_CHARACTERS", size)
        patch.setattr("finetune.data.tokenizer.MAX_PART_CHARACTERS", size)
        [from_file] = load(any_tokenizer, write("d.txt", text), max_length=9999).train
        [(from_record, _)], _ = encode(any_tokenizer, {"text": text}, max_length=9999)
    assert from_file.input_ids.tolist() == from_record == [*any_tokenizer(text).input_ids, 0]


def test_padding_and_truncation_that_a_tokenizer_was_saved_with_are_ignored(tokenizer):
    saved = copy.deepcopy(tokenizer)
    saved.backend_tokenizer.enable_truncation(3)
    saved.backend_tokenizer.enable_padding(length=99)
    assert encode(saved, {"text": WORDS})[0][0][0] == [*tokenizer(WORDS).input_ids, 0]
