import random
import sys

import pytest
import torch

from finetune.evaluate.answers import Answer
from finetune.evaluate.metrics import load_metric, score_answers
from finetune.evaluate.questions import Question
from finetune.utils.errors import InputError
from tests.data.chat.conversations import published, stand_in_tokenizer
from tests.data.support import write


def scored(tokenizer, metric, reference, *texts, prompt="Say:", record=None):
    question = Question(tokenizer.encode(prompt), reference, record or {}, "d.jsonl:7")
    answers = [Answer(text, 3, True) for text in texts]
    return score_answers(load_metric(metric, "KEY"), [question] * len(texts), answers, tokenizer)


def scores(*arguments, **options):
    return [answer["score"] for answer in scored(*arguments, **options)]


@pytest.mark.parametrize(
    ("metric", "reference", "right", "wrong"),
    [
        ("exact", "red ladder", [" red ladder\n"], ["Red ladder", "red  ladder", ""]),
        (
            "number",
            "3 times 24\n#### 72",
            ["72.", "72.00", "So $72", r"\boxed{72}", "80-72", "72 m^2", "1,2,72", "144/2", "72%"],
            ["72 or 73", "-72", "7.2", ".72", "1,072", "seventy-two", "72/0", "7" * 5000],
        ),
        ("number", "$1,234.50", ["1234.5", "1{,}234.5", "1.2345e3"], ["1,234", "234.5"]),
        ("number", "-3", ["x = -3.", "\u22123", "-$3", "$-3", "(-3)"], ["3", "5-3", "- 3"]),
        ("number", "1/2", ["0.5", ".5", r"\frac{1}{2}", "2/4"], ["2", r"-\frac{1}{2}"]),
        ("number", "1000000000", ["1,000,000,000"], ["1000000001"]),
        ("number", "0", ["0.0", "-0"], ["none"]),
        (
            "choice",
            "B",
            [
                *("(B)", "b", "**B**", "B. Paris", "B) A city", "The answer is B.", r"\boxed{B}"),
                *("A is too far, so the answer is: (b)", "I think it is B", "Answer:\nOption B"),
                "B\n\nQuestion: Where?\nAnswer: C",
            ],
            ["A", "B or C", "Berlin", "A. Rome\nB. Paris", "The answer is C, not B", ""],
        ),
        (
            "choice",
            "The answer is (A).",
            ["A", "The answer is A because it is tall.", "A is correct."],
            ["A ladder is tall.", "The answer is a ladder.", "Answer: A ladder"],
        ),
        (
            "json",
            '{"n": 1, "tags": ["a", "}"]}',
            [
                'See [1]: {"tags": ["a", "}"], "n": 1.0, "more": 2} Done.',
                'As in {"n": 0}:\n```json\n{"n": 1, "tags": ["a", "}"]}\n```',
            ],
            ['{"n": true, "tags": ["a", "}", "c"]}', '{"x": {"n": 1}, "y', "{'n': 1}", "[" * 9000],
        ),
        ("json", "[1, 2]", ["It is [1, 2]."], ["[1, 2, 3]", "[true, 2]"]),
        ("json", "{}", ["{}"], ["no", '{"a": 1}']),
    ],
)
def test_built_in_metrics_read_answers_as_people_do(tokenizer, metric, reference, right, wrong):
    results = dict(
        zip(right + wrong, scores(tokenizer, metric, reference, *right, *wrong), strict=True)
    )
    assert results == dict.fromkeys(right, 1.0) | dict.fromkeys(wrong, 0.0)


def test_json_gives_the_share_of_nested_fields(tokenizer):
    reference = '{"to": {"town": "Ely", "zip": null}, "items": [{"n": 1}, {"n": 2}]}'
    answer = '{"to": {"town": "Ely"}, "items": [{"n": 1}, {"n": 2}]}'
    assert scores(tokenizer, "json", reference, answer) == [0.75]


def test_only_what_follows_the_reasoning_is_scored(tokenizer):
    texts = "<think>maybe 5</think> 7", "<think>7</think>no idea", "<think>it is 7"
    assert scores(tokenizer, "number", "7", *texts) == [1, 0, 0]
    assert scores(tokenizer, "number", "7", "so 7", "5</think>7", prompt="Q <think>\n") == [0, 1]
    analysis = "<|channel|>analysis<|message|>it is 7"
    final = f"{analysis}<|end|><|start|>assistant<|channel|>final<|message|>7"
    assert scores(stand_in_tokenizer(published("gptoss")), "number", "7", analysis, final) == [0, 1]


def test_a_scored_answer_keeps_the_whole_answer_and_the_end_of_the_prompt(tokenizer):
    [result] = scored(tokenizer, "exact", "7", "<think>a</think>7", prompt="x" * 5000 + " end?")
    prompt = result.pop("prompt")
    assert len(prompt) == 2000 and prompt.startswith("...x") and prompt.endswith(" end?")
    assert result == {
        **{"where": "d.jsonl:7", "reference": "7", "answer": "<think>a</think>7"},
        **{"finished": True, "score": 1.0, "error": None},
    }


@pytest.mark.parametrize(("metric", "fit"), [("number", "0"), ("json", "{}"), ("choice", "B")])
def test_references_that_cannot_be_scored_are_refused(metric, fit):
    questions = [Question([5], fit, {}, "d.jsonl:1"), Question([5], "ladder", {}, "d.jsonl:2")]
    load_metric(metric, "KEY").check(questions[:1])
    with pytest.raises(InputError, match=r"KEY: .* 1 of the 2 .* d\.jsonl:2 .*'ladder'"):
        load_metric(metric, "KEY").check(questions)


CARELESS = """\
import random, sys
import numpy, torch

def score(answer, record, reference):
    import beside_the_metric
    print("scoring", random.random(), torch.rand(1))
    weight = record["weights"].pop()
    if answer == "exit":
        sys.exit(3)
    odd = {"nan": float("nan"), "text": "1", "none": None, "numpy": numpy.bool_(True)}
    return odd[answer] if answer != reference else weight * beside_the_metric.SCALE
"""


def test_a_function_that_misbehaves_loses_nothing(tokenizer, capsys, caplog):
    write("own/beside_the_metric.py", "SCALE = 2")
    write("own/m.py", CARELESS.replace("\n", "\r\n").encode("utf-16"))
    record, before = {"weights": [0.25]}, (random.getstate(), torch.get_rng_state(), [*sys.path])
    texts = "ok", "unknown", "exit", "nan", "text", "none", "numpy", "ok"
    results = scored(tokenizer, "own/m.py:score", "ok", *texts, record=record)
    assert [result["score"] for result in results] == [0.5, *[None] * 5, 1.0, 0.5]
    assert [result["error"] for result in results[1:4]] == [
        *("KeyError: 'unknown' (m.py:11)", "SystemExit: 3 (m.py:9)"),
        "it returned nan, which is not a finite number",
    ]
    assert "failed on 5 of 8 answers" in caplog.text and "d.jsonl:7" in caplog.text
    printed = capsys.readouterr()
    assert not printed.out and "scoring" in printed.err
    assert record == {"weights": [0.25]}
    assert (random.getstate(), sys.path) == before[::2] and torch.get_rng_state().equal(before[1])


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("bleu", "", "'bleu' is no metric"),
        ("gone.py:f", "", "gone.py"),
        ("m.py:f", "g = 1", "has no function f"),
        ("m.py:f", "def f(answer): ...", "must take the answer and the record"),
        ("m.py:f", "def f(:", r"cannot import .*SyntaxError.*line 1"),
        ("m.py:f", "\nraise SystemExit", r"cannot import .*SystemExit \(m.py:2\)"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused(name, source, message):
    write("m.py", source)
    with pytest.raises(InputError, match=f"KEY: .*{message}"):
        load_metric(name, "KEY")
