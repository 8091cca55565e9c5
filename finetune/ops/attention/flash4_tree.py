"""The mask of a prefix tree, in the form that FlashAttention-4's block-sparse kernels take."""

from typing import Any

import cutlass
from cutlass import cute
from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
from flash_attn.cute.utils import scalar_to_ssa
from torch import Tensor

from finetune.ops.attention.block_mask import BLOCK


def tree_options(layout: list[Tensor], backward: bool) -> dict[str, Any]:
    """Return the kernel's arguments for a layout that `Flash4Attention.tree_layout` built."""
    blocks, by_token = layout[4:8] if backward else layout[:4], layout[8:]
    return {
        "mask_mod": _in_tree if len(by_token) == 1 else _in_window,
        "aux_tensors": by_token,
        "block_sparse_tensors": BlockSparseTensorsTorch(*blocks, block_size=(BLOCK, BLOCK)),
    }


@cute.jit
def _in_tree(batch: Any, head: Any, q_idx: Any, kv_idx: Any, lengths: Any, tensors: Any) -> Any:
    ends = scalar_to_ssa(tensors[0][kv_idx[0]], cutlass.Int32)
    return (kv_idx <= q_idx) & (q_idx < ends)


@cute.jit
def _in_window(batch: Any, head: Any, q_idx: Any, kv_idx: Any, lengths: Any, tensors: Any) -> Any:
    ends = scalar_to_ssa(tensors[0][kv_idx[0]], cutlass.Int32)
    positions = scalar_to_ssa(tensors[1][kv_idx[0]], cutlass.Int32)
    first_positions = scalar_to_ssa(tensors[2][q_idx[0]], cutlass.Int32)
    return (kv_idx <= q_idx) & (q_idx < ends) & (positions >= first_positions)
