"""Measure how far bf16 moves a centred model's attention. It works on the stock model in fp32."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.kernels.rotary import rotary_split
from finetune.model.family import Part, Rounding
from finetune.model.neox.anatomy import hooked, rotary_tables, visit_projections

MEASURED_QUERIES = 128


@torch.no_grad()
def measure_rounding(model: PreTrainedModel, input_ids: Tensor, part: Part) -> Rounding:
    """In `attention`, each layer's QKV projection is rounded alone, on its exact input.

    An MLP moves only the attention of later layers, so in `mlp` all are rounded at once.
    """
    weights = _attention_weights(model, input_ids)
    blocks = model.gpt_neox.layers
    linears = [m for b in blocks for m in getattr(b, part).modules() if isinstance(m, nn.Linear)]
    exact: list[Tensor] = []
    rounded: list[Tensor] = []
    largest: list[float] = []

    def keep(projection: nn.Linear, hidden: Tensor, qkv: Tensor) -> None:
        exact.append(weights(qkv))
        if part == "attention":
            rounded.append(weights(_in_bf16(projection, (hidden,))))

    def measure_range(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        largest.extend(values.abs().max().item() for values in (*inputs, output))

    with hooked(linears, measure_range):
        visit_projections(model, input_ids, keep)
    if part == "mlp":
        with hooked(linears, lambda linear, inputs, _: _in_bf16(linear, inputs)):
            visit_projections(model, input_ids, lambda _, __, qkv: rounded.append(weights(qkv)))
    moved = [(a - b).abs().sum(-1).mean().item() / 2 for a, b in zip(rounded, exact, strict=True)]
    return Rounding(moved.index(max(moved)), max(moved), max(largest))


def _attention_weights(model: PreTrainedModel, input_ids: Tensor) -> Callable[[Tensor], Tensor]:
    """From a QKV output to the last queries' weights, as [heads, queries, keys]."""
    index = torch.arange(input_ids.shape[1], device=input_ids.device)
    future = index > index[-MEASURED_QUERIES:, None]
    cos, sin = rotary_tables(model, index.float(), index[None])

    def weights(qkv: Tensor) -> Tensor:
        fused = qkv.unflatten(-1, (model.config.num_attention_heads, 3, -1))
        query, key, _ = (part[0] for part in rotary_split(fused, cos, sin))
        scores = torch.einsum("qhd,khd->hqk", query[-MEASURED_QUERIES:], key) / key.shape[-1] ** 0.5
        return scores.masked_fill(future, -torch.inf).softmax(-1)

    return weights


def _in_bf16(linear: nn.Linear, inputs: tuple[Tensor]) -> Tensor:
    operands = (
        p.bfloat16().float() for p in (*inputs, linear.weight, linear.bias) if p is not None
    )
    return nn.functional.linear(*operands).bfloat16().float()
