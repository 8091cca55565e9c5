"""Run an MoE layer's experts as grouped matmuls, whether trained, frozen, quantized or adapted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from finetune.models.blocks import replace_forward
from finetune.models.hf_compat import (
    expert_activation,
    expert_matrices,
    experts_per_token,
    is_experts,
    post_expert_norm,
)
from finetune.models.linear import MatmulConfig
from finetune.models.lora.experts import expert_adapter
from finetune.models.storage import matrix_shape, read_matrix, stored_matrix
from finetune.ops.kernels.dither import dithered
from finetune.ops.kernels.grouped import (
    Dispatch,
    TrainedMatrices,
    grouped_linear,
    sliced_product,
    sort_by_expert,
    sum_by_token,
)
from finetune.ops.kernels.quantization import StoredMatrix


def experts_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_experts(module)]


def count_experts(experts: nn.Module) -> int:
    return matrix_shape(experts, expert_matrices(experts)[0])[0]


def active_share(model: PreTrainedModel) -> dict[nn.Module, float]:
    """Return the share of each experts module's weights that one token is multiplied by."""
    top_k = experts_per_token(model.config)
    return {module: min(top_k / count_experts(module), 1) for module in experts_of(model)}


def use_grouped_matmuls(experts: Any, matmul: MatmulConfig) -> None:
    """Replace the module's forward pass. Set its `matmul` to change the precision later."""
    experts.matmul = matmul
    replace_forward(experts, _forward)


def run_as_stored(
    experts: Any, dtype: torch.dtype, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Run a stock module's experts in `dtype`, without gradients, wherever its matrices are."""
    return _run(experts, dtype, _project_as_stored, hidden, chosen, weights)


def _forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return _run(experts, experts.matmul.dtype, _project, hidden, chosen, weights)


def _run(
    experts: Any,
    dtype: torch.dtype,
    project: Callable[..., Tensor],
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Run the experts on `hidden`, [tokens, hidden_size], and return their weighted sum in fp32.

    `chosen` has each token's expert ids and `weights` their routing weights, both [tokens, top_k].
    """
    up, down = expert_matrices(experts)
    num_experts = count_experts(experts)
    with torch.autocast(hidden.device.type, enabled=False):
        dispatch, weights = sort_by_expert(chosen, num_experts), weights.float()
        up_bias, down_bias = (getattr(experts, f"{name}_bias", None) for name in (up, down))
        projected = project(experts, up, hidden.to(dtype), dispatch, True, up_bias)
        activated = expert_activation(experts, projected)
        row_weights = weights.flatten()[dispatch.choices, None]
        if norm := post_expert_norm(experts):
            rows = project(experts, down, activated.to(dtype), dispatch, False, down_bias)
            return sum_by_token(norm(rows, dispatch.experts) * row_weights, dispatch)
        # The routing weights go in before the down projection, so its output need not be saved.
        rows = project(experts, down, (activated * row_weights).to(dtype), dispatch)
        if down_bias is None:
            return sum_by_token(rows, dispatch)
        by_expert = weights.new_zeros(len(hidden), num_experts).scatter_add(1, chosen, weights)
        return sum_by_token(rows, dispatch) + by_expert @ down_bias


def _project(
    experts: Any,
    name: str,
    inputs: Tensor,
    dispatch: Dispatch,
    per_token: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Apply the matrix `name` and any adapter to [rows or tokens, in_features]."""
    weight, matmul, trained = getattr(experts, name), experts.matmul, None
    if weight.requires_grad:
        trained = TrainedMatrices(weight, experts.is_transposed, matmul.in_place)
        rounded = _rounded(weight.detach(), matmul)
        matrices = _unquantized(rounded.mT if experts.is_transposed else rounded)
    else:
        matrices = stored_matrix(experts, name)
    outputs = grouped_linear(inputs, matrices, dispatch, per_token, trained, bias)
    if not (adapter := expert_adapter(experts, name)):
        return outputs
    for factor in adapter:
        matrices = _unquantized(factor.detach().to(matmul.dtype).contiguous())
        inputs = grouped_linear(inputs, matrices, dispatch, per_token, TrainedMatrices(factor))
        per_token = False
    return outputs.float() + inputs  # Early in training, a sum in half precision would lose B A x.


def _project_as_stored(
    experts: Any,
    name: str,
    inputs: Tensor,
    dispatch: Dispatch,
    per_token: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Apply the matrix `name` and any adapter without gradients, a few experts at a time."""
    rows = inputs.index_select(0, dispatch.tokens) if per_token else inputs.contiguous()
    outputs = sliced_product(rows, read_matrix(experts, name), dispatch)
    if bias is not None:
        outputs += bias[dispatch.experts]
    if not (adapter := expert_adapter(experts, name)):
        return outputs
    for factor in adapter:
        rows = sliced_product(rows, _unquantized(factor.contiguous()), dispatch)
    return outputs.float() + rows


def _rounded(weight: Tensor, matmul: MatmulConfig) -> Tensor:
    def rounded(stacked: Tensor) -> Tensor:
        return dithered(stacked.flatten(0, 1), matmul.dtype).view(stacked.shape)

    if weight.dtype == matmul.dtype:
        return weight
    return checkpoint(rounded, weight, use_reentrant=False) if matmul.recast else rounded(weight)


def _unquantized(values: Tensor) -> StoredMatrix:
    return StoredMatrix(values, None, "", list(values.shape))
