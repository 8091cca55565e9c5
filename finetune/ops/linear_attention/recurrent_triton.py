"""`recurrent.advance_delta_rule` in Triton, which reads and writes the state only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_V = 32  # The state's columns are independent, and a program keeps this many in registers.


@triton.jit(do_not_specialize=["seq_len"])
def advance_kernel(  # type: ignore[no-untyped-def]
    q, k, v, g, beta, states, outputs, seq_len, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, head = index // HEADS, index % HEADS
    i, j = tl.arange(0, BLOCK_K), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    tile, in_tile = states + (index * K + i[:, None]) * V + j, (i[:, None] < K) & (j < V)
    state = tl.load(tile, in_tile, 0.0)
    for position in range(seq_len):
        token = row * seq_len + position
        key_head = token * KEY_HEADS + head // (HEADS // KEY_HEADS)
        value_head = token * HEADS + head
        query = tl.load(q + key_head * K + i, i < K, 0.0)[:, None]
        key = tl.load(k + key_head * K + i, i < K, 0.0)[:, None]
        value = tl.load(v + value_head * V + j, j < V, 0.0)
        state *= tl.exp(tl.load(g + value_head))
        state += key * (tl.load(beta + value_head) * (value - tl.sum(key * state, 0)))[None, :]
        tl.store(outputs + value_head * V + j, tl.sum(query * state, 0) * scale, j < V)
    tl.store(tile, state, in_tile)


def advance_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    (batch, seq_len, key_heads, key_dim), (heads, value_dim) = q.shape, v.shape[2:]
    inputs = [x.contiguous() for x in (q, k, v, g, beta)]
    outputs = torch.empty_like(inputs[2])
    advance_kernel[(batch * heads, triton.cdiv(value_dim, BLOCK_V))](
        *(*inputs, state, outputs, seq_len, key_dim**-0.5),
        *(key_heads, heads, key_dim, value_dim, triton.next_power_of_2(key_dim), BLOCK_V),
    )
    return outputs
