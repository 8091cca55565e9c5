"""What the data hands to the model: examples, rows of them, and batches of one fixed shape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORE_INDEX = -100
SAMPLED_TOKENS = 256
TILE = 128  # the block of tokens that attention and matmul kernels work on


class Example(NamedTuple):
    """One sequence. `labels` is unshifted, and IGNORED where a token is not trained."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]


Row = Sequence[Example]


def count_tokens(rows: Sequence[Row]) -> int:
    return sum(len(example.input_ids) for row in rows for example in row)


def count_trained_tokens(rows: Sequence[Row]) -> int:
    return sum(int((example.labels[1:] != IGNORE_INDEX).sum()) for row in rows for example in row)


def first_rows(rows: Sequence[Row], trained_tokens: int, min_rows: int = 1) -> list[Row]:
    """Leading rows, until there are `fewest` and they hold that many trained tokens."""
    taken = []
    for row in rows:
        taken.append(row)
        trained_tokens -= count_trained_tokens([row])
        if trained_tokens <= 0 and len(taken) >= min_rows:
            break
    return taken


@dataclass(frozen=True)
class BatchShape:
    """Bounds that hold for every batch of a run, so that no tensor ever changes size."""

    batch_size: int
    seq_len: int
    max_seqlen: int
    max_examples_per_row: int  # in one row

    @property
    def packed(self) -> bool:
        return self.max_examples_per_row > 1

    @property
    def max_segments(self) -> int:
        """In one batch. A segment is an example, or a piece of padding no longer than one."""
        return self.batch_size * (
            self.max_examples_per_row + math.ceil(self.seq_len / self.max_seqlen)
        )


class Batch(NamedTuple):
    input_ids: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]: the next token of the same example, or IGNORED
    positions: Tensor  # [rows, length]: restarts from 0 with each segment
    sample: Tensor  # [SAMPLED_TOKENS]: flat indices of tokens with a target, so never of padding
    scored: Tensor  # flat indices of all tokens with a target, and of others to fill a tile


def collate(rows: Sequence[Row], shape: BatchShape, device: torch.device) -> Batch:
    """Lay up to `shape.batch_size` rows out in the fixed shape. The rest is padding."""
    buffer = np.zeros(SAMPLED_TOKENS + 4 * shape.batch_size * shape.seq_len, np.int64)
    input_ids, targets, positions, loss_order = buffer[SAMPLED_TOKENS:].reshape(
        4, shape.batch_size, -1
    )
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
        buffer[:SAMPLED_TOKENS] = trained[
            np.arange(SAMPLED_TOKENS) * len(trained) // SAMPLED_TOKENS
        ]
    loss_order.flat[:] = np.concatenate([trained, np.flatnonzero(targets == IGNORE_INDEX)])
    flat = torch.from_numpy(buffer)
    if device.type == "cuda":
        flat = flat.pin_memory()  # a pageable copy would wait for the GPU's queue to drain
    flat = flat.to(device, non_blocking=True)
    parts = flat[SAMPLED_TOKENS:].view(4, shape.batch_size, -1)
    scored = parts[3].flatten()[: math.ceil(len(trained) / TILE) * TILE]
    return Batch(parts[0], parts[1], parts[2], flat[:SAMPLED_TOKENS], scored)


def micro_batches(
    rows: Sequence[Row], shape: BatchShape, device: torch.device, rank: int = 0, world_size: int = 1
) -> Iterator[tuple[Batch, bool]]:
    """One process's, each with whether it is the last. All have as many, if need be of padding."""
    stride = shape.batch_size * world_size
    for start in range(0, len(rows), stride):
        local_rows = rows[start + rank : start + stride : world_size]
        yield collate(local_rows, shape, device), start + stride >= len(rows)
