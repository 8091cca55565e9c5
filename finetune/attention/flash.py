"""PyTorch's build of FlashAttention, on sequences of varying length."""

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from finetune.attention.base import HALF, Backend, Support
from finetune.attention.borders import segment_offsets

CAUSAL = (-1, 0)  # as a window: everything to the left, nothing to the right


class Flash(Backend):
    support = Support((8, 0), HALF, head_sizes=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor:
        return segment_offsets(positions, self.problem.shape.most_segments)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor, dropout: float
    ) -> Tensor:
        longest = self.problem.shape.longest_example
        output = varlen_attn(
            query.flatten(0, 1),
            key.flatten(0, 1),
            value.flatten(0, 1),
            layout,
            layout,
            longest,
            longest,
            scale=self.problem.scale,
            window_size=CAUSAL,
        )
        assert isinstance(output, Tensor)
        return output.view(query.shape)
