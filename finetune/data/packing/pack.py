"""Decide which examples share a row."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice

LOOKAHEAD = 1024
# A row with more than this share free gives its last examples back, and tries combinations.
MAX_FREE = 0.01
GIVEN_BACK, TRIED = 8, 48


class _Waiting:
    """The next examples, in order and by length."""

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
    upcoming, waiting = enumerate(lengths), _Waiting()
    row: list[tuple[int, int]] = []
    room = capacity
    while True:
        for index, length in islice(upcoming, max(LOOKAHEAD - len(waiting.lengths), 0)):
            waiting.add(index, length)
        if not waiting.lengths:
            break
        shortest = waiting.by_length[0][0]
        if room < shortest:
            if room > MAX_FREE * capacity:
                row = _refill(row, room, waiting)
            yield [index for index, _ in row]
            row, room = [], capacity
            continue
        index = next(iter(waiting.lengths))
        if row and room - waiting.lengths[index] < shortest:
            index = -waiting.by_length[bisect_right(waiting.by_length, (room, 0)) - 1][1]
        row.append(waiting.take(index))
        room -= row[-1][1]
    if row:
        yield [index for index, _ in row]


def _refill(row: list[tuple[int, int]], room: int, waiting: _Waiting) -> list[tuple[int, int]]:
    """Replace the row's last examples with the subset of candidates that leaves the least room."""
    kept = max(len(row) - GIVEN_BACK, 1)
    row, given_back = row[:kept], row[kept:]
    if not given_back:
        return row
    room += sum(length for _, length in given_back)
    candidates = [*given_back, *islice(waiting.lengths.items(), TRIED)]
    for index, length in reversed(given_back):
        waiting.add(index, length)
        waiting.lengths.move_to_end(index, last=False)
    sums = [1]  # bit n of sums[k]: some of the first k candidates add up to n
    for _, length in candidates:
        sums.append((sums[-1] | sums[-1] << length) & ((2 << room) - 1))
    total, chosen = sums[-1].bit_length() - 1, []
    for (index, length), without in zip(reversed(candidates), reversed(sums[:-1]), strict=True):
        if not without >> total & 1:
            chosen.append(waiting.take(index))
            total -= length
    return row + chosen[::-1]
