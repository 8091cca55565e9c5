"""A NeoX block around the fused rotary kernel and the chosen attention backend."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.kernels.rotary import RotarySplit
from finetune.model.family import Recipe
from finetune.model.linear import project


class FusedBlock(GradientCheckpointingLayer):
    """Stands in for GPTNeoXLayer, with the same modules under the same names.

    Its matmuls run in the recipe's dtypes, and the residual stream is fp32. Call it outside
    autocast: the compiler applies the caller's autocast to the whole backward pass.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        for name, module in stock.named_children():
            self.add_module(name, module)
        self.use_parallel_residual: bool = stock.use_parallel_residual

    def tune(self, recipe: Recipe, split: RotarySplit, turned: int) -> None:
        """`turned`: how many of a head's dimensions rotary turns."""
        self.backend = recipe.backend
        self.mlp_dtype = recipe.mlp_dtype
        self.split = split
        # Kept for the backward pass, the rounded weights of all blocks would be a whole model.
        is_narrow = self.attention.dense.weight.dtype != torch.float32
        self.recast = recipe.compiled and (recipe.sharded or is_narrow)
        # Where a constant in the QKV output matters. In unturned keys, softmax ignores it.
        problem = self.backend.problem
        matters = torch.ones(problem.heads, 3, problem.head_size, device=problem.device)
        matters[:, 1, turned:] = 0
        self.register_buffer("matters", matters.flatten(), persistent=False)
        self._compiled_call_impl = None
        if recipe.compiled:
            self.compile(fullgraph=True, dynamic=False)

    def forward(
        self, hidden: Tensor, tables: tuple[Tensor, Tensor], layout: Any, sample: Tensor | None
    ) -> Tensor:
        """hidden: [rows, length, width]. sample: flat indices of tokens, to centre on."""
        attention, mlp, problem = self.attention, self.mlp, self.backend.problem
        norm, dtype = self.input_layernorm, problem.dtype
        qkv = self._project(hidden, norm, attention.query_key_value, dtype, sample, self.matters)
        parts = self.split(qkv.unflatten(-1, (problem.heads, 3, -1)), *tables)
        dropout = problem.dropout if attention.training else 0.0
        mixed = self.backend.attend(*parts, layout, dropout).flatten(2)
        mixed = project(attention.dense, mixed, dtype, self.recast)
        attended = hidden + self.post_attention_dropout(mixed)

        source = hidden if self.use_parallel_residual else attended
        norm, dtype = self.post_attention_layernorm, self.mlp_dtype
        wide = self._project(source, norm, mlp.dense_h_to_4h, dtype, sample)
        narrow = project(mlp.dense_4h_to_h, mlp.act(wide), dtype, self.recast)
        return attended + self.post_mlp_dropout(narrow)

    def _project(
        self,
        hidden: Tensor,
        norm: nn.Module,
        linear: nn.Module,
        dtype: torch.dtype,
        sample: Tensor | None,
        matters: Tensor | float = 1.0,
    ) -> Tensor:
        mean = None
        if sample is not None and dtype == torch.float16:
            mean = norm(hidden.detach().flatten(0, 1)[sample]).mean(0).detach()
        return project(linear, norm(hidden), dtype, self.recast, mean, matters)
