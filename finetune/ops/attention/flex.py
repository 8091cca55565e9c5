"""FlexAttention, which skips the tiles that a block mask leaves empty."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from finetune.ops.attention.base import Backend, Problem, Support
from finetune.ops.attention.borders import first_visible


class Flex(Backend):
    # PyTorch has no backward pass for it on a CPU.
    support = Support((8, 0), head_sizes=range(16, 257), dropout=False)
    cure = "It needs the compiler, and a GPU with enough shared memory."

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # Uncompiled it holds every score in memory, so it compiles whether or not blocks do.
        self._kernel = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def layout(self, positions: Tensor) -> BlockMask:
        starts = first_visible(positions, self.problem.window)

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= starts[row, query])

        rows, length = positions.shape
        return create_block_mask(visible, rows, None, length, length, positions.device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: BlockMask, dropout: float
    ) -> Tensor:
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        scale, grouped = self.problem.scale, self.problem.group > 1
        output = self._kernel(query, key, value, None, layout, scale, enable_gqa=grouped)
        assert isinstance(output, Tensor)
        return output.transpose(1, 2)
