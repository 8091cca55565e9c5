"""What the data hands to the model: examples, rows of them, and micro-batches of a fixed shape.

A row is one packed sequence of a batch: one or more examples end to end, and then padding.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

IGNORE_INDEX = -100  # the label of a token that has no loss
SAMPLED_TOKENS = 256  # the size of `Batch.sample`
TILE = 128  # attention and matmul kernels work on blocks of this many tokens
LONG_SEQ_LEN = 8192

_Array = TypeVar("_Array", Tensor, NDArray[np.int64])


class Example(NamedTuple):
    input_ids: NDArray[np.int32]  # [tokens]
    labels: NDArray[np.int32]  # [tokens]: unshifted; the input id if trained, else IGNORE_INDEX
    desirable: bool = True  # False for a rejected answer, or one that is labelled bad


Row = Sequence[Example]
Baseline = Callable[[Example], float]  # gives an example's entry of `Batch.baselines`


def round_up_to_tile(tokens: float) -> int:
    return math.ceil(tokens / TILE) * TILE


def examples_of(rows: Sequence[Row]) -> list[Example]:
    return [example for row in rows for example in row]


def groups_of(examples: Row, size: int) -> list[Row]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def prompt_length(example: Example) -> int:
    """Return how many tokens come before the first trained one."""
    return 1 + int((example.labels[1:] != IGNORE_INDEX).argmax())


def drop_start(example: Example, count: int) -> Example:
    labels = example.labels[count:].copy()
    labels[0] = IGNORE_INDEX
    return Example(example.input_ids[count:], labels, example.desirable)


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
    shared: bool = False  # A micro-batch is one row, which is a `Tree`.

    @property
    def packed(self) -> bool:
        return self.max_examples_per_row > 1

    @property
    def is_long(self) -> bool:
        """True if rows are so long that the warm-up and parity checks avoid repeating a pass."""
        return (self.max_seqlen if self.shared else self.seq_len) >= LONG_SEQ_LEN

    @property
    def max_examples(self) -> int:
        """The size of a micro-batch's per-example tensors, which is even to suit pairs."""
        return 2 * math.ceil(self.batch_size * self.max_examples_per_row / 2)

    def as_tree(self, tokens: int) -> "BatchShape":
        """Return the shape of a tree of `tokens`, to which each example adds at least one."""
        return BatchShape(1, tokens, self.max_seqlen, tokens, shared=True)

    @property
    def max_segments(self) -> int:
        """The most segments in a micro-batch: examples, or padding cut to `max_seqlen` tokens."""
        return self.batch_size * (
            self.max_examples_per_row + math.ceil(self.seq_len / self.max_seqlen)
        )


class Tree(NamedTuple):
    """A row's examples as a prefix tree, whose tokens are laid out depth first.

    The examples are visited in `order`. Each takes its first `shared` tokens from the one before,
    and adds the rest to the row. The last shared token has the same next token in both, so a token
    never has two targets.
    """

    examples: Row
    order: Sequence[int]  # indices into `examples`
    shared: Sequence[int]  # for each entry of `order`

    @classmethod
    def of(cls, row: "Row | Tree") -> "Tree":
        """Return a plain row as a tree that shares nothing, and a tree as it is."""
        return row if isinstance(row, Tree) else cls(row, range(len(row)), [0] * len(row))

    def paths(self) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
        """Yield each example's index, its shared tokens, and its tokens' places in the row."""
        path, end = np.zeros(0, np.int64), 0
        for index, shared in zip(self.order, self.shared, strict=True):
            start, end = end, end + len(self.examples[index].input_ids) - shared
            path = np.concatenate([path[:shared], np.arange(start, end)])
            yield index, shared, path


class Batch(NamedTuple):
    """One micro-batch, as tensors on the model's device. Rows are right-padded with id 0.

    There is no attention mask: the query at index q of a row sees the key at k if
    `k <= q < ends[k]`. Without shared prefixes, that is causal attention within each segment, an
    example or a run of padding, and a segment starts wherever `positions` is 0.

    `sample`, `scored` and `last_tokens` are indices into the flattened `[batch * seq_len]` tokens.
    `sample` is spread evenly over the tokens that have a target, with repeats, and is all 0 if none
    has one. `scored` lists all those tokens, and then others up to a multiple of TILE or until none
    is left. It is the only tensor whose size differs between micro-batches.

    The last four tensors have an entry for each example, in the rows' order, and then zeros.
    """

    input_ids: Tensor  # [batch, seq_len]
    targets: Tensor  # [batch, seq_len]: the next token's label in the example, or IGNORE_INDEX
    positions: Tensor  # [batch, seq_len]: each token's position in its example
    ends: Tensor  # [batch, seq_len]: where in the row the tokens that see this one end
    # [batch, seq_len]: how many examples train on the target. It is None without shared prefixes.
    counts: Tensor | None
    sample: Tensor  # [SAMPLED_TOKENS]: the tokens on which fp16 blocks measure mean activations
    scored: Tensor  # [<= batch * seq_len]: the tokens for which lm_head computes logits
    last_tokens: Tensor  # [max_examples]
    trained_tokens: Tensor  # [max_examples]
    desirable: Tensor  # [max_examples]: 1 or 0
    baselines: Tensor  # [max_examples], fp64: what an objective subtracts from a log-probability

    def sum_by_example(self, values: Tensor) -> Tensor:
        """Sum `values`, [..., batch * seq_len], over each example's tokens, in fp64.

        A running sum gains each value at its token and loses it at that token's end, so at an
        example's last token it holds that example's values alone.
        """
        rows, seq_len = self.ends.shape
        ends = self.ends + seq_len * torch.arange(rows, device=values.device)[:, None]
        values = values.double()
        changes = pad(values, (0, 1)).index_add(-1, ends.flatten(), values, alpha=-1)
        return changes.cumsum(-1).index_select(-1, self.last_tokens)


def batch_buffer(shape: BatchShape, device: torch.device) -> Tensor:
    """Allocate the flat buffer of which a micro-batch's tensors are views, for a single copy."""
    return torch.empty(buffer_size(shape), dtype=torch.int64, device=device)


def buffer_size(shape: BatchShape) -> int:
    return SAMPLED_TOKENS + 6 * shape.batch_size * shape.seq_len + 4 * shape.max_examples


def _split_buffer(buffer: _Array, shape: BatchShape) -> tuple[_Array, _Array, _Array]:
    """Return the sample, the tensors with an entry a token, and those with an entry an example."""
    size = buffer_size(shape)
    middle = size - 4 * shape.max_examples
    by_token = buffer[SAMPLED_TOKENS:middle].reshape(6, shape.batch_size, -1)
    return buffer[:SAMPLED_TOKENS], by_token, buffer[middle:size].reshape(4, -1)


def collate(rows: Sequence[Row | Tree], shape: BatchShape, device: torch.device) -> Batch:
    """Lay up to `shape.batch_size` rows out as a micro-batch. Missing rows are all padding."""
    return HostBatch(rows, shape, device).copy_to(batch_buffer(shape, device))


class HostBatch:
    """A micro-batch that is laid out in host memory, ready for a single copy to `device`."""

    def __init__(self, rows: Sequence[Row | Tree], shape: BatchShape, device: torch.device) -> None:
        self._shape, self._examples = shape, list[Example]()
        # A pageable copy would wait for the GPU's queue to drain.
        pinned = device.type == "cuda"
        self._flat = torch.empty(buffer_size(shape), dtype=torch.int64, pin_memory=pinned)
        (buffer := self._flat.numpy()).fill(0)
        sample, by_token, by_example = _split_buffer(buffer, shape)
        _, targets, positions, ends, _, order = by_token
        targets.fill(IGNORE_INDEX)
        # In a tree, each token of padding sees only itself.
        padding_positions = np.arange(shape.seq_len) % (1 if shape.shared else shape.max_seqlen)
        positions[:], ends[:] = padding_positions, np.arange(1, shape.seq_len + 1)
        for index, tree in enumerate(map(Tree.of, rows)):
            last_tokens, trained_tokens, desirable, _ = by_example[:, len(self._examples) :]
            end = _lay_out(tree, by_token[:, index], last_tokens, trained_tokens)
            positions[index, end:] = padding_positions[: shape.seq_len - end]
            count = len(tree.examples)
            last_tokens[:count] += index * shape.seq_len
            desirable[:count] = [example.desirable for example in tree.examples]
            self._examples += tree.examples
        if len(trained := np.flatnonzero(targets != IGNORE_INDEX)):
            sample[:] = trained[np.arange(SAMPLED_TOKENS) * len(trained) // SAMPLED_TOKENS]
        order.flat[:] = np.concatenate([trained, np.flatnonzero(targets == IGNORE_INDEX)])
        self._baselines = by_example[3].view(np.float64)
        self._num_scored = round_up_to_tile(len(trained))

    def copy_to(self, out: Tensor, baseline: Baseline | None = None) -> Batch:
        """Return the micro-batch in `out`, a `batch_buffer` of its shape or a larger one."""
        if baseline:
            self._baselines[: len(self._examples)] = list(map(baseline, self._examples))
        out[: len(self._flat)].copy_(self._flat, non_blocking=True)
        return batch_views(out, self._shape, self._num_scored)


def _lay_out(
    tree: Tree,
    by_token: NDArray[np.int64],
    last_tokens: NDArray[np.int64],
    trained_tokens: NDArray[np.int64],
) -> int:
    """Write one row's tensors, and return how many tokens it has."""
    input_ids, targets, positions, ends, counts, _ = by_token
    end = 0
    for index, shared, path in tree.paths():
        ids, labels, _ = tree.examples[index]
        start, end = end, end + len(ids) - shared
        input_ids[start:end], positions[start:end] = ids[shared:], np.arange(shared, len(ids))
        is_trained = labels[1:] != IGNORE_INDEX
        targets[start : end - 1] = labels[shared + 1 :]
        counts[start : end - 1] = is_trained[shared:]
        ends[start:end] = end
        if shared:
            ends[path[:shared]] = end
            trained = np.flatnonzero(is_trained[:shared])
            targets[path[trained]] = labels[trained + 1]
            counts[path[trained]] += 1
        last_tokens[index], trained_tokens[index] = end - 1, np.count_nonzero(is_trained)
    return end


def batch_views(buffer: Tensor, shape: BatchShape, num_scored: int) -> Batch:
    """Return the micro-batch in a `batch_buffer`. `num_scored` may exceed its trained tokens."""
    sample, by_token, by_example = _split_buffer(buffer, shape)
    input_ids, targets, positions, ends, counts, order = by_token
    return Batch(
        *(input_ids, targets, positions, ends),
        counts=counts if shape.shared else None,
        sample=sample,
        scored=order.flatten()[:num_scored],
        last_tokens=by_example[0],
        trained_tokens=by_example[1],
        desirable=by_example[2],
        baselines=by_example[3].view(torch.float64),
    )
