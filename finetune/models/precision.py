"""Make a model fit for half precision: centre it, and give its blocks the bits they need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.causal_lm import CausalLM, Part, Rounding
from finetune.models.specs.base import BlockModules, hooked
from finetune.utils.device import dtype_of
from finetune.utils.errors import InputError, RunError

FP16_ATTENTION = "fp16-attention"
# Each part, its name in the log, and the block precision that puts it in fp16.
_LADDER: tuple[tuple[Part, str, str], ...] = (
    ("attention", "QKV", FP16_ATTENTION),
    ("mlp", "the MLPs", "fp16"),
)
# A run's precision, and another that its blocks can have.
_MIXES = (("bf16", FP16_ATTENTION), ("bf16", "fp16"), ("fp8", FP16_ATTENTION))
# Through QKV, freshly initialised models stay well under this, and Pythia is well over it.
MAX_MISPLACED = 0.005
# An eighth of fp16's largest number, which leaves room for other data and for training.
FP16_SAFE = 8192
PROOF_TOKENS = 256
# Several times the fp32 rounding of a model whose offsets are still in place.
MAX_LOSS_CHANGE = 0.002


@torch.no_grad()
def centre(model: CausalLM, input_ids: Tensor) -> str:
    """The reference shares the centred weights, so centring is checked here, by itself."""
    if not model.centres:
        return model.centre(input_ids)
    proof = input_ids[:, :PROOF_TOKENS]
    before = model.model(proof, labels=proof, use_cache=False).loss.item()
    done = model.centre(input_ids)
    after = model.model(proof, labels=proof, use_cache=False).loss.item()
    if abs(after - before) > MAX_LOSS_CHANGE:
        raise RunError(
            f"centring changed the loss from {before:.4f} to {after:.4f}, and should not. "
            "Set train.fast_path=false to train this model as it is."
        )
    return done


def choose_block_precision(
    model: CausalLM, wanted: str, precision: str, input_ids: Tensor
) -> tuple[str, str]:
    """The blocks' precision and the reason. `wanted` is `train.block_precision`."""
    if wanted == precision or (wanted == "auto" and precision not in ("bf16", "fp8")):
        return precision, "as the rest of the model"
    if wanted == "auto":
        chosen, why = _measure(model, input_ids, precision)
    elif model.fused and (precision, wanted) in _MIXES:
        chosen, why = wanted, "as train.block_precision asks"
    else:
        raise InputError(
            f"train.block_precision: it cannot be {wanted} in a {precision} run"
            f"{'' if model.fused else ' through a stock forward'}. Use auto."
        )
    if (precision, chosen) == ("fp8", "fp16"):
        raise InputError(
            f"train.precision: no matmul is left for fp8. The blocks need fp16, {why}. Use bf16, "
            "or see what fp8 does to this model: finetune parity train.block_precision=fp8"
        )
    return chosen, why


def block_dtypes(block_precision: str) -> tuple[torch.dtype, torch.dtype]:
    """Those of the attention's matmuls, and of the MLP's."""
    if block_precision == FP16_ATTENTION:
        return torch.float16, torch.bfloat16
    return dtype_of(block_precision), dtype_of(block_precision)


def _measure(model: CausalLM, input_ids: Tensor, usual: str) -> tuple[str, str]:
    """fp16 draws more power than bf16, which slows a GPU, so a part gets it only if it must."""
    chosen, findings = usual, []
    for part, name, cure in _LADDER:
        rounding = model.measure_rounding(input_ids, part)
        if not rounding:
            return chosen, "as the model runs its own forward"
        findings.append(f"{rounding.misplaced:.2%} through {name} (worst: layer {rounding.layer})")
        found = f"bf16 misplaces attention by {' and by '.join(findings)}"
        if rounding.misplaced <= MAX_MISPLACED:
            break
        if rounding.largest > FP16_SAFE:
            overflow = f"values of {rounding.largest:,.0f} there would overflow fp16"
            return chosen, f"although {found}: {overflow}"
        chosen = cure
    return chosen, f"as {found}, and {MAX_MISPLACED:.1%} is allowed"


MEASURED_QUERIES = 128


@torch.no_grad()
def measure_rounding(
    body: nn.Module, layers: Sequence[BlockModules], input_ids: Tensor, part: Part
) -> Rounding:
    """In `attention`, each layer's QKV projection is rounded alone, on its exact input.

    An MLP moves only the attention of later layers, so in `mlp` all are rounded at once.
    """
    projections = {layer.attention: layer.qkv for layer in layers}
    linears = [
        linear
        for layer in layers
        for linear in ((*layer.qkv, layer.out) if part == "attention" else (*layer.up, layer.down))
    ]
    exact: list[Tensor] = []
    rounded: list[Tensor] = []
    largest: list[Tensor] = []

    def keep(attention: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        exact.append(_last_weights(outputs))
        if part == "attention":
            with hooked(projections[attention], _in_bf16):
                rounded.append(_last_weights(attention.forward(*args, **kwargs)))

    def keep_rounded(_: nn.Module, __: Any, outputs: Any) -> None:
        rounded.append(_last_weights(outputs))

    def measure_range(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        largest.extend(values.abs().max() for values in (*inputs, output))

    with hooked(linears, measure_range), hooked(projections, keep, with_kwargs=True):
        body(input_ids, use_cache=False)
    if part == "mlp":
        with hooked(linears, _in_bf16), hooked(projections, keep_rounded):
            body(input_ids, use_cache=False)
    moved = [(a - b).abs().sum(-1).mean().item() / 2 for a, b in zip(rounded, exact, strict=True)]
    return Rounding(moved.index(max(moved)), max(moved), torch.stack(largest).max().item())


def _last_weights(outputs: tuple[Tensor, Tensor]) -> Tensor:
    """[heads, queries, keys], from what eager attention returns."""
    return outputs[1][0, :, -MEASURED_QUERIES:].clone()


def _in_bf16(linear: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    operands = (
        p.bfloat16().float() for p in (*inputs, linear.weight, linear.bias) if p is not None
    )
    return nn.functional.linear(*operands).bfloat16().float()
