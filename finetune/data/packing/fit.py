"""Fit sequences to `data.max_length`: split texts, truncate prompts from the left, or drop them.

The two sides of a preference pair lose the same tokens of their prompt, or are dropped together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.config.schema import DataConfig
from finetune.data.examples import PLACES, Role, trained_spans
from finetune.data.io.files import File
from finetune.data.tokenize.cache import TokenizedSource
from finetune.data.tokenize.encode import Kind
from finetune.utils.errors import InputError

MAX_ORIGINS = 5  # records named, by file and line, for each kind of change


@dataclass
class RecordCounts:
    """Counts of what became of a source's records. The fields' names are JSON keys."""

    records: int = 0
    split: int = 0  # texts split into several examples
    cut: int = 0  # prompts truncated from the left
    cut_answers: int = 0  # answers that a truncated conversation lost
    dropped_overlong: int = 0
    dropped_empty: int = 0
    dropped_bad: int = 0  # records whose label calls the answer bad
    dropped_equal: int = 0  # pairs whose sides have the same tokens
    skipped_broken: int = 0
    turns_apart: int = 0  # answers that needed an example apart from their conversation


class Window(NamedTuple):
    """The part of an overlong sequence that is kept."""

    start: int
    length: int
    keeps_bos: bool  # whether the BOS replaces its first token
    untrained: int  # how many of its leading tokens are untrained
    lost_answers: int = 0


@dataclass
class Fitted:
    places: NDArray[np.void]  # [examples] of dtype PLACES
    counts: RecordCounts
    first: dict[str, list[str]] = field(default_factory=dict)  # FILE:LINE, by field of RecordCounts


def fit(
    source: TokenizedSource, files: Sequence[File], config: DataConfig, bos: int | None
) -> Fitted:
    sequences, max_length = source.sequences, config.max_length
    lengths = sequences["length"]
    starts = np.cumsum(lengths) - lengths
    overlong = lengths > max_length

    def origin(index: int) -> str:
        return f"{files[sequences['file'][index]].name}:{sequences['line'][index]}"

    if config.overlong == "error" and overlong.any():
        index = int(overlong.argmax())
        raise InputError(
            f"{origin(index)}: {lengths[index]} tokens, but data.max_length is {max_length}. "
            "Raise it, or set data.overlong to auto or drop."
        )
    roles = sequences["role"]
    chosen = np.flatnonzero(roles == Role.CHOSEN)
    overlong[chosen] = overlong[chosen + 1] = overlong[chosen] | overlong[chosen + 1]
    adjusted = overlong & (config.overlong == "auto")
    split = adjusted & (sequences["kind"] == Kind.TEXT)
    cut = adjusted & ~split
    # How many examples each sequence gives. A single token has no target, and so gives none.
    pieces = np.where(split, -(-lengths // max_length), (lengths > 1) & (cut | ~overlong))
    counts = RecordCounts(**source.metadata["counts"])
    is_record = roles != Role.REJECTED  # A pair is handled and counted at its chosen side.
    cuts: list[tuple[int, Window]] = []
    for index in np.flatnonzero(cut & is_record).tolist():
        members = [index, index + 1] if roles[index] == Role.CHOSEN else [index]
        sides = [source.tokens[starts[i] : starts[i] + lengths[i]] for i in members]
        if len(sides) == 2:
            windows = _pair_windows(sides, max_length, bos)
        else:
            windows = [w] if (w := _truncation_window(sides[0], max_length, bos)) else []
        if windows:
            cuts += zip(members, windows, strict=True)
        else:
            pieces[members], cut[members] = 0, False

    firsts = np.cumsum(pieces) - pieces
    offsets = (np.arange(pieces.sum()) - np.repeat(firsts, pieces)) * max_length
    places = np.zeros(len(offsets), PLACES)
    places["start"] = np.repeat(starts, pieces) + offsets
    places["length"] = np.minimum(np.repeat(lengths, pieces) - offsets, max_length)
    places["bos"], places["untrained"] = -1, 1
    # A last piece of one token would lose the EOS, so it takes a token from the one before.
    lone = np.flatnonzero(places["length"] == 1)
    places["length"][lone - 1] -= 1
    places["start"][lone] -= 1
    places["length"][lone] = 2
    for index, (start, length, keeps_bos, untrained, lost_answers) in cuts:
        bos_place = starts[index] if keeps_bos else -1
        places[firsts[index]] = (0, starts[index] + start, length, bos_place, untrained, 0)
        counts.cut_answers += lost_answers
    places["role"] = np.repeat(roles, pieces)

    fitted = Fitted(places, counts)
    changes = {"split": split, "cut": cut, "dropped_overlong": overlong & (pieces == 0)}
    for name, changed in changes.items():
        indices = np.flatnonzero(changed & is_record)
        setattr(counts, name, len(indices))
        fitted.first[name] = list(map(origin, indices[:MAX_ORIGINS]))
    counts.dropped_empty += int((lengths < 2).sum())
    return fitted


def _truncation_window(
    signed: NDArray[np.int32], max_length: int, bos: int | None
) -> Window | None:
    """Find the window that ends with the last answer that fits after some of its prompt, if any."""
    answers = trained_spans(signed)
    keeps_bos = bos is not None and signed[0] == ~bos
    fitting = answers[answers[:, 1] - answers[:, 0] + keeps_bos < max_length]
    if not len(fitting):
        return None
    end = int(fitting[-1, 1])
    start = max(end - max_length, 0)
    # An answer that has lost all of its prompt is only context for the next.
    kept = answers[(answers[:, 0] > start + (keeps_bos and start > 0)) & (answers[:, 1] <= end)]
    if not len(kept):
        return None
    return Window(start, end - start, keeps_bos, int(kept[0, 0]) - start, len(answers) - len(kept))


def _pair_windows(sides: list[NDArray[np.int32]], max_length: int, bos: int | None) -> list[Window]:
    """Find windows that start at the same token of the shared prompt, and keep every answer whole.

    Return none if that would leave either side without a token of its prompt.
    """
    chosen, rejected = sides
    answers = [trained_spans(side) for side in sides]
    bounds = [(int(spans[0, 0]), int(spans[-1, 1])) for spans in answers]
    keeps_bos = bos is not None and chosen[0] == rejected[0] == ~bos
    start = max(max(end for _, end in bounds) - max_length, 0)
    lost = start + keeps_bos if start else 0  # The BOS takes the place of one more token.
    if lost >= min(first for first, _ in bounds) or (chosen[:lost] != rejected[:lost]).any():
        return []
    return [Window(start, end - start, keeps_bos, first - start) for first, end in bounds]
