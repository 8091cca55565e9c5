"""Fit sequences to `data.max_length`: split texts, truncate prompts from the left, or drop them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from finetune.config.schema import DataConfig
from finetune.data.examples import PLACES, trained_spans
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
    skipped_broken: int = 0
    turns_apart: int = 0  # answers that needed an example apart from their conversation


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
    adjusted = overlong & (config.overlong == "auto")
    split = adjusted & (sequences["kind"] == Kind.TEXT)
    cut = adjusted & ~split
    # How many examples each sequence gives. A single token has no target, and so gives none.
    pieces = np.where(split, -(-lengths // max_length), (lengths > 1) & (cut | ~overlong))
    counts = RecordCounts(**source.metadata["counts"])
    cuts = []
    for index in np.flatnonzero(cut).tolist():
        signed = source.tokens[starts[index] : starts[index] + lengths[index]]
        if window := _truncation_window(signed, max_length, bos):
            cuts.append((index, *window))
        else:
            pieces[index], cut[index] = 0, False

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
    for index, start, length, keeps_bos, untrained, lost_answers in cuts:
        bos_place = starts[index] if keeps_bos else -1
        places[firsts[index]] = (0, starts[index] + start, length, bos_place, untrained)
        counts.cut_answers += lost_answers

    fitted = Fitted(places, counts)
    changes = {"split": split, "cut": cut, "dropped_overlong": overlong & (pieces == 0)}
    for name, changed in changes.items():
        setattr(counts, name, int(changed.sum()))
        fitted.first[name] = list(map(origin, np.flatnonzero(changed)[:MAX_ORIGINS]))
    counts.dropped_empty += int((lengths < 2).sum())
    return fitted


def _truncation_window(
    signed: NDArray[np.int32], max_length: int, bos: int | None
) -> tuple[int, int, bool, int, int] | None:
    """Find the window that ends with the last answer that fits after some of its prompt.

    Return its start and length, whether the BOS replaces its first token, how many of its leading
    tokens are untrained, and how many answers it loses. Return None if no answer fits.
    """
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
    return start, end - start, keeps_bos, int(kept[0, 0]) - start, len(answers) - len(kept)
