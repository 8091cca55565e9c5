"""Sequence packing: decide which examples share a row."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice

LOOKAHEAD = 1024  # examples
# A row with a larger share of padding than MAX_PADDING gives up its last REFILL_REMOVED examples,
# and is refilled with the best subset of those and the next REFILL_CANDIDATES.
MAX_PADDING, REFILL_REMOVED, REFILL_CANDIDATES = 0.01, 8, 48


class _Lookahead:
    """The next examples to pack, kept both in order and sorted by length."""

    def __init__(self) -> None:
        self.lengths: OrderedDict[int, int] = OrderedDict()
        self.by_length: list[tuple[int, int]] = []  # (length, -index): ties go to the earliest

    def add(self, index: int, length: int) -> None:
        self.lengths[index] = length
        insort(self.by_length, (length, -index))

    def take(self, index: int) -> tuple[int, int]:
        length = self.lengths.pop(index)
        del self.by_length[bisect_left(self.by_length, (length, -index))]
        return index, length


def pack(lengths: Iterable[int], capacity: int) -> Iterator[list[int]]:
    """Group the indices of `lengths` into rows of at most `capacity` tokens.

    A row takes examples in order, and its last gap is closed with the best fit among the next
    LOOKAHEAD. Sorting by length would fill rows as well, but give each step one kind of example.
    """
    upcoming, queue = enumerate(lengths), _Lookahead()
    row: list[tuple[int, int]] = []
    free = capacity
    while True:
        for index, length in islice(upcoming, max(LOOKAHEAD - len(queue.lengths), 0)):
            queue.add(index, length)
        if not queue.lengths:
            break
        shortest = queue.by_length[0][0]
        if free < shortest:
            if free > MAX_PADDING * capacity:
                row = _refill(row, free, queue)
            yield [index for index, _ in row]
            row, free = [], capacity
            continue
        index = next(iter(queue.lengths))
        if row and free - queue.lengths[index] < shortest:
            index = -queue.by_length[bisect_right(queue.by_length, (free, 0)) - 1][1]
        row.append(queue.take(index))
        free -= row[-1][1]
    if row:
        yield [index for index, _ in row]


def _refill(row: list[tuple[int, int]], free: int, queue: _Lookahead) -> list[tuple[int, int]]:
    """Replace the row's last examples with the subset of candidates that leaves least padding."""
    kept = max(len(row) - REFILL_REMOVED, 1)
    row, removed = row[:kept], row[kept:]
    if not removed:
        return row
    free += sum(length for _, length in removed)
    candidates = [*removed, *islice(queue.lengths.items(), REFILL_CANDIDATES)]
    for index, length in reversed(removed):
        queue.add(index, length)
        queue.lengths.move_to_end(index, last=False)
    sums = [1]  # bit n of sums[k]: some of the first k candidates add up to n
    for _, length in candidates:
        sums.append((sums[-1] | sums[-1] << length) & ((2 << free) - 1))
    total, chosen = sums[-1].bit_length() - 1, []
    for (index, length), without in zip(reversed(candidates), reversed(sums[:-1]), strict=True):
        if not without >> total & 1:
            chosen.append(queue.take(index))
            total -= length
    return row + chosen[::-1]
