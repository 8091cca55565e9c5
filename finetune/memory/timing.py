"""Estimate the time of a step and of a parity check, closely enough to rank the plans of a run."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from finetune.memory.estimate import MemoryEstimator
from finetune.memory.settings import MicroBatchPlan
from finetune.models.causal_lm import AttentionLayer
from finetune.ops.attention.backends import MAX_DENSE_MASK_SEQ_LEN

# A micro-batch takes as long as the slower of two: the host, which launches each block's kernels,
# and the GPU, which also reads the weights once. That read is counted as extra tokens.
LAUNCH_S_PER_BLOCK, LORA_LAUNCH_S_PER_BLOCK = 0.003, 0.006
OVERLAP_NORM = 5  # Where the two are equally fast, a micro-batch takes 15% longer than either.
TOKENS_PER_WEIGHT_BYTE = 150
# Trained dense matrices are neither decoded nor stacked first, and their matmuls hide more of it.
TOKENS_PER_TRAINED_DENSE_BYTE = 60
IDLE_S_PER_BLOCK = 0.00005  # The GPU is partly idle as each kernel starts and ends.
# With any block checkpointed, weights are cast for each micro-batch, and residual sums not fused.
CHECKPOINTING_SLOWDOWN = 1.02
MLP_SHARE = 0.7  # of a block's weights, which each tile reads again
DEFAULT_FLOPS = 150e12  # for a GPU whose peak rate is unknown
CPU_FLOPS = 200e9
TYPICAL_MFU = 0.5
# A tree's attention is this much slower a token: its kernel is, and its tokens see more keys.
TREE_SLOWDOWN = 2
HOST_LINK_BYTES_PER_S = 20e9  # in each direction
# The reference's matmuls are this much slower in fp32, and its eager attention twice that.
REFERENCE_SLOWDOWN = 12


def _layer_flops(layer: AttentionLayer, length: int) -> int:
    """Return the forward FLOPs of a layer's attention for each token of an example."""
    return 2 * layer.num_heads * layer.head_dim * min(length, 2 * (layer.window or length))


@dataclass(frozen=True)
class TimeEstimator:
    run: MemoryEstimator
    rows: int  # in a step, on one rank
    peak_flops: float | None

    def step_seconds(self, plan: MicroBatchPlan, cuda_graphs: bool) -> float:
        """Estimate a step's time. A short last micro-batch is padded, so it counts as full."""
        run, dims, recomputed = self.run, self.run.dims, plan.checkpointing
        frozen, tokens = bool(run.config.lora.rank), run.tokens(plan.micro_batch_size)
        calls: float = dims.num_layers + recomputed * plan.tiles
        launch_s = LORA_LAUNCH_S_PER_BLOCK if frozen else LAUNCH_S_PER_BLOCK
        calls += self._teacher_layers / 3  # A forward pass launches a third of a block's kernels.
        host = 0 if cuda_graphs else calls * launch_s

        def matmul_flops(block_params: int) -> float:
            params = dims.num_layers * block_params + dims.lm_head_params
            return (4 if frozen else 6) * params + 2 * recomputed * block_params

        # A token meets only its own experts, but every micro-batch reads all of them.
        attention = self._attention_flops(self._attended(tokens))
        attention *= 3.5 * dims.num_layers + recomputed
        flops = tokens * (matmul_flops(self._active_params) + attention + self._teacher_flops)
        reads = 1 + MLP_SHARE * (plan.tiles - 1) * recomputed / dims.num_layers
        read_tokens = reads * self._tokens_per_read
        device = (flops + read_tokens * matmul_flops(self._block_params)) / self._rate
        device = device * (CHECKPOINTING_SLOWDOWN if recomputed else 1) + calls * IDLE_S_PER_BLOCK
        if "activations" in plan.offload:  # They leave during the forward pass, a third of it all.
            copies = recomputed * run.hidden_bytes(tokens) / HOST_LINK_BYTES_PER_S
            device += max(copies - device / 3, 0)
        # The host and the GPU never overlap fully, so this is a little more than their maximum.
        slower = (host**OVERLAP_NORM + device**OVERLAP_NORM) ** (1 / OVERLAP_NORM)
        passes = self.micro_batches(plan) * slower
        return passes + run.offloaded_optimizer_bytes(plan) / HOST_LINK_BYTES_PER_S

    def micro_batches(self, plan: MicroBatchPlan) -> float:
        """Return how many micro-batches a rank runs in the average step."""
        tree = self.run.tree_size(plan.micro_batch_size)
        return tree.micro_batches if tree else math.ceil(self.rows / plan.micro_batch_size)

    def _attended(self, tokens: int) -> int:
        """Return the sequence length at which to estimate attention's FLOPs for each token.

        It exceeds the longest example where a dense mask or a tree makes attention slower.
        """
        run = self.run
        row = tokens if run.trees else run.seq_len
        is_slow = not run.on_gpu or (run.trees and row > MAX_DENSE_MASK_SEQ_LEN)
        if is_slow and run.quadratic(tokens).shared:  # A dense mask skips no block.
            return 2 * row
        return run.shape.max_seqlen * (TREE_SLOWDOWN if run.trees else 1)

    def reference_seconds(self, tokens: int) -> float:
        """Estimate the time that the reference takes for `tokens` tokens of one row."""
        run, dims = self.run, self.run.dims
        # It runs forward twice and then backward, and for a quantized base forward once more.
        passes = 2 + (1 if run.config.lora.rank else 2) + run.quantized
        matmuls = passes * 2 * (dims.num_layers * self._active_params + dims.lm_head_params)
        attention = self._attention_flops(min(tokens, run.shape.max_seqlen))
        attention *= 2 * (5 + run.quantized) * dims.num_layers
        return (
            REFERENCE_SLOWDOWN * tokens * (matmuls + attention + self._teacher_flops) / self._rate
        )

    @property
    def _teacher_layers(self) -> int:
        return self.run.teacher.dims.num_layers if self.run.teacher else 0

    @cached_property
    def _teacher_flops(self) -> float:
        """Return the FLOPs of a teacher's forward pass for each token, or 0 without one."""
        if not (teacher := self.run.teacher):
            return 0
        dims, length = teacher.dims, teacher.shape.max_seqlen
        params = sum(block.active_params for block in dims.blocks) + dims.lm_head_params
        return 2 * params + sum(_layer_flops(layer, length) for layer in dims.attention_layers)

    def _attention_flops(self, length: int) -> float:
        """Return the forward FLOPs of an average layer for each token of an example."""
        return sum(_layer_flops(layer, length) * share for layer, share in self._attention_shares)

    @cached_property
    def _attention_shares(self) -> list[tuple[AttentionLayer, float]]:
        dims = self.run.dims
        return [(layer, n / dims.num_layers) for layer, n in Counter(dims.attention_layers).items()]

    @cached_property
    def _tokens_per_read(self) -> int:
        is_trained_dense = not (self.run.config.lora.rank or self.run.dims.experts)
        per_byte = TOKENS_PER_TRAINED_DENSE_BYTE if is_trained_dense else TOKENS_PER_WEIGHT_BYTE
        return per_byte * self.run.matrix_dtype.itemsize

    @cached_property
    def _active_params(self) -> int:
        return max((block.active_params for block in self.run.dims.blocks), default=0)

    @cached_property
    def _block_params(self) -> int:
        return self.run.dims.block_params

    @property
    def _rate(self) -> float:
        return TYPICAL_MFU * (self.peak_flops or (DEFAULT_FLOPS if self.run.on_gpu else CPU_FLOPS))
