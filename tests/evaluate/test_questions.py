import copy
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from finetune.data.batch import IGNORE_INDEX
from finetune.data.load import load_data
from finetune.data.packing.corpus import build_corpus
from finetune.evaluate.questions import choose_exchanges, questions_of
from finetune.evaluate.suggest import suggest_max_new_tokens, suggest_metric
from finetune.utils.errors import InputError
from tests.data.chat.conversations import published, stand_in_tokenizer
from tests.data.support import WORDS, chat, jsonl, train_sentencepiece, write
from tests.support import make_config

SUMS = [{"prompt": f"{n} plus 1 is", "completion": f" {n + 1}", "id": n} for n in range(40)]


def load(tokenizer, keys):
    config, tokenizer = make_config({"model.name": "m"} | keys), copy.deepcopy(tokenizer)
    data = load_data(config.data, tokenizer, objective=config.train.objective)
    return config, data, build_corpus(data.train, data.eval, config), tokenizer


def held_out_questions(config, data, corpus, tokenizer, limit, key):
    examples, seed = corpus.eval.examples, config.train.seed
    return questions_of(choose_exchanges(examples, data, tokenizer, limit, seed, key), data)


def ask(tokenizer, records, limit=None, **keys):
    """Return the questions of records that are all held out. `a__b` stands for the key `a.b`."""
    path = write("d.jsonl", jsonl(*records)) if isinstance(records, list) else records
    keys = {"data.train": path, "data.eval": path} | {
        key.replace("__", "."): value for key, value in keys.items()
    }
    return held_out_questions(*load(tokenizer, keys), limit, "KEY")


def test_questions_are_the_examples_of_the_held_out_loss(tokenizer):
    keys = {"data.train": write("d.jsonl", jsonl(*SUMS)), "data.eval_fraction": 0.25}
    _, _, corpus, _ = loaded = load(tokenizer, keys)
    questions = held_out_questions(*loaded, None, "KEY")
    prompts = [e.input_ids[e.labels == IGNORE_INDEX].tolist() for e in corpus.eval.examples]
    assert len(questions) == 10
    assert sorted(question.prompt for question in questions) == sorted(prompts)
    for question in questions:
        number = question.record["id"]
        assert question[1:] == (str(number + 1), SUMS[number], f"d.jsonl:{number + 1}")
        assert tokenizer.decode(question.prompt) == SUMS[number]["prompt"]


def test_a_sample_depends_on_the_seed_alone(tokenizer):
    sample = ask(tokenizer, SUMS, 8)
    assert len(sample) == 8
    assert sample != ask(tokenizer, SUMS)[:8]
    assert sample == ask(tokenizer, SUMS, 8, data__packing=False, data__train_on="all")
    assert sample != ask(tokenizer, SUMS, 8, train__seed=1)
    assert {q.where for q in sample} < {q.where for q in ask(tokenizer, SUMS, 16)}


def test_a_chat_asks_for_its_last_answer(tokenizer):
    record = chat("first?", "one", "second?", "two", "unanswered")
    [question] = ask(tokenizer, [record], data__train_on="all")
    prompt = tokenizer.decode(question.prompt)
    assert (question.reference, question.record) == ("two", record)
    assert "one" in prompt and "second?" in prompt and "two" not in prompt


@pytest.mark.parametrize("name", ["llama3", "qwen3", "deepseekv3", "gptoss", "gemma4", "inkling"])
def test_a_reference_is_the_content_however_a_template_writes_reasoning(name):
    reasoned = chat("why?", "seven")
    reasoned["messages"][1]["reasoning_content"] = "three and four"
    records = [chat("how?", "seven"), reasoned, chat("who?", "<think>hm</think>seven")]
    questions = ask(stand_in_tokenizer(published(name)), records)
    assert [question.reference for question in questions] == ["seven"] * 3


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_pair_asks_for_its_chosen_side(tokenizer, objective):
    pairs = [{"prompt": f"Pick {n}:", "chosen": f" good {n}", "rejected": " bad"} for n in range(3)]
    questions = ask(tokenizer, pairs, train__objective=objective)
    assert [(q.reference, q.record) for q in questions] == [
        (pair["chosen"].strip(), pair) for pair in pairs
    ]


def test_an_answer_that_is_labelled_bad_is_no_reference(tokenizer):
    records = [record | {"label": record["id"] == 2} for record in SUMS[:4]]
    assert [q.reference for q in ask(tokenizer, records, train__objective="kto")] == ["3"]
    bad = write("bad.jsonl", jsonl(records[0]))
    with pytest.raises(InputError, match="KEY: every example to score is labelled bad"):
        ask(tokenizer, records, train__objective="kto", data__eval=bad)


def test_a_cut_example_keeps_its_bos_and_a_whole_answer():
    tokenizer = train_sentencepiece()
    records = [
        {"prompt": WORDS * 9 + "Count:", "completion": "four ladders"},
        {"prompt": "Repeat:", "completion": WORDS * 9},
    ]
    [question] = ask(tokenizer, records, data__max_length=32)
    assert question.reference == "four ladders"
    assert question.prompt[0] == tokenizer.bos_token_id and len(question.prompt) < 32
    assert tokenizer.decode(question.prompt).endswith("Monday. Count:")
    [question] = ask(tokenizer, [chat("a?", "short", "b?", WORDS * 9)], data__max_length=48)
    assert question.reference == "short"


def test_records_are_found_across_sources_formats_and_skipped_records(tokenizer, caplog):
    write("a.json", json.dumps([SUMS[0], {"prompt": "no answer"}, *SUMS[1:3]]))
    write("b/1.csv", 'prompt,completion,id\n"3 plus\n1 is",4,3\n4 plus 1 is,5,4\n')
    pq.write_table(pa.Table.from_pylist([SUMS[5] | {"share": 0.5}]), "b/2.parquet")
    sources = ["a.json", write("c.txt", WORDS), "b"]
    questions = ask(tokenizer, "a.json", data__eval=sources, data__on_error="skip")
    assert [(q.where, q.reference, q.record["id"]) for q in questions] == [
        *[("a.json:1", "1", 0), ("a.json:1", "2", 1), ("a.json:1", "3", 2)],
        *[("b/1.csv:2", "4", "3"), ("b/1.csv:4", "5", "4"), ("b/2.parquet:1", "6", 5)],
    ]
    assert questions[-1].record["share"] == 0.5
    assert "KEY: 1 of the 7 examples are not scored" in caplog.text


@pytest.mark.parametrize("record", [{"text": WORDS * 9}, {"prompt": "", "completion": WORDS}])
def test_text_without_a_prompt_is_refused(tokenizer, record):
    with pytest.raises(InputError, match="KEY: the examples are plain text"):
        ask(tokenizer, [record], data__max_length=48)


def test_without_held_out_examples_nothing_is_suggested(tokenizer):
    keys = {"data.train": write("d.jsonl", jsonl(*SUMS)), "data.eval_fraction": 0}
    loaded = load(tokenizer, keys)
    assert suggest_metric(*loaded) is None


@pytest.mark.parametrize(
    ("answer", "metric"),
    [
        ("{n}", "number"),
        ("Each box holds two, so the boxes hold more than before.\n#### {n}", "number"),
        ("Each box holds two, and so in all the boxes hold {n} ladders.", "number"),
        ('```json\n{{"count": {n}}}\n```', "json"),
        ("(B)", "choice"),
        ("Ladders are tall, so the answer is C.", "choice"),
        ("<think>It has 3 rungs.</think>ladder", "exact"),
        ("2024-05-{n}", "exact"),
        ("select name from ladders where rungs > 3 order by name limit {n}", None),
        (WORDS * 2, None),
    ],
)
def test_the_suggested_metric_suits_the_answers(tokenizer, answer, metric):
    records = [{"prompt": f"Case {n}: ", "completion": answer.format(n=n)} for n in range(10, 30)]
    assert (
        suggest_metric(*load(tokenizer, {"data.train": write("d.jsonl", jsonl(*records))}))
        == metric
    )


def test_the_suggested_length_holds_the_reasoning_but_no_outlier(tokenizer):
    usual = f"<think>{WORDS * 4}</think>4"
    records = [{"prompt": f"Case {n}: ", "completion": usual} for n in range(150)]
    records.append({"prompt": "Long: ", "completion": WORDS * 40})
    loaded = load(tokenizer, {"data.train": write("d.jsonl", jsonl(*records))})
    tokens = len(tokenizer.encode(usual)) + 1
    assert tokens < suggest_max_new_tokens(*loaded) < 2 * tokens
