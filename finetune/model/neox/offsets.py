"""Remove the offsets that softmax ignores.

This works on the stock model in fp32. docs/half-precision.md has the reasons.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.model.neox.anatomy import visit_projections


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

    visit_projections(model, input_ids, centre)
    return f"keys moved by up to {max(removed):.4g}" if removed else "keys have no free bias"


@torch.no_grad()
def centre_head(model: PreTrainedModel) -> str:
    """Subtract the mean row, which shifts all of a token's logits alike."""
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        return "head left alone, as it is tied to the embedding"
    if head.dtype != torch.float32:
        return "head left alone, as it is frozen in half precision"
    mean_row = head.mean(0)
    head -= mean_row
    return f"head moved by a row of norm {mean_row.norm().item():.4g}"
