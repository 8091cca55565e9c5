"""Examples and rows as tables of places in the token cache. Tokens are read when asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from finetune.data.batch import IGNORE_INDEX, Example, Row

# An example is `length` tokens from `start`. If `bos_index` is not -1, the token there replaces the
# first: a prompt that was cut keeps its BOS. The first `num_untrained` tokens are not trained.
PLACES = np.dtype(
    [
        ("source", "i4"),
        ("start", "i8"),
        ("length", "i4"),
        ("bos_index", "i8"),
        ("num_untrained", "i4"),
    ]
)


def to_signed(tokens: NDArray[np.int32], trained: NDArray[np.bool_]) -> NDArray[np.int32]:
    """The stored form, in which an num_untrained token is ~token, and so negative."""
    return np.where(trained, tokens, ~tokens)


def from_signed(signed: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.maximum(signed, ~signed)


@dataclass(frozen=True, eq=False)
class Examples:
    stores: Sequence[NDArray[np.int32]]  # of signed tokens, one a source
    places: NDArray[np.void]
    train_all: bool = False

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        places = np.zeros(len(examples), PLACES)
        places["length"] = [len(example.input_ids) for example in examples]
        places["start"] = np.cumsum(places["length"]) - places["length"]
        places["bos_index"], places["num_untrained"] = -1, 1
        signed = [to_signed(ids, labels != IGNORE_INDEX) for ids, labels in examples]
        return cls([np.concatenate([np.zeros(0, np.int32), *signed])], places)

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.places["length"]

    def take(self, selection: NDArray[Any] | slice) -> Self:
        return replace(self, places=self.places[selection])

    def count_trained_tokens(self) -> int:
        if self.train_all:
            return int(self.lengths.sum(dtype=np.int64)) - len(self)
        return sum(
            int(np.count_nonzero(self.stores[source][start + num_untrained : start + length] >= 0))
            for source, start, length, _, num_untrained in map(np.void.item, self.places)
        )

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Example:
        source, start, length, bos_index, num_untrained = self.places[index].item()
        signed = self.stores[source][start : start + length]
        input_ids = from_signed(signed)
        if bos_index >= 0:
            input_ids[0] = from_signed(self.stores[source][bos_index])
        labels = input_ids.copy() if self.train_all else np.where(signed < 0, IGNORE_INDEX, signed)
        labels[: 1 if self.train_all else num_untrained] = IGNORE_INDEX
        return Example(input_ids, labels)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


class Rows(Sequence[Row]):
    def __init__(self, examples: Examples, sizes: NDArray[np.integer]) -> None:
        """Each row takes the next `size` examples."""
        self.examples, self.sizes = examples, sizes
        self._offsets = np.concatenate([[0], np.cumsum(sizes)])

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        examples = Examples.of([example for row in rows for example in row])
        return cls(examples, np.array(list(map(len, rows)), int))

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The tokens in each row."""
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
