"""Find packed rows that hold, on average, as many examples a step as an unpacked batch does."""

import math
from typing import NamedTuple

import numpy as np

from finetune.config.schema import Config
from finetune.data.batch import round_up_to_tile
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.pack import pack

TOLERANCE = 0.05  # by which the examples of a step, and so the steps of an epoch, may differ
# Packing gains little if it keeps more than this share of the padded batch's tokens.
MAX_COST = 0.75
SAMPLED_GROUPS = 4096
LENGTH_STEP = 16
# Packing leaves gaps, so rows are tried with some room to spare.
_SLACKS = (1, 1.02, 1.05, 1.1, 1.2)


class MatchedBatch(NamedTuple):
    rows: int
    max_length: int
    is_worthwhile: bool  # whether it is within `TOLERANCE`, and spares enough padding


def rows_for_batch(
    corpus: Corpus, config: Config, examples: int, devices: int, keeps_length: bool
) -> MatchedBatch:
    """Return the rows and their length that come nearest to a step of `examples`, or pairs.

    The rows divide among the `devices`. Unless `keeps_length`, they may be shorter than
    `data.max_length`, but never so short that an example is cut.
    """
    train, held_out = (
        rows.examples.lengths.reshape(-1, config.group_size).sum(axis=1)
        for rows in (corpus.train, corpus.eval)
    )
    longest, limit = int(max(train.max(), held_out.max(initial=0))), config.data.max_length
    tokens = examples * float(train.mean())
    fewest = devices * max(math.floor(tokens / max(limit, longest) / devices), 1)
    shapes = set()
    for rows in range(fewest, fewest + 3 * devices, devices):
        for slack in _SLACKS:
            length = LENGTH_STEP * math.ceil(max(tokens * slack / rows, longest) / LENGTH_STEP)
            shapes.add((rows, limit if keeps_length else min(length, limit)))
    sample = train[np.random.default_rng(0).permutation(len(train))[:SAMPLED_GROUPS]].tolist()

    def error(rows: int, length: int) -> float:
        per_row = len(sample) / sum(1 for _ in pack(sample, max(length, longest)))
        return abs(rows * per_row / examples - 1)

    errors = {shape: error(*shape) for shape in sorted(shapes)}
    rows, length = min(errors, key=errors.__getitem__)
    padded = examples * min(round_up_to_tile(longest), max(limit, longest))
    is_cheaper = rows * max(length, longest) <= MAX_COST * padded
    return MatchedBatch(rows, length, is_cheaper and errors[rows, length] <= TOLERANCE)
