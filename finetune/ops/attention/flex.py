"""FlexAttention, which compiles a Triton kernel for a block-sparse mask and a soft cap."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from finetune.ops.attention import base
from finetune.ops.attention.base import AttentionBackend, AttentionSpec, BackendSupport
from finetune.ops.attention.block_mask import BLOCK, counts_and_indices, tree_blocks

# Outside compiled blocks, each kind of layer needs a graph for each batch shape, with and without
# gradients. That can be more than the 8 graphs that the compiler allows a function by default.
RECOMPILE_LIMIT = 64


class FlexAttention(AttentionBackend):
    # FlexAttention has no backward pass on a CPU.
    support = BackendSupport((8, 0), head_dims=range(16, 513), dropout=False)
    fix = "It needs the compiler, and a GPU with enough shared memory."

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        # Uncompiled, flex_attention materialises all scores, so compile it even if blocks are not.
        self._compiled = torch.compile(_attend, fullgraph=True, dynamic=False)
        self._tiles = _tiles(spec)

    def layout(self, positions: Tensor) -> BlockMask:
        starts = base.first_visible(positions, self.spec.window)

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return (kv_idx <= q_idx) & (kv_idx >= starts[b, q_idx])

        # `starts` never decreases, so a block's first and last query decide what it sees. The
        # padding keeps a ragged last block from counting as full.
        seq_len = positions.shape[1]
        by_block = pad(starts, (0, -seq_len % BLOCK), value=seq_len).unflatten(1, (-1, BLOCK))
        first, last = by_block[:, None, :, :1], by_block[:, None, :, -1:]
        kv_start = torch.arange(0, seq_len, BLOCK, device=positions.device)
        q_start = kv_start[:, None]
        visible = (kv_start <= q_start) & (kv_start + BLOCK > first)  # [batch, 1, blocks, blocks]
        full = (kv_start < q_start) & (kv_start >= last)
        return _block_mask(visible & ~full, full, mask_mod, seq_len)

    def tree_layout(self, positions: Tensor, ends: Tensor) -> BlockMask:
        window, seq_len = self.spec.window, positions.shape[1]
        # The kernel loads these for every partial block, and compares 32 bits faster.
        positions, ends = positions.int(), ends.int()

        def in_tree(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return (kv_idx <= q_idx) & (q_idx < ends[b, kv_idx])

        def in_window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            assert window is not None
            distance = positions[b, q_idx] - positions[b, kv_idx]
            return in_tree(b, h, q_idx, kv_idx) & (distance < window)

        partial, full = tree_blocks(positions, ends, window)
        return _block_mask(partial, full, in_window if window else in_tree, seq_len)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: BlockMask,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        arguments = q, k, v, sinks, layout, self.spec.scale, self.spec.softcap, self._tiles
        with torch.autocast(q.device.type, enabled=False):
            if torch.compiler.is_compiling():
                return _attend(*arguments)
            with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
                return self._compiled(*arguments)


def _block_mask(partial: Tensor, full: Tensor, mask_mod: Any, seq_len: int) -> BlockMask:
    """Build the mask from the blocks that are partly attended, and those that are fully so."""
    return BlockMask.from_kv_blocks(
        *counts_and_indices(partial),
        *counts_and_indices(full),
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=mask_mod,
        seq_lengths=(seq_len, seq_len),
    )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    tiles: Any,
) -> Tensor:
    def capped(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score * (1 / softcap))

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    result: Any = flex_attention(
        *(q, k, v, capped if softcap else None, mask, scale),
        enable_gqa=q.shape[1] != k.shape[1],
        kernel_options=tiles,
        return_aux=None if sinks is None else AuxRequest(lse=True),
    )
    if sinks is None:
        return result.transpose(1, 2)
    output, aux = result
    kept = (aux.lse - sinks[:, None]).sigmoid()  # the share of the softmax that is not the sink's
    return (output * kept.unsqueeze(-1)).to(v.dtype).transpose(1, 2)


def _tiles(spec: AttentionSpec) -> dict[str, int] | None:
    """Return `kernel_options` for heads whose default tiles exceed an H100's shared memory."""
    if max(spec.head_dim, spec.v_head_dim) <= 256:
        return None
    return {
        **{"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32, "fwd_num_stages": 2, "fwd_num_warps": 8},
        **{f"bwd_BLOCK_{side}": 32 for side in ("M1", "N1", "M2", "N2")},
        **{"bwd_num_stages": 1, "bwd_num_warps": 4},
    }
