"""A family on the fast path: its blocks swapped for fused ones, and a chunked loss."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.data.batch import Batch, BatchShape
from finetune.models import precision
from finetune.models.causal_lm import CausalLM, KernelConfig, Part, Rounding
from finetune.models.linear import Matmul, Projection
from finetune.models.lora.token_rows import rows_of
from finetune.models.specs.base import BlockModules, normalize
from finetune.ops.attention import AttentionBackend
from finetune.ops.kernels import rope
from finetune.ops.kernels.cross_entropy import HeadLoss, LossOutput, logits_loss
from finetune.ops.kernels.embedding import embed
from finetune.ops.kernels.matmul import linear
from finetune.ops.kernels.rope import QKVLayout, SplitQKVRoPE, rotate
from finetune.utils.device import has_triton, is_hopper


class FusedCausalLM(CausalLM):
    """A subclass says where its stock model keeps things. The defaults are the usual places."""

    fused = True
    _holds = False

    @abstractmethod
    def parts(self, block: Any) -> BlockModules:
        """Of a stock block, or of the fused one that has its modules."""

    @abstractmethod
    def head_layout(self) -> rope.QKVLayout:
        """Of each block's QKV output."""

    @abstractmethod
    def final_norm(self) -> nn.Module:
        """What comes between the last block and the head."""

    def blocks(self) -> Any:
        return self.model.base_model.layers

    def embed(self, input_ids: Tensor) -> Tensor:
        return embed(self.model.get_input_embeddings(), input_ids, self.kernels.in_place)

    def tables(self, positions: Tensor, afresh: bool) -> tuple[Tensor, ...]:
        """The fp32 cosines and sines for `split_qkv_rope`; if `afresh`, from the config alone."""
        stock = self.model.base_model.rotary_emb  # which honours any rotary scaling
        if afresh:
            stock = type(stock)(self.model.config).to(positions.device)
        tables = stock(positions.new_empty(0, dtype=torch.float32), positions)
        return tuple(table.chunk(2, -1)[0].contiguous() for table in tables)  # each angle once

    def refusals(self) -> dict[str, str]:
        return {}

    def windows(self, shape: BatchShape) -> list[int | None]:
        return list(dict.fromkeys(self._window(block, shape) for block in self.blocks()))

    def centre(self, input_ids: Tensor) -> str:
        return "none, as the keys have no bias that rotary leaves alone"

    def measure_rounding(self, input_ids: Tensor, part: Part) -> Rounding:
        layers = [self.parts(block) for block in self.blocks()]
        return precision.measure_rounding(self.model.base_model, layers, input_ids, part)

    def fuse(self) -> None:
        heads, blocks = self.head_layout(), self.blocks()
        for index, block in enumerate(blocks):
            blocks[index] = FusedBlock(block, self.parts(block), heads)

    def apply_kernels(self, kernels: KernelConfig) -> str:
        self.kernels = kernels
        self.loss = HeadLoss(kernels.dtype, kernels.in_place)
        self._trained = [weight for weight in self.parameters() if weight.requires_grad]
        spec = kernels.backend.spec
        self.backends: dict[int | None, AttentionBackend] = {
            window: kernels.backend
            if window == spec.window
            else type(kernels.backend)(replace(spec, window=window))
            for window in self.windows(spec.shape)
        }
        kind, split = "PyTorch", rope.split_qkv_rope
        first = self.blocks()[0]
        if has_triton(spec.device) and not (kernels.reference_rope or first.parts.head_norms):
            from finetune.ops.kernels.rope_triton import split_qkv_rope

            kind, split = "Triton", split_qkv_rope
        for block in self.blocks():
            block.apply_kernels(kernels, self.backends[self._window(block, spec.shape)], split)
        done = [f"{kind} rotary", f"{kernels.attention} attention"]
        done += [f"a window of {window} tokens" for window in self.backends if window]
        done += ["fused GELU"] if first.gelu_fit else ["fused SwiGLU"] if first.swiglu else []
        return ", ".join([*done, "chunked loss"])

    @contextmanager
    def weights_fixed(self) -> Iterator[None]:
        """Blocks that keep their rounded matrices for the backward pass round them only once."""
        blocks = self.blocks()
        if self.kernels.in_place and torch.is_grad_enabled():
            for weight in self._trained:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
        self._holds = all(b.keeps_rounded and not b.gradient_checkpointing for b in blocks)
        try:
            yield
        finally:
            self._holds = False
            for block in blocks:
                for projection in block.projections():
                    projection.release()

    def forward(self, batch: Batch) -> LossOutput:
        kernels, targets = self.kernels, batch.targets.flatten()
        hidden = self.embed(batch.input_ids)
        if torch.is_grad_enabled():
            hidden.requires_grad_()  # or, after a frozen embedding, block 0 has a graph of its own
        tables = self.tables(batch.positions, kernels.reference_rope)
        layouts = {backend: backend.layout(batch.positions) for backend in self.backends.values()}
        # Training moves the offsets, so blocks in fp16 measure them on each batch.
        sample = batch.sample if kernels.backend.spec.dtype == torch.float16 else None
        for block in self.blocks():
            # Block by block, so that the GPU has work while the host rounds the next.
            for projection in block.projections() if self._holds else ():
                projection.hold(kernels.compiled and kernels.dtype != torch.float32)
            hidden = block(hidden, tables, layouts[block.backend], sample)
        hidden = normalize(self.final_norm(), hidden).flatten(0, 1)
        head = self.model.get_output_embeddings()
        rows = rows_of(head)
        if kernels.reference_loss:
            matrix = head.weight.float().index_copy(0, *rows) if rows else head.weight
            return logits_loss(linear(hidden.to(kernels.dtype), matrix, head.bias), targets)
        return self.loss(hidden, head.weight, head.bias, targets, batch.scored, rows)

    def _window(self, block: nn.Module, shape: BatchShape) -> int | None:
        """One that holds the longest example hides nothing."""
        window = self.parts(block).window
        return window if window and window < shape.max_seqlen else None


class FusedBlock(GradientCheckpointingLayer):
    """Stands in for a stock block, with the same modules under the same names.

    Its matmuls run in the recipe's dtypes, and the residual stream is fp32. Call it outside
    autocast: the compiler applies the caller's autocast to the whole backward pass.
    """

    def __init__(self, stock: nn.Module, parts: BlockModules, heads: QKVLayout) -> None:
        super().__init__()
        for name, module in stock.named_children():
            self.add_module(name, module)
        self.parts = parts
        self.heads = heads

    def apply_kernels(
        self, kernels: KernelConfig, backend: AttentionBackend, split: SplitQKVRoPE
    ) -> None:
        parts, spec = self.parts, backend.spec
        self.backend = backend
        self.split = split
        self.compiled = kernels.compiled
        # Kept for the backward pass, the rounded weights of all blocks would be a whole model.
        is_narrow = any(weight.dtype != torch.float32 for weight in self.parameters())
        self.keeps_rounded = not (kernels.sharded or is_narrow)
        usual = Matmul(kernels.dtype, kernels.compiled and not self.keeps_rounded, kernels.in_place)
        attention, mlp = (
            replace(usual, dtype=dtype, fp8=kernels.fp8 and dtype == torch.bfloat16)
            for dtype in (spec.dtype, kernels.mlp_dtype)
        )
        self.qkv, self.out = Projection(parts.qkv, attention), Projection([parts.out], attention)
        self.up, self.down = Projection(parts.up, mlp), Projection([parts.down], mlp)
        self.gelu_fit = self._fit_for_gelu_kernel(spec.device)
        is_swiglu = len(parts.up) == 2 and isinstance(parts.activation, SiLUActivation)
        self.swiglu = None
        if is_swiglu and kernels.compiled and has_triton(spec.device):
            from finetune.ops.kernels.swiglu_triton import swiglu

            self.swiglu = swiglu
        # Where a constant in the QKV output matters. In unturned keys, softmax ignores it.
        heads = self.heads
        matters = torch.ones(
            (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim, device=spec.device
        )
        heads.views(matters)[1][:, heads.rotary_dim :] = 0
        self.register_buffer("matters", matters, persistent=False)
        self._compiled_call_impl = None
        if kernels.compiled:
            self.compile(fullgraph=True, dynamic=False)

    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out, self.up, self.down

    def forward(
        self, hidden: Tensor, tables: tuple[Tensor, Tensor], layout: Any, sample: Tensor | None
    ) -> Tensor:
        """hidden: [rows, length, width]. sample: flat indices of tokens, to centre on."""
        parts = self.parts
        normed = self._normalized(hidden)
        mixed = self._attend(normed[0], tables, layout, sample)
        attended = hidden + (parts.dropouts[0](mixed) if parts.dropouts else mixed)
        source = normed[1] if parts.parallel else normalize(parts.mlp_norm, attended)
        narrow = self._mlp(source, sample)
        return attended + (parts.dropouts[1](narrow) if parts.dropouts else narrow)

    def _normalized(self, hidden: Tensor) -> list[Tensor]:
        """For attention, and in a parallel block for the MLP too."""
        parts = self.parts
        norms: list[Any] = [parts.attention_norm, parts.mlp_norm][: 1 + parts.parallel]
        if not (self.compiled and parts.parallel):
            return [normalize(norm, hidden) for norm in norms]
        # They differ only in their gains and shifts, so one backward pass serves both.
        unit = torch.layer_norm(hidden, hidden.shape[-1:], eps=norms[0].eps)
        return [unit * norm.weight + norm.bias for norm in norms]

    def _attend(
        self, normed: Tensor, tables: tuple[Tensor, Tensor], layout: Any, sample: Tensor | None
    ) -> Tensor:
        parts, heads = self.parts, self.heads
        qkv = self.qkv(normed, _mean(normed, sample, self.qkv), self.matters)
        if parts.head_norms:
            *unturned, value = heads.views(qkv)
            query, key = (
                rotate(normalize(norm, part), *tables, heads).to(qkv.dtype)
                for norm, part in zip(parts.head_norms, unturned, strict=True)
            )
        else:
            query, key, value = self.split(qkv, *tables, heads)
        dropout = self.backend.spec.dropout if parts.attention.training else 0.0
        return self.out(self.backend.attend(query, key, value, layout, dropout).flatten(2))

    def _mlp(self, normed: Tensor, sample: Tensor | None) -> Tensor:
        mean = _mean(normed, sample, self.up)
        if self.gelu_fit:
            return self._gelu_mlp(normed.flatten(0, 1), mean, self.gelu_fit).view(normed.shape)
        wide = self.up(normed, mean)
        if self.swiglu:
            down = self.down.first_of_adapters()
            after, *low = self.swiglu(wide, down)
            return self.down(after) if down is None else self.down.adapted(after, down, *low)
        if self.compiled and not self.down.is_trained:
            # Only an adapter's small matrix needs the activations again.
            return checkpoint(self._narrowed, wide, use_reentrant=False)
        return self._narrowed(wide)

    def _narrowed(self, wide: Tensor) -> Tensor:
        if len(self.parts.up) == 1:
            return self.down(self.parts.activation(wide))
        gate, gated = wide.chunk(2, -1)
        return self.down(self.parts.activation(gate) * gated)

    def _gelu_mlp(self, normed: Tensor, mean: Tensor | None, fit: list[float]) -> Tensor:
        from finetune.ops.kernels.gelu_triton import gelu_down, gelu_up

        up, down = self.up, self.down
        inputs, up_bias, down_bias = up.rounded(normed, mean), up.bias(mean), down.bias()
        assert up_bias is not None and down_bias is not None
        if up.matmul.fp8:
            from finetune.ops.kernels.fp8 import fp8_gelu_mlp

            return fp8_gelu_mlp(inputs, up.in_fp8(up_bias), down.in_fp8(down_bias), fit)
        slopes, after = gelu_up(inputs, up.matrix(), up_bias, fit)
        slopes = up.with_gradients(slopes, inputs)  # they stand for this layer's outputs
        outputs = gelu_down(slopes, after, up_bias, down.matrix(), down_bias)
        return down.with_gradients(outputs, after)

    def _fit_for_gelu_kernel(self, device: torch.device) -> list[float] | None:
        up, matmul = self.up, self.up.matmul
        has_kernel = has_triton(device) if matmul.fp8 else is_hopper(device)
        is_trained = up.is_trained and self.down.is_trained
        if not (has_kernel and self.compiled and is_trained and len(up.bases) == 1):
            return None
        from finetune.ops.kernels.gelu_triton import ALIGNMENT, EXACT, TANH

        if matmul.dtype == torch.float32 or up.bases[0].bias is None:
            return None
        if any(side % ALIGNMENT for side in up.bases[0].weight.shape):
            return None
        fits = {GELUActivation: EXACT, GELUTanh: TANH, NewGELUActivation: TANH}
        return fits.get(type(self.parts.activation))


def _mean(normed: Tensor, sample: Tensor | None, reader: Projection) -> Tensor | None:
    """What is taken out of the input of a projection in fp16."""
    if sample is None or reader.matmul.dtype != torch.float16:
        return None
    return normed.detach().flatten(0, 1)[sample].mean(0)
