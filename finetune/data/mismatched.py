"""Join prompts to other examples' answers, on which KTO estimates its reference point."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune.data.batch import TILE, BatchShape, Example, drop_start, prompt_length
from finetune.data.packing.corpus import Corpus


def mismatched(examples: Sequence[Example], max_seqlen: int) -> list[Example]:
    """Give each prompt the answer of the example before it, and the first that of the last.

    A result that is longer than `max_seqlen` loses its start.
    """
    results = []
    for example, other in zip(examples, [*examples[-1:], *examples[:-1]], strict=True):
        prompt, answer = slice(prompt_length(example)), slice(prompt_length(other), None)
        ids = np.concatenate([example.input_ids[prompt], other.input_ids[answer]])
        labels = np.concatenate([example.labels[prompt], other.labels[answer]])
        results.append(drop_start(Example(ids, labels), max(len(ids) - max_seqlen, 0)))
    return results


def shape_for_mismatched(corpus: Corpus, max_positions: int | None) -> BatchShape:
    """Return the shape of one row that also holds the longest prompt with the longest answer."""
    shape, prompt, answer = corpus.shape(1), 0, 0
    for rows in (corpus.train, corpus.eval):
        for example in rows.examples:
            length = prompt_length(example)
            prompt, answer = max(prompt, length), max(answer, len(example.labels) - length)
    max_seqlen = min(prompt + answer, corpus.max_length, max_positions or corpus.max_length)
    seq_len = min(max_seqlen + -max_seqlen % TILE, corpus.max_length)
    return replace(shape, seq_len=max(seq_len, shape.seq_len), max_seqlen=max_seqlen)
