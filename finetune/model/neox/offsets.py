"""Remove the offsets that softmax ignores, and measure what bf16 does to what is left.

Both work on the stock model in fp32. docs/half-precision.md has the reasons.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.kernels.rotary import rotary_split
from finetune.model.family import Rounding

MEASURED_QUERIES = 128


def turned_dimensions(model: PreTrainedModel) -> int:
    return 2 * len(model.gpt_neox.rotary_emb.inv_freq)


@torch.no_grad()
def centre_keys(model: PreTrainedModel, input_ids: Tensor) -> str:
    """A constant added to every key shifts all of a query's scores alike.

    That holds only in the dimensions that rotary leaves alone, so only those are centred.
    """
    heads, turned = model.config.num_attention_heads, turned_dimensions(model)
    removed = []

    def centre(projection: nn.Linear, hidden: Tensor, qkv: Tensor) -> None:
        mean_key = qkv.unflatten(-1, (heads, 3, -1))[0, :, :, 1, turned:].mean(0)
        if projection.bias is not None and mean_key.numel():
            projection.bias.view(heads, 3, -1)[:, 1, turned:] -= mean_key
            removed.append(mean_key.abs().max().item())

    _visit_projections(model, input_ids, centre)
    return f"keys moved by up to {max(removed):.4g}" if removed else "keys have no free bias"


@torch.no_grad()
def centre_head(model: PreTrainedModel) -> str:
    """Subtract the mean row, which shifts all of a token's logits alike."""
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        return "head left alone, as it is tied to the embedding"
    mean_row = head.mean(0)
    head -= mean_row
    return f"head moved by a row of norm {mean_row.norm().item():.4g}"


@torch.no_grad()
def measure_rounding(model: PreTrainedModel, input_ids: Tensor) -> Rounding:
    """Each layer gets its exact input, so the figures are those of its own rounding."""
    index = torch.arange(input_ids.shape[1], device=input_ids.device)
    future = index > index[-MEASURED_QUERIES:, None]
    cos, sin = (t.chunk(2, -1)[0] for t in model.gpt_neox.rotary_emb(index.float(), index[None]))
    misplaced: list[float] = []
    largest: list[float] = []

    def weights(qkv: Tensor) -> Tensor:
        fused = qkv.unflatten(-1, (model.config.num_attention_heads, 3, -1))
        query, key, _ = (part[0].float() for part in rotary_split(fused, cos, sin))
        scores = torch.einsum("qhd,khd->hqk", query[-MEASURED_QUERIES:], key) / key.shape[-1] ** 0.5
        return scores.masked_fill(future, -torch.inf).softmax(-1)

    def measure(projection: nn.Linear, hidden: Tensor, qkv: Tensor) -> None:
        operands = (hidden, projection.weight, projection.bias)
        rounded = nn.functional.linear(*(p.bfloat16().float() for p in operands if p is not None))
        moved = (weights(rounded.bfloat16()) - weights(qkv)).abs().sum(-1) / 2
        misplaced.append(moved.mean().item())

    def measure_range(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        largest.extend(part.abs().max().item() for part in (*inputs, output))

    with ExitStack() as hooks:
        for module in model.gpt_neox.layers.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(measure_range))
        _visit_projections(model, input_ids, measure)
    return Rounding(misplaced.index(max(misplaced)), max(misplaced), max(largest))


def _visit_projections(
    model: PreTrainedModel, input_ids: Tensor, visit: Callable[[nn.Linear, Tensor, Tensor], None]
) -> None:
    """Run [1, length], and show `visit` each layer's QKV projection with its input and output."""
    with ExitStack() as hooks:
        for block in model.gpt_neox.layers:
            hook = block.attention.query_key_value.register_forward_hook(
                lambda projection, inputs, qkv: visit(projection, inputs[0], qkv)
            )
            hooks.enter_context(hook)
        model.gpt_neox(input_ids, use_cache=False)
