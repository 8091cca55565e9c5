"""The gated delta rule for generation, which goes on from the state that earlier tokens left."""

from torch import Tensor

from finetune.ops.linear_attention.pytorch import recurrent_delta_rule
from finetune.utils.device import has_triton


def advance_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """Apply the rule to fp32 inputs, without gradients, and update `state` in place.

    `state` is contiguous, [batch, num_value_heads, key_dim, value_dim].
    """
    if not has_triton(state.device):
        return recurrent_delta_rule(q, k, v, g, beta, state)
    from finetune.ops.linear_attention import recurrent_triton

    return recurrent_triton.advance_delta_rule(q, k, v, g, beta, state)
