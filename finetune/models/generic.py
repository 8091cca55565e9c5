"""The fast path of a model that has no `ModelSpec`: its own blocks, on our kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Batch
from finetune.models.attention import BoundBackend, use_backends
from finetune.models.blocks import blocks_of
from finetune.models.causal_lm import AttentionLayer, KernelConfig
from finetune.models.hf_compat import Conv1D, set_attention
from finetune.models.hf_model import HFCausalLM
from finetune.models.linear import MatmulConfig
from finetune.models.linear_attention import LinearAttention
from finetune.models.lm_head import IdentityLMHead
from finetune.models.specs import block_arguments
from finetune.models.survey import Survey


class GenericCausalLM(HFCausalLM):
    """Runs the model's own forward pass under autocast, up to its lm_head.

    Its linear layers, experts and Gated DeltaNet layers are replaced, and so are its attention and
    its loss as far as the `Survey` allows. Each block is compiled on its own.
    """

    compiles = True

    def __init__(self, model: PreTrainedModel, survey: Survey) -> None:
        super().__init__(model)
        self.survey = survey
        self._linear_attention = LinearAttention(model)
        self._block_arguments: dict[str, Any] = {}

    def _declared_attention(self) -> list[AttentionLayer]:
        return list(self.survey.attention.values()) or super()._declared_attention()

    @property
    def own_attention(self) -> bool:
        return not self.survey.attention

    @property
    def runs_trees(self) -> bool:
        return self.survey.runs_trees

    @property
    def chunked_loss(self) -> bool:
        return self.survey.logit_transform is not None

    def _replace_modules(self) -> None:
        self._in_blocks = {m for block in blocks_of(self.model) for m in block.modules()}
        super()._replace_modules()
        self._linear_attention.fuse()

    def _takes_our_matmul(self, module: nn.Module, weight: Any) -> bool:
        return module in self._in_blocks or weight.dtype != torch.float32

    def apply_kernels(self, kernels: KernelConfig) -> str:
        self._set_kernels(kernels)
        recast = kernels.compiled and kernels.sharded  # The casts would add up to a whole model.
        matmul = MatmulConfig(kernels.dtype, recast, kernels.in_place)
        for module in (*self._linears, *self._experts):
            is_view = isinstance(module, Conv1D)  # Its matrix is transposed, and has no `.grad`.
            module.matmul = replace(matmul, in_place=False) if is_view else matmul
        delta_rule = self._linear_attention.apply_kernels(
            kernels.shape, kernels.dtype, kernels.device, plain=kernels.attention == "eager"
        )
        applied = ["the model's own blocks", *self._apply_attention(), delta_rule]
        applied += ["grouped experts" * bool(self._experts), self._apply_loss()]
        self._compile_blocks()
        for block in blocks_of(self.model) if kernels.compiled else ():
            compiled = block._compiled_call_impl
            block._compiled_call_impl = partial(_call_block, compiled, self._block_arguments)
        return ", ".join(filter(None, applied))

    def _apply_attention(self) -> list[str]:
        kernels = self.kernels
        self._bound = [
            BoundBackend(backend) for backend in kernels.backends if not self.own_attention
        ]
        if self.own_attention:
            set_attention(self.model, kernels.attention)
            return [f"its own {kernels.attention} attention"]
        bound = {each.backend: each for each in self._bound}
        layers = zip(self.survey.attention, self.attention_layers, strict=True)
        use_backends(
            self.model, {path: bound[kernels.backend_for(layer)] for path, layer in layers}
        )
        return kernels.describe_attention()

    def _apply_loss(self) -> str:
        if (transform := self.survey.logit_transform) is None:
            self.lm_head = IdentityLMHead()
            return "whole logits"
        self.lm_head = self._make_lm_head(transform)
        return "chunked loss"

    @contextmanager
    def weights_fixed(self) -> Iterator[None]:
        try:
            with super().weights_fixed():
                yield
        finally:
            self._block_arguments.clear()  # They may hold a recomputed block's activations.

    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the lm_head's input, or without the chunked loss, the model's logits."""
        for bound in self._bound:
            bound.layout = bound.backend.layout_of(batch)
        self._linear_attention.start(batch.positions)
        self._block_arguments.update(block_arguments(self.model.config))
        if not self.chunked_loss:
            return self._logits(batch)
        with self.model.get_output_embeddings().register_forward_pre_hook(_stop_at_head):
            try:
                self._logits(batch)
            except _ReachedHead as reached:
                return reached.args[0].flatten(0, 1)
        raise AssertionError("the survey saw the model call its lm_head")


class _ReachedHead(Exception):
    """Ends the model's forward pass before any logit exists, and carries the lm_head's input."""


def _stop_at_head(_: nn.Module, inputs: tuple[Tensor]) -> None:
    raise _ReachedHead(inputs[0])


def _call_block(
    compiled: Any, replaced: dict[str, Any], hidden: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a compiled block with the `replaced` keyword arguments."""
    if torch.is_grad_enabled() and not hidden.requires_grad:
        # After a frozen embedding, block 0 would otherwise compile a graph of its own.
        hidden = hidden.detach().requires_grad_().clone()  # A block may change its input in place.
    return compiled(hidden, *args, **kwargs | replaced)
