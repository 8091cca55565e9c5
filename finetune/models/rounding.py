"""Measure how far bf16 moves a centred model's attention. It works on the stock model in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.causal_lm import Part, Rounding
from finetune.models.specs.base import Parts, hooked

MEASURED_QUERIES = 128


@torch.no_grad()
def measure_rounding(
    body: nn.Module, layers: Sequence[Parts], input_ids: Tensor, part: Part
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
