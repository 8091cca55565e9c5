"""A family on the fast path: its blocks swapped for fused ones, and a chunked loss."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from finetune.data.batch import Batch, BatchShape
from finetune.models import precision
from finetune.models.block import FusedBlock
from finetune.models.causal_lm import CausalLM, KernelConfig, Part, Rounding
from finetune.models.lora.token_rows import rows_of
from finetune.models.specs.base import BlockModules, normalize
from finetune.ops.attention import AttentionBackend
from finetune.ops.kernels import rope
from finetune.ops.kernels.cross_entropy import HeadLoss, LossOutput, logits_loss
from finetune.ops.kernels.embedding import embed
from finetune.ops.kernels.matmul import linear
from finetune.utils.device import has_triton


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
