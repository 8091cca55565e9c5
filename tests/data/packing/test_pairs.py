from collections import Counter

import numpy as np
import pytest

from finetune.config.schema import Config
from finetune.data.batch import IGNORE_INDEX, Example
from finetune.data.examples import Examples, Rows
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.utils.errors import InputError
from tests.data.preferences import load_file, load_records, pair
from tests.data.support import WORDS, jsonl, write


def configured(objective, data=None, preference=None, **train):
    return Config(
        model={"name": "m"},
        data={"train": "p.jsonl", **(data or {})},
        train={"objective": objective, **train},
        preference=preference or {},
    )


def example(mark, length=4, desirable=True):
    ids = np.full(length, mark, np.int32)
    return Example(ids, np.where(np.arange(length) < 2, IGNORE_INDEX, ids), desirable)


def as_lists(examples):
    return [(e.input_ids.tolist(), e.labels.tolist(), e.desirable) for e in examples]


def random_pairs(rng, count):
    words = WORDS.split()

    def text(most):
        return " " + " ".join(rng.choice(words, rng.integers(1, most)))

    return [pair(f"{n}:{text(30)}", f" yes{text(20)}", f" no{text(20)}") for n in range(count)]


@pytest.mark.parametrize("seed", range(8))
def test_rows_hold_whole_pairs(seed):
    rng = np.random.default_rng(seed)
    sides = [
        example(n // 2, rng.integers(3, 41), n % 2 == 0) for n in range(2 * rng.integers(2, 90))
    ]
    data = {"max_length": 200 if seed % 4 else 40, "packing": seed % 3 > 0, "eval_fraction": 0.2}
    config = configured("dpo", data, seed=seed, shuffle=seed % 2 > 0)
    corpus = build_corpus(Examples.of(sides), None, config)
    capacity = max(data["max_length"], *Examples.of(sides).lengths.reshape(-1, 2).sum(axis=1))
    seen = []
    for row in (*corpus.train, *corpus.eval):
        assert len(row) == 2 or data["packing"]
        assert sum(len(e.input_ids) for e in row) <= min(capacity, corpus.shape(1).seq_len)
        for chosen, rejected in zip(row[::2], row[1::2], strict=True):
            seen.append(number := chosen.input_ids[0])
            assert as_lists([chosen, rejected]) == as_lists(sides[2 * number : 2 * number + 2])
    assert sorted(seen) == list(range(len(sides) // 2))
    assert len(corpus.eval.examples) == 2 * max(round(0.2 * len(seen)), 1)
    if not (config.train.shuffle or data["packing"]):
        assert seen[: len(corpus.train)] == sorted(seen[: len(corpus.train)])


def test_source_weights_repeat_whole_pairs(tokenizer):
    sources = [
        {
            "path": write(f"{name}.jsonl", jsonl(*(pair(f"{name}{n}") for n in range(count)))),
            "weight": 1,
        }
        for name, count in (("a", 10), ("b", 3))
    ]
    config = configured("orpo", {"train": sources, "eval_fraction": 0})
    examples = list(build_corpus(load_file(tokenizer, sources).train, None, config).train.examples)
    texts = [tokenizer.decode(e.input_ids).split() for e in examples]
    assert [[prompt, "bad</s>"] for prompt, _ in texts[::2]] == texts[1::2]
    assert Counter(prompt[0] for prompt, _ in texts) == {"a": 20, "b": 20}


def test_kto_holds_the_sides_of_a_pair_out_together(tokenizer):
    data = load_records(tokenizer, *(pair(f"q{n}") for n in range(30)), objective="kto")
    config = configured("kto", {"eval_fraction": 0.3, "packing": False})
    corpus = build_corpus(data.train, None, config)
    prompts = Counter(tokenizer.decode(e.input_ids).split()[0] for [e] in corpus.eval)
    assert list(prompts.values()) == [2] * 9


def test_a_held_out_side_that_is_trained_on_is_counted():
    sides = [example(mark, desirable=n % 2 == 0) for n, mark in enumerate((1, 2, 1, 3))]
    corpus = build_corpus(Examples.of(sides[:2]), Examples.of(sides[2:]), configured("dpo"))
    assert corpus.overlap == 1


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_both_sides_lose_the_same_prompt_tokens_or_are_dropped(any_tokenizer, objective):
    records = random_pairs(np.random.default_rng(0), 60)
    whole = as_lists(load_records(any_tokenizer, *records, objective=objective).train)
    bos = [token for token in whole[0][0][:1] if token == any_tokenizer.bos_token_id]
    for max_length in (16, 30, 50):
        expected, counts = [], Counter()
        for sides in zip(whole[::2], whole[1::2], strict=True):
            excess = max(len(ids) for ids, _, _ in sides) - max_length
            if excess <= 0:
                expected += sides
            elif (lost := excess + len(bos)) < sides[0][1].count(IGNORE_INDEX):
                expected += [
                    (bos + ids[lost:], labels[excess:], good) for ids, labels, good in sides
                ]
                counts["cut"] += 1
            else:
                counts["dropped_overlong"] += 1
        data = load_file(any_tokenizer, "p.jsonl", objective, max_length=max_length)
        assert as_lists(data.train) == expected
        assert counts["cut"] and counts == Counter({name: data.sources[0][name] for name in counts})


def test_one_overlong_side_drops_or_refuses_the_pair(tokenizer):
    records = pair(), pair(rejected=WORDS * 3)
    data = load_records(tokenizer, *records, max_length=20, overlong="drop")
    assert (len(data.train), data.sources[0]["first"]) == (2, {"dropped_overlong": ["p.jsonl:2"]})
    with pytest.raises(InputError, match=r"p.jsonl:2: \d+ tokens, but data.max_length is 20"):
        load_records(tokenizer, *records, max_length=20, overlong="error")


def test_the_digest_covers_the_labels():
    def digest(*labels):
        rows = Rows.of([[example(1, desirable=label) for label in labels]])
        assert [e.desirable for e in rows[0]] == list(labels)
        return Corpus(rows, Rows.of([]), 8).digest

    assert len({digest(True, True), digest(True, False), digest(False, True)}) == 3


@pytest.mark.parametrize(
    ("good", "bad", "weights", "warning"),
    [
        (10, 0, {}, "every training example is labelled good"),
        (0, 10, {}, "every training example is labelled bad"),
        (10, 100, {}, "Set preference.desirable_weight=12"),
        (90, 30, {}, "Set preference.undesirable_weight=2.6"),
        (10, 100, {"desirable_weight": 12}, None),
        (45, 55, {}, None),
        (60, 40, {}, None),
    ],
)
def test_kto_warns_of_one_sided_labels(caplog, good, bad, weights, warning):
    examples = Examples.of([example(n, desirable=n < good) for n in range(good + bad)])
    build_corpus(examples, None, configured("kto", {"eval_fraction": 0}, weights))
    assert warning in caplog.text if warning else not caplog.text
