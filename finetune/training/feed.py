"""Copy micro-batches to the device one after another, and bring per-example results back."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.data.batch import (
    Baseline,
    Batch,
    BatchShape,
    Example,
    HostBatch,
    Row,
    batch_buffer,
    batch_views,
    buffer_size,
)
from finetune.data.micro_batches import Round, rounds
from finetune.data.prefixes import Merging
from finetune.distributed import ParallelStrategy
from finetune.models import CausalLM
from finetune.objectives.base import example_key


class _Prefetched(NamedTuple):
    rows: Sequence[Row]
    settings: tuple[BatchShape, Merging]
    rounds: Iterator[tuple[HostBatch, Round, bool]]


class Feed:
    """Owns the buffers that a micro-batch's pass reads and writes, which keep their addresses."""

    def __init__(
        self, model: CausalLM, strategy: ParallelStrategy, shape: BatchShape, scores: bool
    ) -> None:
        """With `scores`, each pass must write its examples' log-probabilities to `log_probs`."""
        self._model, self._strategy, self._scores = model, strategy, scores
        self._allocate(shape)
        # These describe the last call of `micro_batches`, over all ranks.
        self.shared: list[int] = []  # how many tokens each example took from another
        self._examples: list[Example] = []
        self._results: list[Tensor] = []
        self._prefetched: _Prefetched | None = None

    def _allocate(self, shape: BatchShape) -> None:
        self._buffer = batch_buffer(shape, self._strategy.device)
        self.log_probs = self._buffer.new_zeros(shape.max_examples, dtype=torch.float64)

    def views(self, num_scored: int) -> Batch:
        """Return the micro-batch that the buffer holds, for a CUDA graph to capture."""
        return batch_views(self._buffer, self._model.kernels.shape, num_scored)

    def prefetch(self, rows: Sequence[Row], merging: Merging) -> None:
        """Lay out the first micro-batch for a later `micro_batches` on this very list of rows."""
        laid_out = self._laid_out(rows, merging)
        first = list(islice(laid_out, 1))
        settings = self._model.kernels.shape, merging
        self._prefetched = _Prefetched(rows, settings, chain(first, laid_out))

    def micro_batches(
        self, rows: Sequence[Row], merging: Merging, baseline: Baseline | None = None
    ) -> Iterator[tuple[Batch, bool]]:
        """Yield this rank's micro-batches, each with whether it is the last, in one buffer."""
        shape, group = self._model.kernels.shape, self._strategy.group
        if buffer_size(shape) > len(self._buffer) or shape.max_examples > len(self.log_probs):
            self._allocate(shape)  # The search for a parity failure's culprit changes the shape.
        self.shared, self._examples, self._results = [], [], []
        laid_out, ahead = self._laid_out(rows, merging), self._prefetched
        if ahead and ahead.rows is rows and ahead.settings == (shape, merging):
            laid_out, self._prefetched = ahead.rounds, None
        for host_batch, by_rank, is_last in laid_out:
            own = by_rank[group.rank]
            yield host_batch.copy_to(self._buffer, baseline), is_last
            self._model.routing.record(own, shape.seq_len)
            for trees in by_rank:
                self.shared += [count for tree in trees for count in tree.shared if count]
                if self._scores:
                    examples = [example for tree in trees for example in tree.examples]
                    self._examples += examples
                    results = self.log_probs[: len(examples)]
                    self._results.append(
                        results.clone() if trees is own else torch.zeros_like(results)
                    )

    def _laid_out(
        self, rows: Sequence[Row], merging: Merging
    ) -> Iterator[tuple[HostBatch, Round, bool]]:
        shape, group = self._model.kernels.shape, self._strategy.group
        for by_rank, is_last in rounds(rows, shape, merging, group.world_size):
            yield HostBatch(by_rank[group.rank], shape, self._strategy.device), by_rank, is_last

    def gather_log_probs(self) -> dict[int, float]:
        """Return the log-probabilities of all ranks' examples. This waits for the device."""
        if not self._results:
            return {}
        values = self._strategy.all_reduce_sum(torch.cat(self._results)).tolist()
        return dict(zip(map(example_key, self._examples), values, strict=True))
