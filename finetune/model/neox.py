"""GPT-NeoX and Pythia: stock blocks around a fused rotary kernel and the chosen attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.attention import Backend
from finetune.batch import Batch
from finetune.kernels import rotary
from finetune.kernels.cross_entropy import HeadLoss, Scores
from finetune.model.centre import centre_head
from finetune.model.family import Family


class FusedAttention(nn.Module):
    """Stands in for GPTNeoXAttention, with the same weights under the same names."""

    def __init__(self, stock: Any, backend: Backend, split: rotary.RotarySplit) -> None:
        super().__init__()
        self.query_key_value: nn.Linear = stock.query_key_value
        self.dense: nn.Linear = stock.dense
        self.attention_dropout = backend.problem.dropout
        self.backend = backend
        self.split = split

    def forward(
        self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: Any, **_: Any
    ) -> tuple[Tensor, None]:
        qkv = self.query_key_value(hidden).unflatten(-1, (self.backend.problem.heads, 3, -1))
        dropout = self.attention_dropout if self.training else 0.0
        mixed = self.backend.attend(*self.split(qkv, *position_embeddings), layout, dropout)
        return self.dense(mixed.flatten(2)), None


class NeoX(Family):
    compiles = True

    def refusals(self) -> dict[str, str]:
        return {}

    @torch.no_grad()
    def centre(self, input_ids: Tensor) -> str:
        """A constant added to every key shifts all of a query's scores alike.

        That holds only in the dimensions that rotary leaves alone, so only those are centred.
        """
        body = self.model.gpt_neox
        turned = 2 * len(body.rotary_emb.inv_freq)
        removed = []

        def centre_keys(bias: Tensor, module: nn.Module, inputs: Any, qkv: Tensor) -> None:
            mean_key = qkv.view(-1, self.heads, 3, self.head_size)[:, :, 1, turned:].mean(0)
            bias.view(self.heads, 3, -1)[:, 1, turned:] -= mean_key
            removed.append(mean_key.abs().max().item())

        hooks = [
            projection.register_forward_hook(partial(centre_keys, projection.bias))
            for projection in (block.attention.query_key_value for block in body.layers)
            if projection.bias is not None and turned < self.head_size
        ]
        body(input_ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        keys = f"keys moved by up to {max(removed):.4g}" if removed else "keys have no free bias"
        return f"{keys}; {centre_head(self.model)}"

    def tune(self, name: str, backend: Backend, compiled: bool) -> str:
        split: rotary.RotarySplit = rotary.rotary_split
        device = backend.problem.device
        has_triton = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
        if has_triton:
            from finetune.kernels.rotary_triton import rotary_split as split
        self.backend = backend
        self.loss = HeadLoss(backend.problem.dtype, compiled)
        for block in self.model.gpt_neox.layers:
            block.attention = FusedAttention(block.attention, backend, split)
            if compiled:
                block.compile(fullgraph=True, dynamic=False)
        return f"{'Triton' if has_triton else 'PyTorch'} rotary, {name} attention, chunked loss"

    def forward(self, batch: Batch) -> Scores:
        body = self.model.gpt_neox
        hidden = body.emb_dropout(body.embed_in(batch.input_ids))
        # The stock tables honour any rotary scaling. They hold each angle twice.
        tables = tuple(
            table.chunk(2, -1)[0].contiguous() for table in body.rotary_emb(hidden, batch.positions)
        )
        layout = self.backend.layout(batch.positions)
        for block in body.layers:
            hidden = block(hidden, position_embeddings=tables, layout=layout)
        hidden = body.final_layer_norm(hidden).flatten(0, 1)
        head = self.model.get_output_embeddings().weight
        return self.loss(hidden, head, batch.targets.flatten())
