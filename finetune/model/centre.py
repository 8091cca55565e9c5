"""Centring of the output head. docs/parity.md says why half precision needs it."""

import torch
from transformers import PreTrainedModel


@torch.no_grad()
def centre_head(model: PreTrainedModel) -> str:
    """Subtract the mean row, which shifts all of a token's logits alike; say what was done."""
    head = model.get_output_embeddings().weight
    if head is model.get_input_embeddings().weight:
        return "head left alone, as it is tied to the embedding"
    mean_row = head.mean(0)
    head -= mean_row
    return f"head moved by a row of norm {mean_row.norm().item():.4g}"
