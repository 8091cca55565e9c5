import numpy as np
import pytest

from finetune.data.examples import Examples
from finetune.data.packing.corpus import build_corpus
from finetune.training.inputs import load_inputs
from finetune.utils.errors import InputError
from tests.data.support import WORDS, jsonl, write
from tests.support import make_config, rows_of


def corpus_of(lengths, **keys):
    config = make_config({"model.name": "m", "data.train": "d"} | keys)
    return build_corpus(Examples.of(rows_of(lengths)[0]), None, config)


def lengths_in(rows):
    return sorted(len(example.input_ids) for row in rows for example in row)


def test_the_held_out_share_is_seeded_and_not_trained_on():
    one, again, other = (
        corpus_of(range(2, 42), **{"data.eval_fraction": 0.25, "train.seed": seed})
        for seed in (1, 1, 2)
    )
    assert lengths_in(one.eval) == lengths_in(again.eval) != lengths_in(other.eval)
    assert len(lengths_in(one.eval)) == 10
    assert lengths_in([*one.train, *one.eval]) == list(range(2, 42))


def test_unpacked_rows_are_no_longer_than_the_data_needs():
    corpus = corpus_of([5, 130, 9], **{"data.packing": False, "data.eval_fraction": 0})
    assert (corpus.shape(1).seq_len, corpus.shape(1).packed, len(corpus.eval)) == (256, False, 0)


def weighted(base, *weights):
    sources = [
        {"path": write(f"{name}.jsonl", jsonl(*({"text": f"{text}{n}"} for n in range(count))))}
        | {"weight": weight}
        for (name, text, count), weight in zip(
            [("long", WORDS * 3, 200), ("short", "q ", 60)], weights, strict=True
        )
    ]
    return load_inputs(make_config(base | {"data.train": sources})).corpus


def test_weights_are_shares_of_the_tokens_and_leave_nothing_out(base):
    corpus = weighted(base, 3, 1)
    trained, held_out = (
        {example.input_ids.tobytes() for example in rows.examples}
        for rows in (corpus.train, corpus.eval)
    )
    assert (len(trained | held_out), trained & held_out, corpus.overlap) == (260, set(), 0)
    lengths = np.array(lengths_in(corpus.train))
    assert lengths[lengths < 10].sum() / lengths.sum() == pytest.approx(0.25, abs=0.005)


def test_weights_that_would_swell_an_epoch_are_refused(base):
    with pytest.raises(InputError, match=r"would repeat short.jsonl [\d,]+ times"):
        weighted(base, 1, 1000)


def test_a_sample_is_seeded_and_keeps_the_held_out_examples_of_the_whole_run():
    def sampled(count, seed=0):
        return corpus_of(range(2, 102), **{"data.max_examples": count, "train.seed": seed})

    whole, small, large = sampled(None), sampled(10), sampled(30)
    assert len(lengths_in(small.train)) == 10
    assert (
        set(lengths_in(small.train)) < set(lengths_in(large.train)) < set(lengths_in(whole.train))
    )
    assert lengths_in(small.eval) == lengths_in(large.eval) == lengths_in(whole.eval)
    assert lengths_in(small.train) not in (
        lengths_in(whole.train)[:10],
        lengths_in(sampled(10, 1).train),
    )
    assert (small.digest, whole.digest) == (sampled(10).digest, sampled(95).digest)


def test_a_sample_bounds_a_held_out_share_but_not_data_eval():
    lengths, keys = [2] * 2400, {"data.max_examples": 5, "data.eval_fraction": 0.5}
    assert len(corpus_of(lengths, **keys).eval.examples) == 1000
    config = make_config({"model.name": "m", "data.train": "d", "data.eval": "e"} | keys)
    examples = Examples.of(rows_of(lengths)[0])
    assert len(build_corpus(examples, examples, config).eval.examples) == 2400


def test_a_sample_keeps_the_sources_weights(base):
    corpus = weighted(base | {"data.max_examples": 50}, 3, 1)
    lengths = np.array(lengths_in(corpus.train))
    assert len(corpus.sample) == 50 <= len(lengths) < 60
    assert lengths[lengths < 10].sum() / lengths.sum() == pytest.approx(0.25, abs=0.01)
    with pytest.raises(InputError, match="each of the 2 sources needs an example"):
        weighted(base | {"data.max_examples": 1}, 3, 1)
