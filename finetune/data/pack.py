"""Decide which examples share a row."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

LOOKAHEAD = 1024


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indices of `lengths` into rows of at most `capacity` tokens.

    A row takes examples in order, and its last gap is closed with the best fit among the next
    LOOKAHEAD. Sorting by length would fill rows as well, but give each step one kind of example.
    """
    upcoming = iter(enumerate(lengths))
    waiting: OrderedDict[int, int] = OrderedDict()
    by_length: list[tuple[int, int]] = []  # (length, -index): ties go to the earliest
    rows: list[list[int]] = []
    room = 0
    while True:
        for index, length in islice(upcoming, LOOKAHEAD - len(waiting)):
            waiting[index] = length
            insort(by_length, (length, -index))
        if not waiting:
            return rows
        shortest = by_length[0][0]
        if room < shortest:
            rows.append([])
            room = capacity
        index = next(iter(waiting))
        if rows[-1] and room - waiting[index] < shortest:
            index = -by_length[bisect_right(by_length, (room, 0)) - 1][1]
        length = waiting.pop(index)
        del by_length[bisect_left(by_length, (length, -index))]
        rows[-1].append(index)
        room -= length
