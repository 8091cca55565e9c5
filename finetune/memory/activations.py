"""Estimate what a forward and backward pass needs beside the weights and their state, in bytes."""

from functools import cache, partial

import torch

from finetune.memory.block_bytes import block_bytes, tiled_peak
from finetune.memory.exchanged import UnshardedBytes
from finetune.memory.settings import FP32, HALF, MicroBatchPlan, RunSettings
from finetune.memory.teacher import TeacherEstimator
from finetune.ops.kernels.cross_entropy import (
    GPU_CHUNK,
    LogitTransform,
    chunk_tokens,
    copies_head,
    kernel_chunk,
)
from finetune.ops.kernels.divergence import kernel_chunk_tokens
from finetune.utils.device import dtype_of


class ActivationEstimator:
    """Caches what depends only on the micro-batch size, as the planner asks about many plans."""

    def __init__(self, run: RunSettings, teacher: TeacherEstimator | None = None) -> None:
        self._run, self._teacher = run, teacher
        self._blocks = cache(partial(block_bytes, run))
        self._tiled_peak = cache(partial(tiled_peak, run))
        self._loss = cache(partial(_loss_bytes, run, teacher))

    def peak(self, plan: MicroBatchPlan) -> float:
        """Return the highest peak: in the loss, a block's backward pass or the embedding's.

        A teacher runs before all of those, and is done with its activations by then.
        """
        run, dims = self._run, self._run.dims
        tokens, offloads = run.tokens(plan.micro_batch_size), "activations" in plan.offload
        hidden, backward = run.hidden_bytes(tokens), 0.0
        saved = tokens * (run.outside_bytes + run.quadratic(tokens).shared)
        for index, (own, peak) in enumerate(self._blocks(tokens)):
            if index < plan.checkpointing:
                if dims.is_tiled(index):
                    peak = self._tiled_peak(tokens, plan.tiles)
                # Such a block saves only its input. Of offloaded inputs, one is on its way.
                own = hidden * (not offloads or index == 0)
            backward = max(backward, saved + peak)
            saved += own
        grad_size = FP32 if run.lora_params else run.matrix_dtype.itemsize
        embedding = grad_size * dims.max_table_params * run.trains("embedding")
        peaks = saved + self._loss(tokens), backward, embedding + 2 * hidden
        peak = _peak_with_fsdp(run, saved, *peaks) if run.strategy == "fsdp" else max(peaks)
        return max(peak, self._teacher.forward_peak(tokens)) if self._teacher else peak


def _peak_with_fsdp(
    run: RunSettings, saved: float, loss: float, backward: float, embedding: float
) -> float:
    """Add FSDP2's buffers to each phase's peak, and return the highest.

    `saved` is what the blocks keep for the backward pass. The other arguments are the peaks,
    without FSDP, of the loss, a block's backward pass and the embedding's.

    An all-gather's buffer lives beside the weights that are copied out of it, until the next unit
    has its own. A reduce-scatter's buffer lives until the next one starts.
    """
    sizes, trains_head = UnshardedBytes(run), run.trains("lm_head")
    head_gradient = sizes.head * trains_head
    forward = saved + 3 * sizes.block
    backward += 2 * sizes.block + sizes.block_gradient
    if sizes.gathers_embeddings_separately:
        loss = max(loss, saved + sizes.block) + 2 * sizes.head
        reduce_scatter = head_gradient * (1 + 1 / run.shards)
        backward += max(reduce_scatter - sizes.block_gradient, 0)
        embedding += (sizes.head * (1 + 1 / run.shards)) * run.trains("embedding")
    else:
        backward += head_gradient
        trained = sizes.others * (trains_head or run.trains("embedding"))
        embedding = max(embedding + head_gradient, trained * (2 + 1 / run.shards), sizes.others)
    return max(forward, loss, backward, embedding)


def _loss_bytes(run: RunSettings, teacher: TeacherEstimator | None, tokens: int) -> float:
    """Return the peak of the LM head and loss. Only the chunked loss avoids full logits."""
    dims, element, hidden = run.dims, run.element_size, run.hidden_bytes(tokens)
    head_grad = FP32 * dims.lm_head_params
    trained = run.trains("lm_head")
    max_logits = kernel_chunk(dims.lm_head_params * trained) if dims.chunked_loss else GPU_CHUNK
    chunk = dims.vocab_size * chunk_tokens(tokens, dims.vocab_size, max_logits)
    is_extra = dims.extra.includes["lm_head"]
    of_teacher = teacher.states_bytes(tokens) + teacher.head_copy_bytes if teacher else 0
    if not dims.chunked_loss:
        is_fp32 = is_extra if run.lora_params else run.matrix_dtype == torch.float32
        head = HALF * dims.lm_head_params * (is_fp32 and element == HALF) + head_grad * is_extra
        logits = element * tokens * dims.vocab_size
        of_teacher += logits * bool(teacher)  # The scored tokens' logits are copied.
        return 2.5 * hidden + head + of_teacher + max(2 * logits + 10 * chunk, 3 * logits)
    chunk_bytes = chunk * (element + (FP32 + element) * dims.hidden_size / dims.vocab_size)
    if teacher:  # Both models' logits are fp32, and the gradient has a buffer of its own.
        size = kernel_chunk_tokens(tokens, dims.vocab_size, dims.lm_head_params * trained)
        per_token = (FP32 + element) * dims.vocab_size + FP32 * teacher.dims.vocab_size
        chunk_bytes = of_teacher + size * (per_token + element * dims.hidden_size)
    stored = torch.float32 if is_extra else run.matrix_dtype
    dtype, transform = dtype_of(run.precision), LogitTransform(softcap=dims.logit_softcap)
    is_copied = copies_head(dims.lm_head_params, stored, trained, dtype, transform)
    # Single tokens' rows are written into a copy of the head.
    head_copy = element * dims.lm_head_params * (is_copied or bool(dims.extra.token_row_params))
    return 3 * hidden + head_copy + chunk_bytes + head_grad * trained
