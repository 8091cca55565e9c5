"""Find the blocks of an attention mask that a block-sparse kernel may skip or leave unmasked."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 128  # tokens on each side of a block of the mask


def tree_blocks(positions: Tensor, ends: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """Return the blocks of a tree's mask that are partly attended, and those that are fully so.

    Both are boolean, [batch, 1, query blocks, key blocks]. A ragged last block is never full.
    """
    seq_len = positions.shape[1]

    def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each block's least and greatest value, [batch, 1, 1, blocks]."""
        blocks = pad(values, (0, -seq_len % BLOCK)).unflatten(1, (-1, BLOCK))[:, None, None]
        return blocks.amin(-1), blocks.amax(-1)

    first_end, last_end = extremes(ends)
    kv_start = torch.arange(0, seq_len, BLOCK, device=positions.device)
    q_start = kv_start[:, None]
    visible = (kv_start <= q_start) & (q_start < last_end)
    full = (kv_start < q_start) & (q_start + BLOCK <= first_end)
    if window:
        lowest, highest = extremes(positions)
        visible &= lowest.mT - highest < window
        full &= highest.mT - lowest < window
    return visible & ~full, full


def counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many blocks of each row are set, and the row's indices with those first."""
    indices = blocks.int().argsort(dim=-1, descending=True, stable=True)
    counts = blocks.sum(-1, dtype=torch.int32)
    return counts, indices.to(torch.int32, memory_format=torch.contiguous_format)
