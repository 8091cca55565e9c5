"""The precision policy, which makes a model safe to train in half precision.

Some models, such as Pythia, carry large offsets in their keys and logits. Softmax ignores those,
but they use up bf16's few mantissa bits. Centring subtracts them from the weights. After that, the
parts of a block that bf16 still distorts run in fp16, which has three more bits.

Both steps run on the transformers model in fp32, before it is fused.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.models.causal_lm import CausalLM
from finetune.models.decoder import FusedCausalLM
from finetune.models.hf_compat import without_router_logits
from finetune.models.lora import trained_tokens
from finetune.utils.device import dtype_of
from finetune.utils.errors import InputError, RunError

Sublayer = Literal["attention", "mlp"]

FP16_ATTENTION = "fp16-attention"
# Each entry is a sublayer, its name in the log, and the block precision that puts it in fp16.
_FP16_STAGES: tuple[tuple[Sublayer, str, str], ...] = (
    ("attention", "QKV", FP16_ATTENTION),
    ("mlp", "the MLPs", "fp16"),
)
# Each entry is a run's precision, and a different block precision that it allows.
_ALLOWED_MIXES = (("bf16", FP16_ATTENTION), ("bf16", "fp16"), ("fp8", FP16_ATTENTION))
# Freshly initialised models stay well under this attention error, and Pythia is well over it.
MAX_ATTENTION_ERROR = 0.005
# Pythia's MLPs cause 0.3% to 0.6%, which can fail parity once a run has a low loss. An fp8 run
# keeps the looser bound, as its MLPs are all that it has left to run in fp8.
MAX_MLP_ERROR = 0.0025
# An eighth of fp16's largest number leaves headroom for other data and for training.
MAX_FP16_VALUE = 8192
MEASURED_QUERIES = 128
CENTRING_CHECK_TOKENS = 256
# This is several times the fp32 rounding error of a model that still has its offsets.
MAX_CENTRING_LOSS_CHANGE = 0.002


class RoundingError(NamedTuple):
    """How far bf16 in one sublayer moves the attention probabilities, in the worst layer."""

    layer: int
    misplaced: float  # the total variation distance from the fp32 probabilities
    max_value: float  # the largest input or output of the sublayer's matmuls, over all layers


@torch.no_grad()
def centre(model: CausalLM, input_ids: Tensor) -> str:
    """Subtract the offsets measured on `input_ids`, [1, seq_len], and describe what was done.

    The parity reference shares the centred weights and could not notice a mistake here, so this
    function checks that the loss is unchanged.
    """
    if not isinstance(model, FusedCausalLM):
        return "none, as the model runs its own forward"
    if not model.spec.needs_centring:
        return "none, as the keys have no bias that rotary leaves alone"
    ids = input_ids[:, :CENTRING_CHECK_TOKENS]
    before = model.model(ids, labels=ids, use_cache=False).loss.item()
    description = f"{centre_keys(model, input_ids)}; {_centre_lm_head(model.model)}"
    after = model.model(ids, labels=ids, use_cache=False).loss.item()
    if abs(after - before) > MAX_CENTRING_LOSS_CHANGE:
        raise RunError(
            f"centring changed the loss from {before:.4f} to {after:.4f}, and should not. "
            "Set train.fast_path=false to train this model as it is."
        )
    return description


@torch.no_grad()
def centre_keys(model: FusedCausalLM, input_ids: Tensor) -> str:
    """Subtract the mean key from a fused QKV projection's bias.

    A constant added to every key shifts all of a query's scores alike. That holds only in the
    dimensions that RoPE does not rotate, so only those are centred.
    """
    layout, offsets = model.qkv_layout, []

    def subtract_mean(projection: nn.Linear, _: Any, qkv: Tensor) -> None:
        mean_key = layout.views(qkv[0])[1][..., layout.rotary_dim :].mean(0)
        if projection.bias is not None and mean_key.numel():
            layout.views(projection.bias)[1][:, layout.rotary_dim :] -= mean_key
            offsets.append(mean_key.abs().max().item())

    with _hooked((model.spec.modules_of(block).qkv[0] for block in model.blocks), subtract_mean):
        model.model.base_model(input_ids, use_cache=False)
    return f"keys moved by up to {max(offsets):.4g}" if offsets else "keys have no free bias"


def _centre_lm_head(model: PreTrainedModel) -> str:
    """Subtract the LM head's mean row, which shifts all of a token's logits alike."""
    weight = model.get_output_embeddings().weight
    if weight is model.get_input_embeddings().weight:
        return "head left alone, as it is tied to the embedding"
    if weight.dtype != torch.float32:
        return "head left alone, as it is frozen in half precision"
    if trained_tokens(model):
        return "head left alone, as the adapter's rows must fit the published one"
    mean_row = weight.mean(0)
    weight -= mean_row
    return f"head moved by a row of norm {mean_row.norm().item():.4g}"


def choose_block_precision(
    model: CausalLM, requested: str, precision: str, input_ids: Tensor
) -> tuple[str, str]:
    """Resolve `train.block_precision` on `input_ids`, [1, seq_len], and also return the reason."""
    if requested == precision or (requested == "auto" and precision not in ("bf16", "fp8")):
        return precision, "as the rest of the model"
    if requested == "auto":
        chosen, reason = _choose_by_measuring(model, input_ids, precision)
    elif model.fused and (precision, requested) in _ALLOWED_MIXES:
        chosen, reason = requested, "as train.block_precision asks"
    else:
        raise InputError(
            f"train.block_precision: it cannot be {requested} in a {precision} run"
            f"{'' if model.fused else ' through a stock forward'}. Use auto."
        )
    if (precision, chosen) == ("fp8", "fp16"):
        raise InputError(
            f"train.precision: no matmul is left for fp8. The blocks need fp16, {reason}. Use "
            "bf16, or see what fp8 does to this model: finetune parity train.block_precision=fp8"
        )
    return chosen, reason


def block_dtypes(block_precision: str) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the attention's matmuls and of the MLP's."""
    if block_precision == FP16_ATTENTION:
        return torch.float16, torch.bfloat16
    return dtype_of(block_precision), dtype_of(block_precision)


def _choose_by_measuring(model: CausalLM, input_ids: Tensor, precision: str) -> tuple[str, str]:
    """Move a sublayer to fp16 only if it needs that: fp16 draws more power, which slows a GPU.

    Experts stay in bf16, in which the grouped matmuls are fastest.
    """
    if not isinstance(model, FusedCausalLM):
        return precision, "as the model runs its own forward"
    chosen, errors = precision, []
    for sublayer, name, in_fp16 in _FP16_STAGES[: 1 if model.spec.moe else None]:
        error = _measure_rounding(model, input_ids, sublayer)
        limit = MAX_MLP_ERROR if (sublayer, precision) == ("mlp", "bf16") else MAX_ATTENTION_ERROR
        details = f"worst: layer {error.layer}; {limit:.2%} is allowed"
        errors.append(f"{error.misplaced:.2%} through {name} ({details})")
        finding = f"bf16 misplaces attention by {' and by '.join(errors)}"
        if error.misplaced <= limit:
            break
        if error.max_value > MAX_FP16_VALUE:
            overflow = f"values of {error.max_value:,.0f} there would overflow fp16"
            return chosen, f"although {finding}: {overflow}"
        chosen = in_fp16
    return chosen, f"as {finding}"


@torch.no_grad()
def _measure_rounding(model: FusedCausalLM, input_ids: Tensor, sublayer: Sublayer) -> RoundingError:
    """Compare the attention probabilities with and without bf16 rounding in `sublayer`.

    Each QKV projection is rounded alone, on its exact input. An MLP affects only the attention of
    later layers, so all MLPs are rounded at once.
    """
    layers = [model.spec.modules_of(block) for block in model.blocks]
    qkv_of = {layer.attention: layer.qkv for layer in layers}
    if sublayer == "attention":
        linears = [linear for layer in layers for linear in (*layer.qkv, layer.attention_out)]
    else:
        linears = [linear for layer in layers for linear in (*layer.mlp_up, layer.mlp_down)]
    exact: list[Tensor] = []
    rounded: list[Tensor] = []
    maxima: list[Tensor] = []

    def record_exact(attention: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        exact.append(_last_probabilities(outputs))
        if sublayer == "attention":
            with _hooked(qkv_of[attention], _linear_in_bf16):
                rounded.append(_last_probabilities(attention.forward(*args, **kwargs)))

    def record_rounded(_: nn.Module, __: Any, outputs: Any) -> None:
        rounded.append(_last_probabilities(outputs))

    def record_range(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        maxima.extend(values.abs().max() for values in (*inputs, output))

    def run() -> None:
        model.backbone(input_ids, use_cache=False, **without_router_logits(model.model.config))

    with _hooked(linears, record_range), _hooked(qkv_of, record_exact, with_kwargs=True):
        run()
    if sublayer == "mlp":
        with _hooked(linears, _linear_in_bf16), _hooked(qkv_of, record_rounded):
            run()
    moved = [(a - b).abs().sum(-1).mean().item() / 2 for a, b in zip(rounded, exact, strict=True)]
    return RoundingError(moved.index(max(moved)), max(moved), torch.stack(maxima).max().item())


def _last_probabilities(outputs: tuple[Tensor, Tensor]) -> Tensor:
    """Take [num_heads, last queries, seq_len] from the outputs of an eager attention layer.

    The copy is in host memory, since those of all layers can add up to gigabytes.
    """
    return outputs[1][0, :, -MEASURED_QUERIES:].to("cpu", copy=True)


def _linear_in_bf16(linear: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    operands = (
        p.bfloat16().float() for p in (*inputs, linear.weight, linear.bias) if p is not None
    )
    return nn.functional.linear(*operands).bfloat16().float()


def _hooked(modules: Iterable[nn.Module], hook: Callable[..., Any], **options: bool) -> ExitStack:
    """Register a forward hook on each module, until the returned context exits."""
    hooks = ExitStack()
    for module in modules:
        hooks.enter_context(module.register_forward_hook(hook, **options))
    return hooks
