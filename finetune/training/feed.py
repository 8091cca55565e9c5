"""Copy micro-batches to the device one after another, and bring per-example results back."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from finetune.data.batch import (
    Baseline,
    Batch,
    BatchShape,
    Example,
    Row,
    batch_buffer,
    batch_views,
    buffer_size,
    collate,
)
from finetune.data.micro_batches import rounds
from finetune.data.prefixes import Merging
from finetune.distributed import ParallelStrategy
from finetune.models import CausalLM
from finetune.objectives.base import example_key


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

    def _allocate(self, shape: BatchShape) -> None:
        self._buffer = batch_buffer(shape, self._strategy.device)
        self.log_probs = self._buffer.new_zeros(shape.max_examples, dtype=torch.float64)

    def views(self, num_scored: int) -> Batch:
        """Return the micro-batch that the buffer holds, for a CUDA graph to capture."""
        return batch_views(self._buffer, self._model.kernels.shape, num_scored)

    def micro_batches(
        self, rows: Sequence[Row], merging: Merging, baseline: Baseline | None = None
    ) -> Iterator[tuple[Batch, bool]]:
        """Yield this rank's micro-batches, each with whether it is the last, in one buffer."""
        shape, group = self._model.kernels.shape, self._strategy.group
        if buffer_size(shape) > len(self._buffer) or shape.max_examples > len(self.log_probs):
            self._allocate(shape)  # The search for a parity failure's culprit changes the shape.
        self.shared, self._examples, self._results = [], [], []
        for by_rank, is_last in rounds(rows, shape, merging, group.world_size):
            own = by_rank[group.rank]
            yield collate(own, shape, self._buffer.device, self._buffer, baseline), is_last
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

    def gather_log_probs(self) -> dict[int, float]:
        """Return the log-probabilities of all ranks' examples. This waits for the device."""
        if not self._results:
            return {}
        values = self._strategy.all_reduce_sum(torch.cat(self._results)).tolist()
        return dict(zip(map(example_key, self._examples), values, strict=True))
