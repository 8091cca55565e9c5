"""The reference for every number: the stock model, eager attention, fp32, one example at a time.

It uses nothing of the fast path: no packing, no kernel, no loss and no module of ours.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.batch import IGNORED, Example
from finetune.dropout import without_dropout


class Reference:
    def __init__(self, model: PreTrainedModel) -> None:
        """Copy `model` as loaded, before it is tuned.

        The copy's weights share memory with the original's, which are those that get exported.
        """
        shared = {id(weight): nn.Parameter(weight.detach()) for weight in model.parameters()}
        self.model = copy.deepcopy(model, shared)
        if self.model.supports_gradient_checkpointing:
            # Eager attention would otherwise keep every layer's scores.
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> float:
        """The mean loss over the trained tokens."""
        self.model.eval()
        with _full_fp32():
            return sum(share.item() for share in self._shares(examples, torch.float32))

    def differentiate(
        self,
        examples: Sequence[Example],
        gain: float = 1.0,
        into: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[float, dict[str, Tensor]]:
        """The mean loss, and its gradient times `gain`, by the weights' names.

        The gradient is added to the tensors of `into`, if given, and then takes no memory.
        Another `dtype` makes this stock mixed precision, which is no reference.
        """
        weights = dict(self.model.named_parameters())
        for name, grad in (into or {}).items():
            weights[name].grad = grad
        total = 0.0
        try:
            with without_dropout(self.model), _full_fp32():
                for share in self._shares(examples, dtype):
                    (share * gain).backward()
                    total += share.item()
            return total, {name: w.grad for name, w in weights.items() if w.grad is not None}
        finally:
            self.model.zero_grad(set_to_none=True)

    def _shares(self, examples: Sequence[Example], dtype: torch.dtype) -> Iterator[Tensor]:
        """Each example's part of the mean loss."""
        device = self.model.device
        counts = [int((example.labels[1:] != IGNORED).sum()) for example in examples]
        for example, count in zip(examples, counts, strict=True):
            ids, labels = (torch.tensor(part, dtype=torch.long, device=device) for part in example)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = self.model(input_ids=ids[None], labels=labels[None], use_cache=False).loss
            yield loss * (count / sum(counts))


@contextmanager
def _full_fp32() -> Iterator[None]:
    """Some images switch TF32 on, which has the ten bits of half precision."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
