"""Make a stock model's memory linear in an example's length, without changing what it computes."""

import logging
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from finetune.memory import reference as sizes
from finetune.models.hf_compat import aux_loss_coefficient
from finetune.models.survey import chunked_parts
from finetune.parity.attention import chunk_attention
from finetune.parity.loss import ChunkedLoss, LazyLogits
from finetune.parity.tiles import tile_layers

log = logging.getLogger(__name__)


def chunk_long_examples(model: PreTrainedModel) -> None:
    """Have this one instance run its attention, MLPs, norms and loss in chunks on long examples.

    Nothing changes until the first long example, and short ones run whole even after it. The
    `logits` that a long example returns beside its loss are meaningless.
    """
    vars(model)["chunker"] = chunker = _Chunker()
    model.register_forward_pre_hook(chunker.before_forward, with_kwargs=True)


def stock_logits(model: PreTrainedModel, ids: Tensor) -> tuple[LazyLogits, Tensor | float]:
    """Return an example's logits, and its weighted load-balancing loss.

    `model` must have been through `chunk_long_examples`. A long example's logits are not computed.
    """
    coefficient, chunker = aux_loss_coefficient(model.config), model.chunker
    kept: list[LazyLogits] = []
    options: dict[str, Any] = {"output_router_logits": True} if coefficient else {}
    if len(ids) > sizes.MAX_UNCHUNKED_TOKENS:
        options["labels"] = ids[None]  # Only a call with labels reaches the chunked loss.
    chunker.kept = kept
    try:
        output = model(input_ids=ids[None], use_cache=False, **options)
    finally:
        chunker.kept = None
    logits = kept.pop() if kept else LazyLogits(output.logits, [], Tensor.float)
    return logits, coefficient * output.aux_loss if coefficient else 0.0


class _Chunker:
    def __init__(self) -> None:
        self.kept: list[LazyLogits] | None = None  # See `ChunkedLoss.kept`.
        self._is_applied = False
        self._loss: ChunkedLoss | None = None

    def before_forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        input_ids = args[0] if args else kwargs["input_ids"]
        if not self._is_applied and input_ids.shape[1] > sizes.MAX_UNCHUNKED_TOKENS:
            self._apply(model)
        if self._loss:
            self._loss.has_labels = kwargs.get("labels") is not None
            self._loss.kept = self.kept

    def _apply(self, model: PreTrainedModel) -> None:
        self._is_applied, parts = True, chunked_parts(model.config)
        tile_layers(model)
        if parts.attention:
            chunk_attention(model)
        else:
            log.info("parity: this model's own attention takes memory quadratic in the length")
        if parts.loss:
            self._loss = ChunkedLoss(model)
        else:
            log.info("parity: this model's own loss takes an example's whole logits")
