"""cuDNN's fused attention: causal, and with an additive mask for packed rows or a window.

Its own form for packed rows is not used: PyTorch 2.11 takes the head size for the longest example
when it sizes the backward pass's workspace, which the kernel then overruns.
"""

import torch
from torch import Tensor

from finetune.ops.attention.base import HALF, Backend, Support
from finetune.ops.attention.borders import visible


class Cudnn(Backend):
    support = Support((8, 0), HALF, head_sizes=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor | None:
        if not self.problem.needs_mask:
            return None
        # Finite, so that a tile with nothing visible gives no NaN, and far enough from the
        # fp32 limit for the kernel to scale it.
        hidden = max(-1e30, torch.finfo(self.problem.dtype).min)
        mask = visible(positions, self.problem.window)
        return torch.full_like(mask, hidden, dtype=self.problem.dtype).masked_fill_(mask, 0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor | None, dropout: float
    ) -> Tensor:
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        # The operator itself is called. A choice made through sdpa_kernel() is not part of the
        # compile cache's key, so a cached block could run another kernel.
        output = torch.ops.aten._scaled_dot_product_cudnn_attention(
            query, key, value, layout, True, is_causal=True, scale=self.problem.scale
        )[0]
        return output.transpose(1, 2)
