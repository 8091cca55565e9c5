"""The reference for every number: the stock model, eager attention, fp32, one example at a time.

It uses nothing of the fast path: no packing, no kernel, no loss and no module of ours. Adapters
run through peft's own forward, and weights that are stored in fewer bits are widened as they run.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import IGNORE_INDEX, Example
from finetune.distributed import Group, ParallelStrategy
from finetune.distributed.strategy import aliases
from finetune.models.blocks import set_checkpointing
from finetune.models.dropout import without_dropout
from finetune.models.storage import blocks_of, by_block, in_fp32


class Reference:
    def __init__(self, model: PreTrainedModel) -> None:
        """Copy `model` before it is fused.

        The copy's weights share memory with the original's, which are those that get exported.
        """
        self.model = copy.deepcopy(model, aliases(model))
        self.strategy = ParallelStrategy(Group(model.device))
        self.is_quantized = any(hasattr(module, "quantized") for module in model.modules())
        self._uses_originals = False
        # Eager attention would otherwise keep every layer's scores.
        set_checkpointing(self.model, len(blocks_of(model)))

    def follow(self, model: PreTrainedModel, strategy: ParallelStrategy) -> None:
        """The original has been placed. From now on the processes share the examples."""
        strategy.lend(model, self.model)
        self.strategy = strategy
        by_block(self.model, lambda weight: weight.dtype != torch.float32, self._widen)

    @contextmanager
    def unquantized(self) -> Iterator[None]:
        """In the main process alone, which has them: the same adapters on the published weights."""
        shared, self.strategy = self.strategy, ParallelStrategy(Group(self.strategy.device))
        self._uses_originals = True
        try:
            yield
        finally:
            self.strategy, self._uses_originals = shared, False

    def _widen(self, module: Any, weight: Tensor) -> Tensor:
        if self._uses_originals and hasattr(module, "quantized"):
            return module.quantized.original.to(self.strategy.device).float()
        return in_fp32(module, weight, self.strategy.device)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> float:
        """The mean loss over the trained tokens."""
        self.model.eval()
        with _full_fp32():
            return self._total([share.item() for share in self._shares(examples, torch.float32)])

    def differentiate(
        self,
        examples: Sequence[Example],
        grad_scale: float = 1.0,
        into: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[float, dict[str, Tensor]]:
        """The mean loss, and its gradient times `grad_scale`, by the weights' names.

        The gradient goes into the zeros of `into`, if given, and then takes no memory.
        Another `dtype` makes this stock mixed precision, which is no reference.
        """
        weights = dict(self.model.named_parameters())
        for name, grad in (into or {}).items():
            weights[name].grad = grad
        shares = []
        try:
            with without_dropout(self.model), _full_fp32():
                for share in self._shares(examples, dtype):
                    (share * grad_scale).backward()
                    shares.append(share.item())
            grads = {name: w.grad for name, w in weights.items() if w.grad is not None}
            self.strategy.combine(grads.values())
            return self._total(shares), grads
        finally:
            self.model.zero_grad(set_to_none=True)

    def _total(self, shares: list[float]) -> float:
        return sum(self.strategy.group.all_gather(sum(shares)))

    def _shares(self, examples: Sequence[Example], dtype: torch.dtype) -> Iterator[Tensor]:
        """Each example's part of the mean loss. A process with too few makes up with zeros."""
        device = self.strategy.device
        counts = [int((example.labels[1:] != IGNORE_INDEX).sum()) for example in examples]
        own, most = self.strategy.group.shard(list(zip(examples, counts, strict=True)))
        for example, count in [*own, (examples[0], 0)][:most]:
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
