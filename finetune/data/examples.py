"""Examples and rows as tables of places in the token cache. Tokens are read only on access."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from finetune.data.batch import IGNORE_INDEX, Example, Row

# An example's place: `length` tokens from `start` in its source's store, of which the first
# `untrained` have no loss. Unless `bos` is -1, the token at that index replaces the first token,
# which is how a truncated prompt keeps its BOS. `role` is a `Role`.
PLACES = np.dtype(
    [
        *[("source", "i4"), ("start", "i8"), ("length", "i4")],
        *[("bos", "i8"), ("untrained", "i4"), ("role", "u1")],
    ]
)


class Role(IntEnum):
    """What the data says of an example's answer. Every example of supervised data is GOOD."""

    GOOD = 0
    BAD = 1
    CHOSEN = 2
    REJECTED = 3  # In a source, it directly follows the CHOSEN side of its pair.


_UNDESIRABLE = (Role.BAD, Role.REJECTED)


def to_signed(tokens: NDArray[np.int32], trained: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Store the loss mask in the tokens' sign: an untrained token becomes ~token, a negative."""
    return np.where(trained, tokens, ~tokens)


def from_signed(signed: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.maximum(signed, ~signed)


def trained_spans(signed: NDArray[np.int32]) -> NDArray[np.intp]:
    """Return the start and end of each run of trained tokens, as `[runs, 2]`."""
    return np.flatnonzero(np.diff(signed >= 0, prepend=False, append=False)).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Examples:
    stores: Sequence[NDArray[np.int32]]  # the signed tokens of each source
    places: NDArray[np.void]  # [examples] of dtype PLACES
    train_all: bool = False  # `data.train_on=all`, which overrides the stored loss mask

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        places = np.zeros(len(examples), PLACES)
        places["length"] = [len(example.input_ids) for example in examples]
        places["start"] = np.cumsum(places["length"]) - places["length"]
        places["bos"], places["untrained"] = -1, 1
        places["role"] = [Role.GOOD if example.desirable else Role.BAD for example in examples]
        signed = [to_signed(ids, labels != IGNORE_INDEX) for ids, labels, _ in examples]
        return cls([np.concatenate([np.zeros(0, np.int32), *signed])], places)

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.places["length"]

    @property
    def desirable(self) -> NDArray[np.bool_]:
        return ~np.isin(self.places["role"], _UNDESIRABLE)

    def take(self, selection: NDArray[Any] | slice) -> Self:
        return replace(self, places=self.places[selection])

    def count_trained_tokens(self) -> int:
        if self.train_all:
            return int(self.lengths.sum(dtype=np.int64)) - len(self)
        return sum(
            int(np.count_nonzero(self.stores[source][start + untrained : start + length] >= 0))
            for source, start, length, _, untrained, _ in map(np.void.item, self.places)
        )

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Example:
        source, start, length, bos, untrained, role = self.places[index].item()
        signed = self.stores[source][start : start + length]
        input_ids = from_signed(signed)
        if bos >= 0:
            input_ids[0] = from_signed(self.stores[source][bos])
        labels = input_ids.copy() if self.train_all else np.where(signed < 0, IGNORE_INDEX, signed)
        labels[: 1 if self.train_all else untrained] = IGNORE_INDEX
        return Example(input_ids, labels, role not in _UNDESIRABLE)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


class Rows(Sequence[Row]):
    def __init__(self, examples: Examples, sizes: NDArray[np.integer]) -> None:
        """Group consecutive examples into rows, with `sizes[i]` examples in row i."""
        self.examples, self.sizes = examples, sizes
        self._offsets = np.concatenate([[0], np.cumsum(sizes)])

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        examples = Examples.of([example for row in rows for example in row])
        return cls(examples, np.array(list(map(len, rows)), int))

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each row."""
        return np.diff(np.concatenate([[0], np.cumsum(self.examples.lengths)])[self._offsets])

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        return [self.examples[example] for example in range(*self._offsets[row : row + 2])]
