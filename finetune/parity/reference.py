"""The reference for every number: the transformers model, eager attention, fp32, no packing.

It uses no kernel, loss or module of the fast path. Adapters run through PEFT's own forward pass,
and weights that are stored in fewer bits are upcast while they are needed. A long example runs
through the same code in chunks.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Example
from finetune.distributed import Group, ParallelStrategy
from finetune.distributed.strategy import weight_aliases
from finetune.models.blocks import blocks_of, set_checkpointing
from finetune.models.dropout import without_dropout
from finetune.models.hf_compat import is_tied
from finetune.models.storage import original_bytes
from finetune.models.upcast import Upcaster
from finetune.objectives import Objective, SupervisedObjective
from finetune.objectives.base import LogProbs, example_key, stock_log_prob
from finetune.parity.chunked import chunk_long_examples
from finetune.parity.log_probs import LogProbFollower
from finetune.utils.device import without_tf32

MAX_ORIGINAL_BYTES_READ = 2**37  # in one parity check


class Reference:
    """A copy of a model that is not fused yet. It shares the weights, but not the gradients."""

    def __init__(self, model: PreTrainedModel, objective: Objective | None = None) -> None:
        self.model = copy.deepcopy(model, weight_aliases(model))
        self.objective = objective or SupervisedObjective()
        self._follower: LogProbFollower | None = None
        self.strategy = ParallelStrategy(Group(model.device))
        self.upcaster = Upcaster(model.device)
        self._original_bytes = original_bytes(model)
        # Eager attention would otherwise keep every layer's scores.
        set_checkpointing(self.model, len(blocks_of(model)))
        chunk_long_examples(self.model)

    def share_weights(self, model: PreTrainedModel, strategy: ParallelStrategy) -> None:
        """Follow the weights to where `strategy` placed them. The ranks then split the examples."""
        strategy.share_weights(model, self.model)
        self.strategy = strategy
        self.upcaster = Upcaster(strategy.device)
        self.upcaster.apply(self.model)
        self._original_bytes = strategy.group.all_gather(self._original_bytes)[0]

    @property
    def is_quantized(self) -> bool:
        """True if this run quantized some weights itself, and can compare with their originals."""
        return self._original_bytes > 0

    @contextmanager
    def unquantized(self) -> Iterator[None]:
        """Run the same adapters on the unquantized base weights, which only rank 0 has."""
        strategy, self.strategy = self.strategy, ParallelStrategy(Group(self.strategy.device))
        self.upcaster.uses_originals = True
        try:
            yield
        finally:
            self.strategy, self.upcaster.uses_originals = strategy, False
            self.upcaster.read_experts.cache_clear()

    @contextmanager
    def following(self, follower: LogProbFollower) -> Iterator[None]:
        self._follower = follower
        try:
            yield
        finally:
            self._follower = None

    def quantization_loss_delta(self, examples: Sequence[Example], loss: float) -> float:
        """Return what quantization adds to the loss. `loss` is this reference's, on `examples`.

        Each example reads all the originals, so a large model uses only the first ones. In place of
        a preference loss, in which most of the change cancels, this takes the answers' own.
        """
        count = max(MAX_ORIGINAL_BYTES_READ // self._original_bytes, 1)
        objective = SupervisedObjective() if self.objective.scores_examples else self.objective
        if len(examples) > count or objective is not self.objective:
            examples = examples[:count]
            loss = self.score(examples, objective)

        def unquantized_loss() -> float:
            with self.unquantized():
                return self.score(examples, objective)

        return loss - self.strategy.group.on_main(unquantized_loss)

    @torch.no_grad()
    def score(self, examples: Sequence[Example], objective: Objective | None = None) -> float:
        """Return the loss on `examples`, by default that of the reference's own objective."""
        self.model.eval()
        with without_tf32():
            terms = self._loss_terms(objective or self.objective, examples, torch.float32)
            return self._sum([term.item() for term in terms])

    def differentiate(
        self,
        examples: Sequence[Example],
        grad_scale: float = 1.0,
        into: Mapping[str, Tensor] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[float, dict[str, Tensor]]:
        """Return the loss, and `grad_scale` times its gradient for each parameter name.

        Given `into`, the gradient is added to those tensors and takes no more memory. A `dtype`
        other than fp32 runs under autocast, to show what ordinary mixed precision computes.
        """
        weights = dict(self.model.named_parameters())
        for name, grad in (into or {}).items():
            weights[name].grad = grad
        terms = []
        try:
            with without_dropout(self.model), without_tf32(), self._head_as_own_leaf():
                for term in self._loss_terms(self.objective, examples, dtype):
                    (term * grad_scale).backward()
                    terms.append(term.item())
            grads = {name: w.grad for name, w in weights.items() if w.grad is not None}
            self.strategy.reduce_gradients(grads.values())
            return self._sum(terms), grads
        finally:
            self.model.zero_grad(set_to_none=True)

    @contextmanager
    def _head_as_own_leaf(self) -> Iterator[None]:
        """Have a tied LM head accumulate straight into the embedding's existing `.grad`.

        Autograd would otherwise hold the head's gradient until the embedding's is computed, and sum
        the two in a third tensor.
        """
        head = self.model.get_output_embeddings()
        weight = head.weight
        if not is_tied(self.model) or weight.grad is None or self.strategy.sharded:
            yield
            return
        head.weight = nn.Parameter(weight.detach())
        head.weight.grad = weight.grad
        try:
            yield
        finally:
            head.weight = weight

    def _sum(self, terms: list[float]) -> float:
        return sum(self.strategy.group.all_gather(sum(terms)))

    def _loss_terms(
        self, objective: Objective, examples: Sequence[Example], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        """Yield this rank's terms of the loss, one for each example.

        FSDP needs as many passes on every rank, so a rank with fewer terms adds one of weight 0.
        """
        terms = objective.reference_terms(examples, partial(self._log_probs, dtype=dtype))
        own, passes = self.strategy.group.shard(terms)
        for term, weight in [*((term, 1) for term in own), (terms[0], 0)][:passes]:
            with self._autocast(dtype):
                loss = term(self.model, self.strategy.device)
            yield loss * weight

    @torch.no_grad()
    def _log_probs(self, examples: Sequence[Example], dtype: torch.dtype) -> LogProbs:
        device, group = self.strategy.device, self.strategy.group
        own, passes = group.shard(examples)
        with self._autocast(dtype):
            scores = {
                example_key(example): stock_log_prob(self.model, example, device)[0].item()
                for example in [*own, examples[0]][:passes]
            }
        scores = {key: value for part in group.all_gather(scores) for key, value in part.items()}
        return self._follower.follow(examples, scores) if self._follower else scores

    def _autocast(self, dtype: torch.dtype) -> torch.autocast:
        return torch.autocast(self.strategy.device.type, dtype, enabled=dtype != torch.float32)
