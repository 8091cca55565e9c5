"""PyTorch's scaled_dot_product_attention, which picks a kernel by itself."""

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from finetune.ops.attention.base import Backend, Support
from finetune.ops.attention.borders import visible


class Sdpa(Backend):
    support = Support()

    def layout(self, positions: Tensor) -> Tensor | None:
        return visible(positions, self.problem.window) if self.problem.needs_mask else None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor | None, dropout: float
    ) -> Tensor:
        # With a mask or in fp32, shared heads would send PyTorch to its slowest kernel.
        key, value = self.problem.spread(key), self.problem.spread(value)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        output = scaled_dot_product_attention(
            query, key, value, layout, dropout, is_causal=layout is None, scale=self.problem.scale
        )
        return output.transpose(1, 2)
