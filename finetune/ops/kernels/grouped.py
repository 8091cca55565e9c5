"""Grouped matmuls for a mixture of experts, in which each group of rows has a matrix of its own.

A row is one of a token's top_k choices of an expert, and the rows are sorted by expert. The groups'
sizes stay on the device, so on a GPU nothing waits for the host in half precision.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from finetune.ops.kernels.matmul import linear
from finetune.ops.kernels.quantization import StoredMatrix, decode, decode_rows
from finetune.utils.device import has_triton

CUTLASS_MULTIPLE = 8  # PyTorch's grouped matmul needs rows that are aligned to 16 bytes.
CUTLASS_GENERATIONS = (9, 10)  # On other GPUs, it copies the groups' sizes to the host.
# Dequantizing all of a layer's experts can take a GiB. With at most FEW_ROWS rows per expert, they
# are dequantized DECODED_SLICE weights at a time. With more, one CUTLASS call on all is faster.
FEW_ROWS, DECODED_SLICE = 512, 2**27
CONVERTED_SLICE = 2**26  # how many weights `sliced_product` converts at a time


class Dispatch(NamedTuple):
    """The order of the tokens * top_k rows, once they are sorted by expert."""

    choices: Tensor  # [rows]: each row's index in the flattened [tokens, top_k]
    tokens: Tensor  # [rows]: each row's token
    experts: Tensor  # [rows]: each row's expert
    rows: Tensor  # [tokens, top_k]: the row of each choice
    ends: Tensor  # int32 [num_experts]: where each expert's rows end


class TrainedMatrices(NamedTuple):
    """The trainable parameter that the experts' matrices were cast from, and its layout."""

    weight: Tensor
    transposed: bool = False  # It is [num_experts, in_features, out_features].
    in_place: bool = False  # Add to its existing `.grad`, which bypasses gradient hooks.


def sort_by_expert(chosen: Tensor, num_experts: int) -> Dispatch:
    """Sort the choices of experts, [tokens, top_k], by expert and then by token."""
    experts, choices = chosen.flatten().sort(stable=True)
    row_ids = torch.arange(len(choices), device=chosen.device)
    rows = torch.empty_like(choices).scatter(0, choices, row_ids).view(chosen.shape)
    ends = torch.searchsorted(experts, row_ids.new_ones(num_experts).cumsum(0), out_int32=True)
    return Dispatch(choices, choices // chosen.shape[1], experts, rows, ends)


def grouped_linear(
    inputs: Tensor,
    matrices: StoredMatrix,
    dispatch: Dispatch,
    per_token: bool,
    trained: TrainedMatrices | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Apply each row's expert, and return [rows, out_features] in the inputs' dtype.

    `inputs` is [tokens, in_features] with `per_token`, and otherwise [rows, in_features]. `bias`
    is [num_experts, out_features].
    """
    weight, transposed, in_place = trained or (None, False, False)
    total = weight.grad if weight is not None and in_place else None
    return _GroupedLinear.apply(
        inputs, weight, bias, total, matrices, dispatch, per_token, transposed
    )


def sliced_product(rows: Tensor, matrices: StoredMatrix, dispatch: Dispatch) -> Tensor:
    """Apply each row's expert to the contiguous `rows`, [rows, in_features], without gradients.

    Matrices that are quantized, in another dtype or on the host are converted a few at a time. With
    fewer rows than experts, as when one answer is generated, only the chosen ones are.
    """
    values, scales, format, shape = matrices
    if scales is None and (values.dtype, values.device) == (rows.dtype, rows.device):
        return grouped_mm(rows, values.mT, dispatch.ends)
    ends, gathers = dispatch.ends, len(rows) < shape[0] and matrices.is_separable
    if gathers:  # Each row is a group of its own, with a copy of its expert's matrix.
        ends = torch.arange(1, len(rows) + 1, dtype=ends.dtype, device=rows.device)

    def converted(groups: range) -> Tensor:
        if gathers:
            part = matrices.take(dispatch.experts[groups.start : groups.stop]).decoded(rows.dtype)
        elif scales is None:
            part = values[groups.start : groups.stop]
        else:
            part = decode_rows(values, scales, format, shape, rows.dtype, groups)
        return part.to(rows.device).to(rows.dtype).mT

    count = max(CONVERTED_SLICE // math.prod(shape[1:]), 1)
    return _grouped_mm_in_slices(rows, converted, ends, shape[1], count)


def experts_decoded_at_once(num_experts: int, stack_size: int, rows: int) -> int:
    """Return how many matrices of a quantized stack of `stack_size` weights exist at a time."""
    if rows > FEW_ROWS * num_experts:
        return num_experts
    return min(max(DECODED_SLICE * num_experts // stack_size, 1), num_experts)


def sum_by_token(rows: Tensor, dispatch: Dispatch) -> Tensor:
    """Add up each token's rows in fp32: [rows, features] becomes [tokens, features]."""
    return _SumByToken.apply(rows, dispatch.rows, dispatch.tokens)


class _SumByToken(torch.autograd.Function):
    """Both passes only gather. Autograd's own backward pass would scatter, with atomic adds."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.dtype = values.dtype
        return values[rows].sum(1, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0].to(ctx.dtype)[ctx.saved_tensors[0]], None, None


class _GroupedLinear(torch.autograd.Function):
    """Saves the tokens without their top_k copies, and quantized weights as they are stored."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        total: Tensor | None,
        matrices: StoredMatrix,
        dispatch: Dispatch,
        per_token: bool,
        transposed: bool,
    ) -> Tensor:
        values, scales, format, shape = matrices
        tokens = dispatch.tokens if per_token else None
        saved_inputs = None if weight is None else inputs
        ctx.save_for_backward(
            saved_inputs, values, scales, tokens, dispatch.experts, dispatch.rows, dispatch.ends
        )
        # save_for_backward would refuse `total`, as other parts of the backward pass modify it.
        ctx.total, ctx.format, ctx.shape, ctx.transposed = total, format, shape, transposed
        ctx.weight_like = None if weight is None else (weight.shape, weight.dtype)
        ctx.bias_is_trained = bias is not None and bias.requires_grad
        outputs = _product(inputs, tokens, values, scales, format, shape, False, dispatch.ends)
        return outputs if bias is None else outputs + bias.to(outputs.dtype)[dispatch.experts]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], (inputs, values, scales, tokens, experts, rows, ends) = grads, ctx.saved_tensors
        input_grad = _product(grad, None, values, scales, ctx.format, ctx.shape, True, ends)
        if tokens is not None:
            input_grad = input_grad[rows].sum(1)
        weight_grad = bias_grad = None
        if inputs is not None:
            if ctx.total is None:
                weight_grad = grad.new_zeros(ctx.weight_like[0], dtype=ctx.weight_like[1])
            total = ctx.total if weight_grad is None else weight_grad
            _add_weight_gradient(total, ctx.transposed, grad, inputs, tokens, ends)
        if ctx.bias_is_trained:
            is_member = torch.arange(len(ends), device=grad.device)[:, None] == experts
            bias_grad = linear(is_member.to(grad.dtype), grad.T).float()
        return input_grad, weight_grad, bias_grad, None, None, None, None, None


@torch.library.custom_op("finetune::grouped_product", mutates_args=())
def _product(
    inputs: Tensor,
    tokens: Tensor | None,
    values: Tensor,
    scales: Tensor | None,
    format: str,
    shape: list[int],
    is_backward: bool,
    ends: Tensor,
) -> Tensor:
    rows, dtype = _gathered(inputs, tokens), inputs.dtype
    count = experts_decoded_at_once(shape[0], math.prod(shape), len(rows))

    def oriented(matrices: Tensor) -> Tensor:
        return (matrices if is_backward else matrices.mT).to(dtype)

    with torch.autocast(inputs.device.type, enabled=False):
        if scales is None or count == shape[0]:
            values = values if scales is None else decode(values, scales, format, shape, dtype)
            return grouped_mm(rows, oriented(values), ends)

        def decoded(experts: range) -> Tensor:
            return oriented(decode_rows(values, scales, format, shape, dtype, experts))

        return _grouped_mm_in_slices(rows, decoded, ends, shape[1 + is_backward], count)


@_product.register_fake
def _product_fake(inputs: Tensor, tokens: Tensor | None, *arguments: Any) -> Tensor:
    shape, is_backward, _ = arguments[3:]
    rows = inputs if tokens is None else tokens
    return inputs.new_empty(rows.shape[0], shape[2] if is_backward else shape[1])


@torch.library.custom_op("finetune::add_grouped_gradient_", mutates_args=["total"])
def _add_weight_gradient(
    total: Tensor,
    transposed: bool,
    grad: Tensor,
    inputs: Tensor,
    tokens: Tensor | None,
    ends: Tensor,
) -> None:
    operands = _gathered(grad, None), _gathered(inputs, tokens)
    left, right = reversed(operands) if transposed else operands
    with torch.autocast(inputs.device.type, enabled=False):
        add_grouped_products(total, left, right, ends)


def _gathered(inputs: Tensor, tokens: Tensor | None) -> Tensor:
    return inputs.contiguous() if tokens is None else inputs.index_select(0, tokens)


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of `rows`, [rows, k], by its one of `matrices`, [groups, k, n]."""
    if _has_cutlass(rows, matrices.shape[1:]):
        return torch._grouped_mm(rows, matrices, ends)
    outputs = rows.new_empty(len(rows), matrices.shape[2])
    _grouped_mm_into(outputs, rows, matrices, pad(ends, (1, 0)))
    return outputs


def _grouped_mm_in_slices(
    rows: Tensor, matrices_of: Callable[[range], Tensor], ends: Tensor, n: int, count: int
) -> Tensor:
    """Multiply each group of `rows`, [rows, k], by its matrix, holding `count` matrices at a time.

    `matrices_of` returns those of a range of groups, [groups, k, n].
    """
    outputs, bounds = rows.new_empty(len(rows), n), pad(ends, (1, 0))
    for start in range(0, len(ends), count):
        groups = range(start, min(start + count, len(ends)))
        _grouped_mm_into(outputs, rows, matrices_of(groups), bounds[start : groups.stop + 1])
    return outputs


def _grouped_mm_into(outputs: Tensor, rows: Tensor, matrices: Tensor, bounds: Tensor) -> None:
    """Fill the outputs of the groups between `bounds`, [groups + 1], which need not begin at 0."""
    if _has_triton(rows):
        from finetune.ops.kernels import grouped_triton

        return grouped_triton.grouped_mm_into(outputs, rows, matrices, bounds)
    for matrix, (start, end) in zip(matrices, pairwise(bounds.tolist()), strict=True):
        if start < end:
            outputs[start:end] = rows[start:end].float() @ matrix.float()


def add_grouped_products(total: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """Add each group's `left.T @ right`, of [rows, m] and [rows, n], to `total`, [groups, m, n]."""
    if _has_cutlass(left, total.shape[1:]):
        total += torch._grouped_mm(left.T, right, ends)
    elif _has_triton(left):
        from finetune.ops.kernels import grouped_triton

        grouped_triton.add_grouped_products(total, left, right, ends)
    else:
        for index, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            total[index] += left[start:end].T.float() @ right[start:end].float()


def _has_cutlass(rows: Tensor, sizes: torch.Size) -> bool:
    if not (rows.is_cuda and rows.dtype == torch.bfloat16):
        return False
    is_aligned = not any(size % CUTLASS_MULTIPLE for size in sizes)
    return is_aligned and torch.cuda.get_device_capability(rows.device)[0] in CUTLASS_GENERATIONS


def _has_triton(rows: Tensor) -> bool:
    return rows.dtype != torch.float32 and has_triton(rows.device)
