"""Estimate what each block saves for the backward pass, and what it needs while that runs."""

from typing import NamedTuple

import torch

from finetune.memory.dims import BlockDims, ExpertDims
from finetune.memory.settings import FP8, FP32, HALF, INDEX, RunSettings
from finetune.models.linear import RANK_MULTIPLE
from finetune.models.tiling import tile_tokens
from finetune.ops.kernels.grouped import experts_decoded_at_once
from finetune.utils.device import dtype_of


class BlockBytes(NamedTuple):
    saved: float
    peak: float  # in the backward pass, with what is saved and the output's gradient


class _Bytes(NamedTuple):
    per_token: float
    fixed: float  # copies and gradients of weights

    def of(self, tokens: int) -> float:
        return tokens * self.per_token + self.fixed


def block_bytes(run: RunSettings, tokens: int) -> list[BlockBytes]:
    """Return each layer's memory, by a trace if there is one, and else by formula."""
    dims, element = run.dims, run.element_size
    blocks = dims.blocks or (BlockDims(0, ()),) * dims.num_layers
    if not (trace := run.trace):
        own = [(_dense_saved(run), _mlp_temporary(run))] * len(blocks)
    else:
        own = []
        for block, (saved, largest) in zip(
            blocks, trace.compiled if run.compiled else trace.eager, strict=True
        ):
            if dims.fused and run.compiled and not (run.trains("linears") or block.experts):
                saved -= element * dims.intermediate_size  # The activation function is recomputed.
            # The backward pass of a gated MLP has the gradients of three such tensors.
            own.append((saved, (3 if run.compiled else 4) * largest))
    kinds = list(zip(blocks, own, strict=True))
    sizes = {kind: _complete(run, kind[0], tokens, *kind[1]) for kind in set(kinds)}
    return [sizes[kind] for kind in kinds]


def tiled_peak(run: RunSettings, tokens: int, tiles: int) -> float:
    """Return the backward pass's peak in a dense fused block that is recomputed in two halves.

    That includes the block's input and its output's gradient. See `models.tiling`.
    """
    dims, element, hidden = run.dims, run.element_size, run.hidden_bytes(1)
    branch = (FP32 if dims.post_norms else element) * dims.hidden_size  # attention's result
    adapters = _adapter_saved(run) / 2
    attention = _attention_saved(run) + run.quadratic(tokens).saved + adapters
    whole = tokens * (2 * hidden + attention + branch) + _casts(run, dims.block_params) / 4
    gradients = hidden + branch  # those of the MLP half's inputs
    mlp = _mlp_saved(run) + adapters + _mlp_temporary(run) + gradients
    in_mlp = tokens * gradients * (tiles > 1) + tile_tokens(tokens, tiles) * mlp
    in_mlp += _casts(run, dims.block_params) * 3 / 4
    in_attention = tokens * (gradients + _attention_temporary(run, tokens))
    weights = _weight_copies(run, BlockDims(dims.block_params, ()))
    return whole + max(in_mlp + weights, in_attention)


def _complete(
    run: RunSettings, block: BlockDims, tokens: int, saved: float, temporary: float
) -> BlockBytes:
    """Complete a block's bytes per token with its experts, options and copies of weights."""
    saved += _adapter_saved(run) + run.quadratic(tokens).saved
    casts = _casts(run, block.params)
    phases = [_Bytes(temporary, _weight_copies(run, block))]
    if run.quadratic(tokens).temporary:
        phases.append(_Bytes(run.quadratic(tokens).temporary, 0))
    for experts in block.experts:
        its_saved, its_phases = _expert_bytes(run, experts, tokens)
        saved, casts = saved + its_saved.per_token, casts + its_saved.fixed
        phases += its_phases
    total = tokens * saved + casts
    residual = 2 * run.hidden_bytes(tokens)  # the gradients of the block's output and input
    return BlockBytes(total, total + residual + max(phase.of(tokens) for phase in phases))


def _casts(run: RunSettings, params: int) -> float:
    """Return the half-precision copies of its trained weights that a block saves."""
    extra = HALF * (run.element_size == HALF) * run.dims.extra.linear_params
    return HALF * params * run.saves_casts + extra // run.dims.num_layers


def _weight_copies(run: RunSettings, block: BlockDims) -> float:
    """Return what a block's backward pass needs for decoded weights or for their gradients."""
    if not run.lora_params:
        return run.matrix_dtype.itemsize * block.dense_params
    return (run.element_size + FP32 * run.trains("linears")) * run.dims.max_linear_params


def _adapter_saved(run: RunSettings) -> float:
    """Return what a block's adapters save for each token, beyond the formula or the trace."""
    dims, lora, saved = run.dims, run.config.lora, 0.0
    if run.lora_params and lora.dropout:  # Each saves its own input and a mask.
        saved += (run.element_size + 1) * dims.lora_in_features // dims.num_layers
    if run.lora_params and run.trace:  # Each saves its input times lora_A.
        rank = lora.rank + -lora.rank % RANK_MULTIPLE
        saved += run.element_size * rank * dims.lora_layers / dims.num_layers
    return saved


def _dense_saved(run: RunSettings) -> float:
    """Return what a dense block saves for each token."""
    dims, element = run.dims, run.element_size
    if dims.fused:
        # The MLP's norm reads the block's input and attention's result, or their fp32 sum.
        second = 0 if dims.parallel_residual else element if run.compiled else FP32
        return (FP32 + second) * dims.hidden_size + _attention_saved(run) + _mlp_saved(run)
    # transformers repeats the KV heads for GQA. Each matmul saves its own copy of its input, and a
    # trained RMSNorm an fp32 one.
    rms_norms = 2 * FP32 * (dims.gated_mlp and run.trains("norms"))
    per_hidden = 2 * FP32 + 4 * element + rms_norms
    inner = (4 if dims.gated_mlp else 2) * dims.intermediate_size
    return element * (4 * dims.q_size + inner) + per_hidden * dims.hidden_size


def _attention_saved(run: RunSettings) -> float:
    """Return a fused block's normed input, queries, keys, values and output, for each token."""
    dims, element = run.dims, run.element_size
    saved = 2 * element * (dims.q_size + dims.kv_size) + _matmul_input(run) * dims.hidden_size
    saved += FP8 * dims.q_size * (run.precision == "fp8" and run.compiled)
    if dims.qk_norms:  # They save the projection's output.
        saved += (element if run.compiled else FP32) * (dims.q_size + dims.kv_size)
    return saved + element * dims.hidden_size * dims.post_norms


def _attention_temporary(run: RunSettings, tokens: int) -> float:
    """Return the backward kernel's gradients and its workspace, in fp32 and without GQA."""
    dims = run.dims
    gradients = run.element_size * 2 * (dims.q_size + dims.kv_size)
    return gradients + max(2 * FP32 * dims.q_size, run.quadratic(tokens).temporary)


def _mlp_saved(run: RunSettings) -> float:
    """Return what a fused block's dense MLP saves for each token."""
    dims, element = run.dims, run.element_size
    if run.compiled:  # the activation function's inputs, and its output if `down` is trained
        per_inner = element * (1 + dims.gated_mlp) + _matmul_input(run) * run.trains("linears")
    else:
        per_inner = element * (4 if dims.gated_mlp else 2)
    per_hidden = _matmul_input(run) + element * dims.post_norms
    return per_hidden * dims.hidden_size + per_inner * dims.intermediate_size


def _mlp_temporary(run: RunSettings) -> float:
    per_inner = run.element_size * ((1 if run.compiled else 2) + 2 * run.dims.gated_mlp)
    return per_inner * run.dims.intermediate_size


def _matmul_input(run: RunSettings) -> int:
    """Return the bytes per element of a matmul's input, as saved for the weight's gradient."""
    return FP8 if run.precision == "fp8" and run.compiled else run.element_size


def _expert_bytes(
    run: RunSettings, experts: ExpertDims, tokens: int
) -> tuple[_Bytes, list[_Bytes]]:
    """Return what a layer's experts save besides their input, and each backward phase's extra.

    A token has top_k rows.
    """
    trained, hidden = run.trains("experts"), experts.hidden_size
    is_stock = not run.dims.fast and run.matrix_dtype == torch.float32 and not run.quantized
    element = FP32 if is_stock else run.element_size
    wide = FP32 if experts.adapted else element  # An adapter's output is added in fp32.
    up, inner, learns = (
        wide * experts.up_size,
        element * experts.inner_size,
        trained or experts.adapted,
    )
    # Uncompiled, the routing weights' gradient also keeps the activation function's output.
    row = up if run.compiled else wide * (experts.activation_size + experts.inner_size)
    row += inner * learns + 4 * INDEX
    if is_stock:  # transformers saves each row's input and output.
        row += 2 * FP32 * hidden
    router = FP32 * hidden * run.trains("linears")  # It saves its input in fp32.

    casts = gradients = 0
    if experts.adapted:
        features = experts.num_experts * (2 * hidden + experts.up_size + experts.inner_size)
        casts = HALF * run.config.lora.rank * features * (element == HALF)
        gradients = FP32 * run.config.lora.rank * features
    elif trained and run.lora_params:
        casts = HALF * experts.params * (element == HALF)
    if trained and (is_stock or run.strategy != "single"):  # Else they are added in place.
        gradients += (FP32 if run.lora_params else run.matrix_dtype.itemsize) * experts.params
    # Each matmul in turn decodes or casts its matrices, or forms their gradient.
    is_copied = trained or run.quantized or run.matrix_dtype != dtype_of(run.precision)

    def copy_bytes(size: int) -> int:
        count = total = experts.num_experts
        if run.quantized and not trained:
            count = experts_decoded_at_once(total, size, tokens * experts.top_k)
        return element * is_copied * size * count // total

    up_copy, down_copy = map(copy_bytes, (experts.up_params, experts.params - experts.up_params))
    phases = [
        (element * hidden + inner, down_copy),  # the down projection
        (inner + up * (1 if run.compiled else 2), 0),  # the activation function
        # The up projection's output has been freed, and its gradient takes its place.
        (element * hidden * (1 + learns), up_copy),
    ]
    saved = _Bytes(experts.top_k * row + router, casts)
    return saved, [_Bytes(experts.top_k * size, fixed + gradients) for size, fixed in phases]
