"""Run a stock model's LM head and cross-entropy on chunks of tokens.

The model's own forward pass still runs, and adds any auxiliary loss. Its LM head gets one token,
and whatever the model then does to those logits, such as a soft cap, is repeated on each chunk.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedModel

from finetune.data.batch import IGNORE_INDEX
from finetune.memory import reference as sizes
from finetune.parity.recompute import WHOLE, Chunk, ModuleWeights, even_slices, fill_in_chunks


class _RecordedLogits(Tensor):
    """Logits whose `replay` applies to other logits all that was done to these since the head."""

    replay: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            operands = [x.replay if isinstance(x, cls) else lambda _, x=x: x for x in args]
            result.replay = lambda logits: func(*(x(logits) for x in operands), **kwargs or {})
        return result


class LazyLogits(NamedTuple):
    """One example's logits, of which `project(inputs[:, tile], *weights)` computes a tile."""

    inputs: Tensor  # [1, seq_len, features]
    weights: list[Tensor]
    project: Callable[..., Tensor]  # Its result is fp32.


class ChunkedLoss:
    """Changes one model, so that a call with labels forms no whole logits for a long example."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.has_labels = False  # It is set before each of the model's calls.
        self.kept: list[LazyLogits] | None = None  # A list gets the logits, and the loss is then 0.
        self._head = model.get_output_embeddings()
        self._weights = ModuleWeights(self._head)
        self._vocab_size = model.config.get_text_config().vocab_size
        self._hidden: Tensor | None = None
        self._stock_loss, model.loss_function = model.loss_function, self._loss
        self._head.register_forward_pre_hook(self._withhold)
        self._head.register_forward_hook(self._record)

    def _tiles(self, hidden: Tensor) -> list[slice]:
        max_tokens = sizes.chunk_elements(hidden.numel()) // self._vocab_size
        return even_slices(hidden.shape[1], max_tokens)

    def _withhold(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        [hidden], has_labels, self.has_labels, self._hidden = inputs, self.has_labels, False, None
        is_long = has_labels and hidden.shape[1] > sizes.MAX_UNCHUNKED_TOKENS
        if not is_long or len(self._tiles(hidden)) == 1:
            return inputs
        self._hidden = hidden
        return (hidden[:, :1].detach(),)

    def _record(self, _: nn.Module, __: Any, logits: Tensor) -> Tensor:
        if self._hidden is None:
            return logits
        recorded = logits.detach().as_subclass(_RecordedLogits)
        recorded.replay = lambda logits: logits
        return recorded

    def _loss(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            return self._stock_loss(logits, labels, *args, **kwargs)
        assert isinstance(logits, _RecordedLogits)
        project, weights = partial(self._project, logits.replay), self._weights.current()
        if self.kept is not None:
            self.kept.append(LazyLogits(hidden, weights, project))
            return hidden.new_zeros((), dtype=torch.float32)
        if (targets := kwargs.get("shift_labels")) is None:
            targets = pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        run = partial(_token_losses, project)
        cuts = [(slice(None), tile) for tile in self._tiles(hidden)]
        chunks = [Chunk(run, [cut, cut, *[WHOLE] * len(weights)], cut) for cut in cuts]
        losses = torch.empty_like(targets, dtype=torch.float32)
        losses = fill_in_chunks(losses, chunks, [hidden, targets, *weights])
        return losses.sum() / (targets != IGNORE_INDEX).sum()

    def _project(
        self, transform: Callable[[Tensor], Tensor], hidden: Tensor, *weights: Tensor
    ) -> Tensor:
        with self._weights.replaced(weights):
            return transform(self._head(hidden)).float()


def _token_losses(
    project: Callable[..., Tensor], hidden: Tensor, targets: Tensor, *weights: Tensor
) -> Tensor:
    logits = project(hidden, *weights)
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets)
