"""Divide a step's rows among its micro-batches and its ranks."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise

from finetune.data.batch import BatchShape, Example, Row, Tree, examples_of
from finetune.data.prefixes import Merging, trees

MERGED_ROWS = 1024  # A large eval set is read and merged this many rows at a time.

Round = list[list[Tree]]  # each rank's micro-batch, as a tree for each of its rows


def rounds(
    rows: Sequence[Row], shape: BatchShape, merging: Merging, world_size: int = 1
) -> Iterator[tuple[Round, bool]]:
    """Yield the micro-batches that the ranks run at the same time, and whether they are the last.

    Every rank gets the same number of micro-batches, even if some are all padding.
    """
    starts = range(0, len(rows), MERGED_ROWS)
    blocks = (rows[start : start + MERGED_ROWS] for start in starts)
    if shape.shared:
        laid_out = (t for b in blocks for t in trees(examples_of(b), shape.seq_len, merging))
    else:
        laid_out = (Tree.of(row) for block in blocks for row in block)
    # A model that cannot pack has a row for each side of a pair.
    parts = merging.group_size if shape.max_examples_per_row == 1 else 1
    taken = iter(lambda: list(islice(laid_out, shape.batch_size // parts * world_size)), [])
    for current, following in pairwise(chain(taken, [[]])):
        by_rank = [current[rank::world_size] for rank in range(world_size)]
        if parts > 1:
            by_rank = [[Tree.of([e]) for tree in own for e in tree.examples] for own in by_rank]
        yield by_rank, not following


def rows_for_rounds(
    rows: Sequence[Row], count: int, shape: BatchShape, merging: Merging, world_size: int
) -> Sequence[Row]:
    """Return leading rows that give at least `count` rounds, or all rows if they give fewer."""
    taken = count * shape.batch_size * world_size
    while taken < min(len(rows), MERGED_ROWS):
        if sum(1 for _ in rounds(rows[:taken], shape, merging, world_size)) >= count:
            break
        taken += -(-taken // 2)
    return rows[:taken]


def fill_rows(examples: Sequence[Example], shape: BatchShape) -> list[Row]:
    """Put examples that are not the corpus's own into rows of `shape`, in their order."""
    rows: list[list[Example]] = []
    free = 0
    for example in examples:
        if len(example.input_ids) > free or len(rows[-1]) == shape.max_examples_per_row:
            rows.append([])
            free = shape.seq_len
        rows[-1].append(example)
        free -= len(example.input_ids)
    return list(rows)
