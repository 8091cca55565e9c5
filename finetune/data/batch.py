"""What the data hands to the model: examples, rows of them, and micro-batches of a fixed shape.

A row is one packed sequence of a batch: one or more examples end to end, and then padding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORE_INDEX = -100  # the label of a token that has no loss
SAMPLED_TOKENS = 256  # the size of `Batch.sample`
TILE = 128  # attention and matmul kernels work on blocks of this many tokens
LONG_SEQ_LEN = 8192


class Example(NamedTuple):
    input_ids: NDArray[np.int32]  # [tokens]
    labels: NDArray[np.int32]  # [tokens]: unshifted; the input id if trained, else IGNORE_INDEX
    desirable: bool = True  # False for a rejected answer, or one that is labelled bad


Row = Sequence[Example]


def count_tokens(rows: Sequence[Row]) -> int:
    return sum(len(example.input_ids) for row in rows for example in row)


def count_trained_tokens(rows: Sequence[Row]) -> int:
    return sum(int((example.labels[1:] != IGNORE_INDEX).sum()) for row in rows for example in row)


def first_rows(rows: Sequence[Row], trained_tokens: int, min_rows: int = 1) -> list[Row]:
    """Take leading rows until there are `min_rows` of them and they hold `trained_tokens`."""
    taken = []
    for row in rows:
        taken.append(row)
        trained_tokens -= count_trained_tokens([row])
        if trained_tokens <= 0 and len(taken) >= min_rows:
            break
    return taken


@dataclass(frozen=True)
class BatchShape:
    """Bounds that hold for every micro-batch of a run, so that compiled code sees one shape."""

    batch_size: int  # rows in one micro-batch of one process
    seq_len: int  # tokens in a row, padding included
    max_seqlen: int  # tokens in the longest example, as in varlen attention
    max_examples_per_row: int

    @property
    def packed(self) -> bool:
        return self.max_examples_per_row > 1

    @property
    def is_long(self) -> bool:
        """True if rows are so long that the warm-up and parity checks avoid repeating a pass."""
        return self.seq_len >= LONG_SEQ_LEN

    @property
    def max_segments(self) -> int:
        """The most segments in a micro-batch: examples, or padding cut to `max_seqlen` tokens."""
        return self.batch_size * (
            self.max_examples_per_row + math.ceil(self.seq_len / self.max_seqlen)
        )


class Batch(NamedTuple):
    """One micro-batch, as int64 tensors on the model's device. Rows are right-padded with id 0.

    There is no attention mask: a token attends only within its segment, an example or a run of
    padding, and a segment starts wherever `positions` is 0.

    `sample` and `scored` are indices into the flattened `[batch * seq_len]` tokens. `sample` is
    spread evenly over the tokens that have a target, with repeats, and is all 0 if none has one.
    `scored` lists all those tokens, and then others up to a multiple of TILE or until none is left.
    It is the only tensor whose size differs between micro-batches.
    """

    input_ids: Tensor  # [batch, seq_len]
    targets: Tensor  # [batch, seq_len]: the next token's label in the example, or IGNORE_INDEX
    positions: Tensor  # [batch, seq_len]: position ids, which restart at 0 in each segment
    sample: Tensor  # [SAMPLED_TOKENS]: the tokens on which fp16 blocks measure mean activations
    scored: Tensor  # [<= batch * seq_len]: the tokens for which lm_head computes logits


def batch_buffer(shape: BatchShape, device: torch.device) -> Tensor:
    """Allocate the flat buffer of which a micro-batch's tensors are views, for a single copy."""
    return torch.empty(_buffer_size(shape), dtype=torch.int64, device=device)


def _buffer_size(shape: BatchShape) -> int:
    return SAMPLED_TOKENS + 4 * shape.batch_size * shape.seq_len


def collate(
    rows: Sequence[Row], shape: BatchShape, device: torch.device, out: Tensor | None = None
) -> Batch:
    """Lay up to `shape.batch_size` rows out as a micro-batch. Missing rows are all padding.

    The result lives in `out`, a `batch_buffer` of this shape or a larger one, or in a new buffer.
    """
    out = batch_buffer(shape, device) if out is None else out[: _buffer_size(shape)]
    buffer = np.zeros(len(out), np.int64)
    input_ids, targets, positions, order = buffer[SAMPLED_TOKENS:].reshape(4, shape.batch_size, -1)
    targets.fill(IGNORE_INDEX)
    padding_positions = np.arange(shape.seq_len) % shape.max_seqlen
    positions[:] = padding_positions
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            start, end = end, end + len(example.input_ids)
            input_ids[index, start:end] = example.input_ids
            targets[index, start : end - 1] = example.labels[1:]
            positions[index, start:end] = np.arange(end - start)
        positions[index, end:] = padding_positions[: shape.seq_len - end]
    if len(trained := np.flatnonzero(targets != IGNORE_INDEX)):
        evenly = np.arange(SAMPLED_TOKENS) * len(trained) // SAMPLED_TOKENS
        buffer[:SAMPLED_TOKENS] = trained[evenly]
    order.flat[:] = np.concatenate([trained, np.flatnonzero(targets == IGNORE_INDEX)])
    flat = torch.from_numpy(buffer)
    if device.type == "cuda":
        flat = flat.pin_memory()  # a pageable copy would wait for the GPU's queue to drain
    out.copy_(flat, non_blocking=True)
    return batch_views(out, shape, math.ceil(len(trained) / TILE) * TILE)


def batch_views(buffer: Tensor, shape: BatchShape, num_scored: int) -> Batch:
    """Return the micro-batch in a `batch_buffer`. `num_scored` may exceed its trained tokens."""
    parts = buffer[SAMPLED_TOKENS : _buffer_size(shape)].view(4, shape.batch_size, -1)
    scored = parts[3].flatten()[:num_scored]
    return Batch(parts[0], parts[1], parts[2], buffer[:SAMPLED_TOKENS], scored)


def micro_batches(
    rows: Sequence[Row], shape: BatchShape, buffer: Tensor, rank: int = 0, world_size: int = 1
) -> Iterator[tuple[Batch, bool]]:
    """Yield this rank's micro-batches of `rows`, each with whether it is the last.

    Every rank gets the same number of them, even if some are all padding. Each overwrites the one
    before in `buffer`, a `batch_buffer`.
    """
    stride = shape.batch_size * world_size
    for start in range(0, len(rows), stride):
        local_rows = rows[start + rank : start + stride : world_size]
        yield collate(local_rows, shape, buffer.device, buffer), start + stride >= len(rows)
