"""The transformer block of the fused decoder, which runs a stock block's modules on our kernels."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from finetune.models.blocks import Block, Checkpointing
from finetune.models.causal_lm import KernelConfig
from finetune.models.dense_mlp import DenseMLP
from finetune.models.experts import experts_of, use_grouped_matmuls
from finetune.models.linear import MatmulConfig, Projection
from finetune.models.specs.base import ModelSpec
from finetune.models.tiling import run_tiled
from finetune.ops.attention import AttentionBackend
from finetune.ops.kernels import rope


class FusedBlock(Block):
    """Replaces a transformers block, and keeps its modules under the same names.

    The matmuls run in the dtypes of the `KernelConfig`, and the residual stream stays fp32. Call it
    outside autocast, because the compiler applies the caller's autocast to the whole backward pass.
    """

    qkv_bias_mask: Tensor

    def __init__(self, hf_block: nn.Module, spec: ModelSpec, qkv_layout: rope.QKVLayout) -> None:
        super().__init__()
        for name, module in hf_block.named_children():
            self.add_module(name, module)
        self.parts = spec.modules_of(hf_block)
        self.spec = spec
        self.parallel_residual = spec.parallel_residual
        self.qkv_layout = qkv_layout
        self.experts = experts_of(hf_block)
        self.checkpoints_itself = not self.experts  # Routing is recorded for whole micro-batches.
        for experts in self.experts:
            use_grouped_matmuls(experts, MatmulConfig(torch.float32))

    def apply_kernels(
        self, kernels: KernelConfig, backend: AttentionBackend, triton_rope: bool
    ) -> None:
        parts, layout = self.parts, self.qkv_layout
        self.backend = backend
        self.split_qkv_rope: rope.SplitQKVRoPE = rope.split_qkv_rope
        self.rotate_qkv = None
        if triton_rope:
            from finetune.ops.kernels import rope_triton

            self.split_qkv_rope = rope_triton.split_qkv_rope
            if hasattr(backend, "attend_qkvpacked"):
                self.rotate_qkv = rope_triton.rotate_qkv
        self.compiled = kernels.compiled
        rates = [module.p for module in self.modules() if isinstance(module, nn.Dropout)]
        self.has_dropout = any([backend.spec.dropout, *rates])
        # The cast weights of all blocks add up to a whole model, which sharded and half-precision
        # weights are meant to avoid. Such blocks cast again in the backward pass.
        has_half_weights = any(weight.dtype != torch.float32 for weight in self.parameters())
        self.keeps_casts = not (kernels.sharded or has_half_weights)
        matmul = MatmulConfig(
            kernels.dtype, kernels.compiled and not self.keeps_casts, kernels.in_place
        )
        attention, mlp = (
            replace(matmul, dtype=dtype, fp8=kernels.fp8 and dtype == torch.bfloat16)
            for dtype in (kernels.attention_dtype, kernels.mlp_dtype)
        )
        self.qkv = Projection(parts.qkv, attention)
        self.out = Projection([parts.attention_out], attention)
        self.dense_mlp = (
            None if self.experts else DenseMLP(parts, self.spec.gated_mlp, mlp, kernels)
        )
        for experts in self.experts:
            experts.matmul = mlp
        # Softmax ignores a constant added to the key dimensions that RoPE does not rotate. This
        # mask over the QKV output is 0 there, so that fp16 blocks can drop the constant.
        qkv_size = (layout.num_heads + 2 * layout.num_kv_heads) * layout.head_dim
        bias_mask = torch.ones(qkv_size, device=kernels.device)
        layout.views(bias_mask)[1][:, layout.rotary_dim :] = 0
        self.register_buffer("qkv_bias_mask", bias_mask, persistent=False)
        self._compiled_call_impl = None
        if kernels.compiled:
            from finetune.models.compiler import inductor

            self.compile(backend=inductor, fullgraph=True, dynamic=False)

    def projections(self) -> tuple[Projection, ...]:
        mlp = self.dense_mlp
        return (self.qkv, self.out, mlp.up, mlp.down) if mlp else (self.qkv, self.out)

    def forward(
        self,
        hidden: Tensor,
        cos_sin: tuple[Tensor, Tensor],
        mask: Any,
        sample: Tensor | None,
        *branches: Tensor,
        checkpointing: Checkpointing | None = None,
    ) -> tuple[Tensor, ...]:
        """Return tensors whose sum is the residual stream, [batch, seq_len, hidden_size].

        `hidden` is fp32, `cos_sin` are [batch, seq_len, rotary_dim / 2], and `mask` is the
        backend's `layout`. An fp16 projection subtracts the mean input of the tokens at the flat
        indices `sample`.

        `branches` are the previous block's attention and MLP outputs, which are not yet added to
        `hidden`. Given them, this block defers its own residual adds likewise, so that the compiler
        fuses those, and the cast of their gradient, into the next block's norm. Without them, it
        returns the residual stream alone.
        """
        if checkpointing is not None:
            return (run_tiled(self, hidden, (cos_sin, mask, sample), checkpointing),)
        hidden = sum(branches, hidden)
        normed = self._input_norms(hidden)
        attn_out = self._residual(0, self._attention(normed[0], cos_sin, mask, sample))
        # Left to itself, the compiler may save this sum, which is twice the size of `attn_out`.
        add = partial(checkpoint, torch.add, use_reentrant=False) if branches else torch.add
        residual = add(hidden, attn_out)
        mlp_norm = self.parts.mlp_norm
        mlp_input = normed[1] if self.parallel_residual else self._norm(mlp_norm, residual)
        mlp_out = self._residual(1, self._mlp(mlp_input, sample))
        if not branches:
            return (residual + mlp_out,)
        # The terms of a sum have one gradient, so the next block need not write it for `attn_out`.
        if self.parallel_residual and attn_out.dtype == mlp_out.dtype:
            return hidden, attn_out.detach(), _SharedGradient.apply(mlp_out, attn_out)
        return _SharedGradient.apply(hidden.detach(), residual), attn_out.detach(), mlp_out

    def attention_half(
        self, hidden: Tensor, cos_sin: tuple[Tensor, Tensor], mask: Any, sample: Tensor | None
    ) -> Tensor:
        """Return what attention adds to the residual stream."""
        normed = self._norm(self.parts.attention_norm, hidden)
        return self._residual(0, self._attention(normed, cos_sin, mask, sample))

    def mlp_half(self, hidden: Tensor, attn_out: Tensor, mean: Tensor | None) -> Tensor:
        """Return a dense block's output for any of its tokens. `mean` comes from `mlp_mean`."""
        assert self.dense_mlp is not None
        residual = hidden + attn_out
        normed = self._norm(self.parts.mlp_norm, hidden if self.parallel_residual else residual)
        return residual + self._residual(1, self.dense_mlp(normed, mean))

    def mlp_mean(self, hidden: Tensor, attn_out: Tensor, sample: Tensor | None) -> Tensor | None:
        """Return the mean input, [hidden_size], that a dense MLP in fp16 subtracts."""
        assert self.dense_mlp is not None
        if sample is None or self.dense_mlp.up.matmul.dtype != torch.float16:
            return None
        inputs = hidden.flatten(0, 1)[sample]
        if not self.parallel_residual:
            inputs = inputs + attn_out.flatten(0, 1)[sample]
        return self._norm(self.parts.mlp_norm, inputs).mean(0)

    def _norm(self, norm: nn.Module, hidden: Tensor) -> Tensor:
        return normalize(norm, hidden, self.spec.zero_centred_norms)

    def _residual(self, sublayer: int, output: Tensor) -> Tensor:
        """Return what is added to the residual stream. Sublayer 0 is attention, and 1 the MLP."""
        norms, dropouts = self.parts.post_norms, self.parts.residual_dropouts
        output = self._norm(norms[sublayer], output) if norms else output
        return dropouts[sublayer](output) if dropouts else output

    def _input_norms(self, hidden: Tensor) -> list[Tensor]:
        """Return the input of attention and, with a parallel residual, also that of the MLP."""
        parts = self.parts
        norms: list[Any] = [parts.attention_norm, parts.mlp_norm][: 1 + self.parallel_residual]
        if not (self.compiled and self.parallel_residual):
            return [self._norm(norm, hidden) for norm in norms]
        # The two LayerNorms differ only in weight and bias, so they share one backward pass.
        standardized = torch.layer_norm(hidden, hidden.shape[-1:], eps=norms[0].eps)
        return [standardized * norm.weight + norm.bias for norm in norms]

    def _attention(
        self, normed: Tensor, cos_sin: tuple[Tensor, Tensor], mask: Any, sample: Tensor | None
    ) -> Tensor:
        parts, layout = self.parts, self.qkv_layout
        qkv = self.qkv(normed, _fp16_mean(normed, sample, self.qkv), self.qkv_bias_mask)
        if self.rotate_qkv:
            backend: Any = self.backend
            rotated = self.rotate_qkv(qkv, *cos_sin, layout)
            return self.out(backend.attend_qkvpacked(rotated, layout, mask).flatten(2))
        if parts.qk_norms:
            *query_key, value = layout.views(qkv)
            query, key = (
                rope.rotate(self._norm(norm, heads), *cos_sin, layout).to(qkv.dtype)
                for norm, heads in zip(parts.qk_norms, query_key, strict=True)
            )
        else:
            query, key, value = self.split_qkv_rope(qkv, *cos_sin, layout)
        dropout = self.backend.spec.dropout if parts.attention.training else 0.0
        sinks = [parts.attention.sinks] if self.spec.sinks else []
        return self.out(self.backend.attend(query, key, value, mask, dropout, *sinks).flatten(2))

    def _mlp(self, normed: Tensor, sample: Tensor | None) -> Tensor:
        if self.dense_mlp is not None:
            return self.dense_mlp(normed, _fp16_mean(normed, sample, self.dense_mlp.up))
        output = self.parts.moe(normed)  # The router gets the fp32 input.
        return output[0] if isinstance(output, tuple) else output


class _SharedGradient(torch.autograd.Function):
    """Returns its first argument, and gives that one's gradient to the second as well."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.dtype = second.dtype
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        [grad] = grads
        return grad, grad if grad.dtype == ctx.dtype else grad.to(ctx.dtype)


def normalize(norm: Any, hidden: Tensor, zero_centred: bool) -> Tensor:
    """Apply a LayerNorm or an RMSNorm in fp32. torch's RMSNorm is faster than transformers'."""
    if isinstance(norm, nn.LayerNorm):
        return norm(hidden)
    if zero_centred:
        return torch.rms_norm(hidden.float(), norm.weight.shape, 1 + norm.weight, norm.eps)
    return torch.rms_norm(hidden.float(), norm.weight.shape, norm.weight, norm.variance_epsilon)


def _fp16_mean(normed: Tensor, sample: Tensor | None, projection: Projection) -> Tensor | None:
    """Return the mean input, [hidden_size], that an fp16 projection subtracts before it casts."""
    if sample is None or projection.matmul.dtype != torch.float16:
        return None
    return normed.detach().flatten(0, 1)[sample].mean(0)
