"""Estimate what a forward and backward pass needs beside the weights and their state, in bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from finetune.memory.dims import BlockDims, ExpertDims
from finetune.memory.settings import FP8, FP32, HALF, INDEX, MicroBatchPlan, RunSettings
from finetune.models.linear import RANK_MULTIPLE
from finetune.ops.kernels.cross_entropy import (
    GPU_CHUNK,
    LogitTransform,
    chunk_tokens,
    copies_head,
    kernel_chunk,
)
from finetune.ops.kernels.grouped import experts_decoded_at_once
from finetune.utils.device import dtype_of

# A block's backward pass overlaps the next block's all-gather and the last one's reduce-scatter.
FSDP_BLOCKS_IN_FLIGHT = 3


class _Bytes(NamedTuple):
    per_token: float
    fixed: float  # copies and gradients of weights

    def of(self, tokens: int) -> float:
        return tokens * self.per_token + self.fixed


class _BlockBytes(NamedTuple):
    saved: _Bytes
    phases: tuple[_Bytes, ...]  # what each phase of the backward pass needs on top of that

    def of(self, tokens: int) -> tuple[float, float]:
        """Return what the block saves, and its peak in the backward pass."""
        saved = self.saved.of(tokens)
        return saved, saved + max(phase.of(tokens) for phase in self.phases)


@dataclass(frozen=True)
class ActivationEstimator:
    run: RunSettings

    def peak(self, plan: MicroBatchPlan) -> float:
        """Return the highest peak: in the loss, a block's backward pass or the embedding's."""
        dims, tokens = self.run.dims, plan.micro_batch_size * self.run.seq_len
        hidden, backward = self.run.hidden_bytes(tokens), 0.0
        saved = tokens * self.run.outside_bytes
        sizes = {block: block.of(tokens) for block in set(self._block_bytes(tokens))}
        for index, block in enumerate(self._block_bytes(tokens)):
            own, peak = sizes[block]
            if index < plan.checkpointing:  # Such a block saves only its input.
                saved += hidden * (not self.run.config.memory.offloads("activations"))
            backward = max(backward, saved + peak)
            saved += own * (index >= plan.checkpointing)
        grad_size = FP32 if self.run.lora_params else self.run.matrix_dtype.itemsize
        embedding = grad_size * dims.max_table_params * self.run.trains("embedding")
        if self.run.strategy == "fsdp":
            backward += FP32 * (FSDP_BLOCKS_IN_FLIGHT * dims.block_params + dims.lm_head_params)
            embedding = 2 * FP32 * dims.non_block_params  # gradients, and reduce-scatter's buffer
        return max(saved + self._loss_bytes(tokens), backward, embedding + 2 * hidden)

    @cached_property
    def _block_bytes(self) -> Callable[[int], list[_BlockBytes]]:
        return cache(self._measure_blocks)

    def _measure_blocks(self, tokens: int) -> list[_BlockBytes]:
        """Return each layer's memory, by a trace if there is one, and else by formula."""
        dims, element = self.run.dims, self.run.element_size
        blocks = dims.blocks or (BlockDims(0, ()),) * dims.num_layers
        if not (trace := self.run.trace):
            per_inner = element * ((1 if self.run.compiled else 2) + 2 * dims.gated_mlp)
            dense = self._dense_saved_bytes(), per_inner * dims.intermediate_size
            return [self._add_to_block(block, tokens, *dense) for block in blocks]
        sizes, traced = [], trace.compiled if self.run.compiled else trace.eager
        for block, (saved, largest) in zip(blocks, traced, strict=True):
            if (
                dims.fused
                and self.run.compiled
                and not (self.run.trains("linears") or block.experts)
            ):
                saved -= element * dims.intermediate_size  # The activation function is recomputed.
            # The backward pass of a gated MLP has the gradients of three such tensors.
            temporary = (3 if self.run.compiled else 4) * largest
            sizes.append(self._add_to_block(block, tokens, saved, temporary))
        return sizes

    def _add_to_block(
        self, block: BlockDims, tokens: int, saved: float, temporary: float
    ) -> _BlockBytes:
        """Complete a block's bytes per token with its experts, options and copies of weights."""
        dims, element = self.run.dims, self.run.element_size
        if (
            self.run.lora_params and self.run.config.lora.dropout
        ):  # An adapter saves its input and a mask.
            saved += (element + 1) * dims.lora_in_features // dims.num_layers
        if self.run.lora_params and self.run.trace:  # Each adapter saves its input times lora_A.
            rank = self.run.config.lora.rank + -self.run.config.lora.rank % RANK_MULTIPLE
            saved += element * rank * dims.lora_layers / dims.num_layers
        if self.run.config.attention.backend == "eager" and not (
            self.run.trace and dims.own_attention
        ):
            saved += (FP32 + HALF) * dims.num_heads * self.run.seq_len
        casts: float = HALF * block.params * self.run.saves_casts
        casts += HALF * (element == HALF) * dims.extra.linear_params // dims.num_layers
        if self.run.lora_params:
            weights = (element + FP32 * self.run.trains("linears")) * dims.max_linear_params
        else:
            weights = self.run.matrix_dtype.itemsize * block.dense_params
        phases = [_Bytes(temporary, weights)]
        for experts in block.experts:
            its_saved, its_phases = self._expert_bytes(experts, tokens)
            saved, casts = saved + its_saved.per_token, casts + its_saved.fixed
            phases += its_phases
        residual = 2 * self.run.hidden_bytes(1)  # the gradients of the block's output and input
        return _BlockBytes(_Bytes(saved, casts), tuple(_Bytes(residual + a, b) for a, b in phases))

    def _expert_bytes(self, experts: ExpertDims, tokens: int) -> _BlockBytes:
        """Return what one layer's experts need, besides their input. A token has top_k rows."""
        trained, hidden = self.run.trains("experts"), experts.hidden_size
        is_stock = (
            not self.run.dims.fast
            and self.run.matrix_dtype == torch.float32
            and not self.run.quantized
        )
        element = FP32 if is_stock else self.run.element_size
        wide = FP32 if experts.adapted else element  # An adapter's output is added in fp32.
        up, inner, learns = (
            wide * experts.up_size,
            element * experts.inner_size,
            trained or experts.adapted,
        )
        # Uncompiled, the routing weights' gradient also keeps the activation function's output.
        row = up if self.run.compiled else wide * (experts.activation_size + experts.inner_size)
        row += inner * learns + 4 * INDEX
        if is_stock:  # transformers saves each row's input and output.
            row += 2 * FP32 * hidden
        router = FP32 * hidden * self.run.trains("linears")  # It saves its input in fp32.

        casts = gradients = 0
        if experts.adapted:
            features = experts.num_experts * (2 * hidden + experts.up_size + experts.inner_size)
            casts = HALF * self.run.config.lora.rank * features * (element == HALF)
            gradients = FP32 * self.run.config.lora.rank * features
        elif trained and self.run.lora_params:
            casts = HALF * experts.params * (element == HALF)
        if trained and (is_stock or self.run.strategy != "single"):  # Else they are added in place.
            gradients += (
                FP32 if self.run.lora_params else self.run.matrix_dtype.itemsize
            ) * experts.params
        # Each matmul in turn decodes or casts its matrices, or forms their gradient.
        is_copied = (
            trained or self.run.quantized or self.run.matrix_dtype != dtype_of(self.run.precision)
        )

        def copy_bytes(size: int) -> int:
            count = total = experts.num_experts
            if self.run.quantized and not trained:
                count = experts_decoded_at_once(total, size, tokens * experts.top_k)
            return element * is_copied * size * count // total

        up_copy, down_copy = map(
            copy_bytes, (experts.up_params, experts.params - experts.up_params)
        )
        phases = [
            (element * hidden + inner, down_copy),  # the down projection
            (inner + up * (1 if self.run.compiled else 2), 0),  # the activation function
            # The up projection's output has been freed, and its gradient takes its place.
            (element * hidden * (1 + learns), up_copy),
        ]
        return _BlockBytes(
            _Bytes(experts.top_k * row + router, casts),
            tuple(_Bytes(experts.top_k * size, fixed + gradients) for size, fixed in phases),
        )

    def _dense_saved_bytes(self) -> float:
        """Return what a dense block saves for each token."""
        dims, element, fp8 = self.run.dims, self.run.element_size, self.run.precision == "fp8"
        # Queries, keys, values and attention's output. transformers repeats the KV heads for GQA.
        per_token = 2 * element * (dims.q_size + (dims.kv_size if dims.fused else dims.q_size))
        if dims.fused and self.run.compiled:
            matmul_input = FP8 if fp8 else element  # as saved for the weight's gradient
            per_token += FP8 * dims.q_size * fp8
            # The block's input, attention's result if the MLP reads it, and the norms' outputs.
            per_hidden = FP32 + element * (not dims.parallel_residual) + 2 * matmul_input
            # The activation function's inputs, and its output if the next matrix is trained.
            per_inner = element * (1 + dims.gated_mlp) + matmul_input * self.run.trains("linears")
        else:
            per_hidden = FP32 * (1 if dims.parallel_residual else 2) + 2 * element
            if not dims.fused:
                # Each matmul saves its own copy of its input, and a trained RMSNorm an fp32 one.
                rms_norms = 2 * FP32 * (dims.gated_mlp and self.run.trains("norms"))
                per_hidden = 2 * FP32 + 4 * element + rms_norms
            per_inner = element * (4 if dims.gated_mlp else 2)
        return per_token + per_hidden * dims.hidden_size + per_inner * dims.intermediate_size

    def _loss_bytes(self, tokens: int) -> float:
        """Return the peak of the LM head and loss. Only the chunked loss avoids full logits."""
        dims, element, hidden = self.run.dims, self.run.element_size, self.run.hidden_bytes(tokens)
        head_copy = HALF * dims.lm_head_params * (element == HALF)
        head_grad = FP32 * dims.lm_head_params
        trained = self.run.trains("lm_head")
        max_logits = kernel_chunk(dims.lm_head_params * trained) if dims.chunked_loss else GPU_CHUNK
        chunk = dims.vocab_size * chunk_tokens(tokens, dims.vocab_size, max_logits)
        is_extra = dims.extra.includes["lm_head"]
        if not dims.chunked_loss:
            is_fp32 = is_extra if self.run.lora_params else self.run.matrix_dtype == torch.float32
            head = head_copy * is_fp32 + head_grad * is_extra
            logits = element * tokens * dims.vocab_size
            return 2.5 * hidden + head + max(2 * logits + 10 * chunk, 3 * logits)
        chunk_bytes = chunk * (element + (FP32 + element) * dims.hidden_size / dims.vocab_size)
        stored = torch.float32 if is_extra else self.run.matrix_dtype
        dtype, transform = dtype_of(self.run.precision), LogitTransform(softcap=dims.logit_softcap)
        if dims.extra.token_row_params:  # They are written into a copy of the head, even in fp32.
            head_copy = element * dims.lm_head_params
        elif not copies_head(dims.lm_head_params, stored, trained, dtype, transform):
            head_copy = 0
        return 3 * hidden + head_copy + chunk_bytes + head_grad * trained
