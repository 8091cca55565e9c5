"""PyTorch's build of FlashAttention, on sequences of varying length."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from finetune.ops.attention.base import HALF, Backend, Support
from finetune.ops.attention.borders import segment_offsets

# Later versions of PyTorch must be told that heads may be shared, and 2.11 must not.
GROUPED: dict[str, Any] = dict.fromkeys(
    {"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True
)


class Flash(Backend):
    support = Support((8, 0), HALF, head_sizes=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor:
        return segment_offsets(positions, self.problem.shape.most_segments)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor, dropout: float
    ) -> Tensor:
        longest, window = self.problem.shape.longest_example, self.problem.window
        output = varlen_attn(
            query.flatten(0, 1),
            key.flatten(0, 1),
            value.flatten(0, 1),
            layout,
            layout,
            longest,
            longest,
            scale=self.problem.scale,
            window_size=(window - 1 if window else -1, 0),  # to the left, and to the right
            **GROUPED,
        )
        assert isinstance(output, Tensor)
        return output.view(query.shape)
