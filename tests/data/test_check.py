"""The data check, against faults injected into the tokens, the splitter and the tokenizer."""

import copy
import json
from pathlib import Path

import pytest
from tokenizers import Regex, normalizers
from transformers import AutoTokenizer

from finetune.data.chat.template import ChatTemplate
from finetune.models.load import load_tokenizer
from finetune.utils.errors import InputError
from tests.data.support import chat, encode, findings, jsonl, load, trained_text, write
from tests.support import read_page


def normalizing(tokenizer, pattern, replacement=""):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(pattern), replacement)
    return tokenizer


def test_correct_examples_of_every_layout_pass(any_tokenizer):
    files = [
        write("a.jsonl", jsonl(chat("q ", " é\n", "r", "b"), chat("e\u0301", "<s>"))),
        write(
            "b.jsonl",
            jsonl({"prompt": "q:", "completion": " a</s>"}, {"prompt": "", "completion": "a"}),
        ),
        write("c.jsonl", jsonl({"text": "<s>two </s> ladders"})),
        write("d.txt", "send two red ladders\n" * 20_000),
    ]
    for stats in load(any_tokenizer, files).sources:
        assert stats["check"]["records"] and stats["check"]["faults"] == []


@pytest.mark.parametrize(
    ("corrupt", "fault"),
    [
        (lambda p: [p[0] + " ", *p[1:]], "message 2 is not trained once after the prompt"),
        (lambda p: [p[0], p[1].removesuffix("</s>"), "</s>" + p[2], p[3]], "at its first stop"),
        (lambda p: [*p[:3], "</s>"], "some of message 4 is not among its trained tokens"),
        (lambda p: ["".join(p[:3]), p[3]], "it has 2 answers, and 1 are trained"),
    ],
)
def test_a_wrong_split_is_found(tokenizer, monkeypatch, corrupt, fault):
    split = ChatTemplate.split
    monkeypatch.setattr(ChatTemplate, "split", lambda *given: list(map(corrupt, split(*given))))
    _, stats = encode(tokenizer, chat("q", "red", "r", "ladders"))
    assert stats["check"]["failed"] == 1 and fault in stats["check"]["faults"][0]


def test_a_rare_character_that_the_tokenizer_drops_is_counted_in_all_the_data(tokenizer):
    records = [{"text": f"send {number} red ladders"} for number in range(3000)]
    records[1234] = records[2345] = {"text": "send ½ a ladder"}
    _, stats = encode(normalizing(tokenizer, "½"), *records)
    assert findings(stats) == {("lost_characters", "½"): 2}
    assert stats["findings"][0]["first"] == "d.jsonl:1235"
    assert findings(encode(tokenizer, *records)[1]) == {}


def test_a_tokenizer_that_drops_spaces_is_refused(tokenizer):
    with pytest.raises(InputError, match="its tokenizer drops the spaces between words"):
        encode(normalizing(tokenizer, " "), {"text": "two red ladders"})


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(tokenizer, caplog):
    tokenizer.save_pretrained("model")
    path = Path("model/tokenizer_config.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    text, loaded = "two red ladders", load_tokenizer("model")
    [(ids, labels)], _ = encode(loaded, {"prompt": "q", "completion": text})
    assert ids[1:-1] == tokenizer.encode(text) and trained_text(loaded, labels) == f"{text}</s>"
    loaded.save_pretrained("export")
    assert AutoTokenizer.from_pretrained("export").encode(text) == tokenizer.encode(text)


def test_what_was_changed_shows_in_the_log_the_summary_and_the_report(cli, tiny, tokenizer):
    normalizing(tokenizer, " {2,}", " ").save_pretrained("model")
    for name in ("config.json", "model.safetensors"):
        Path("model", name).write_bytes((tiny / name).read_bytes())
    record = chat("send", "def f():\n    return 1")
    record["messages"][1] |= {"reasoning": "why", "<b>mood</b>": "calm"}
    keys = "model.name=model", f"data.train={write('d.jsonl', jsonl(*[record] * 5))}"
    status, out, err = cli("train", *keys, "train.steps=1", "parity.every=0")
    assert status == 0, err
    page = read_page("run/report.html")
    for text in (err, out, page.text):
        assert "the tokenizer changes its text" in text
        assert "5 answers trained without the reasoning" in text
        assert "5 messages with the unknown key '<b>mood</b>'" in text
    assert "FAILED on 5 of 5 sampled records" in out and "b" not in page.tags
