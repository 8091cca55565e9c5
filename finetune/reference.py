"""The reference for every number: the stock model, eager attention, fp32, one example at a time.

It uses nothing of the fast path: no packing, no kernel and no loss of ours.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.batch import IGNORED, Example
from finetune.model.dropout import without_dropout


class Reference:
    def __init__(self, model: PreTrainedModel) -> None:
        """Copy `model` as loaded, before it is tuned.

        The copy's weights share memory with the original's, and so follow its training.
        """
        shared = {id(weight): nn.Parameter(weight.detach()) for weight in model.parameters()}
        self.model = copy.deepcopy(model, shared)
        if self.model.supports_gradient_checkpointing:
            # Eager attention would otherwise keep every layer's scores.
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def differentiate(self, examples: Sequence[Example]) -> tuple[float, dict[str, Tensor]]:
        """The mean loss over the trained tokens, and its gradient by the weights' names."""
        counts = [int((example.labels[1:] != IGNORED).sum()) for example in examples]
        total = 0.0
        try:
            with without_dropout(self.model), _full_fp32():
                for example, count in zip(examples, counts, strict=True):
                    ids, labels = (
                        torch.tensor(part, dtype=torch.long, device=self.model.device)[None]
                        for part in example
                    )
                    loss = self.model(input_ids=ids, labels=labels, use_cache=False).loss
                    share = loss * (count / sum(counts))
                    share.backward()
                    total += share.item()
            weights = self.model.named_parameters()
            return total, {name: w.grad for name, w in weights if w.grad is not None}
        finally:
            self.model.zero_grad()


@contextmanager
def _full_fp32() -> Iterator[None]:
    """Some images switch TF32 on, which has the ten bits of half precision."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
