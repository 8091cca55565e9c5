"""NeoX on the fast path: its blocks swapped for fused ones, and a chunked loss."""

import torch
from torch import Tensor
from transformers.models.gpt_neox import modeling_gpt_neox

from finetune.batch import Batch
from finetune.kernels import rotary
from finetune.kernels.cross_entropy import HeadLoss, Scores, logits_loss
from finetune.model.family import Family, Part, Recipe, Rounding
from finetune.model.neox import offsets, rounding
from finetune.model.neox.anatomy import rotary_tables
from finetune.model.neox.block import FusedBlock


class NeoX(Family):
    fused = True

    def refusals(self) -> dict[str, str]:
        return {}

    def centre(self, input_ids: Tensor) -> str:
        return f"{offsets.centre_keys(self.model, input_ids)}; {offsets.centre_head(self.model)}"

    def measure_rounding(self, input_ids: Tensor, part: Part) -> Rounding:
        return rounding.measure_rounding(self.model, input_ids, part)

    def fuse(self) -> None:
        blocks = self.model.gpt_neox.layers
        for index, block in enumerate(blocks):
            blocks[index] = FusedBlock(block)

    def tune(self, recipe: Recipe) -> str:
        self.recipe = recipe
        self.loss = HeadLoss(recipe.dtype, recipe.compiled)
        kind, split = _rotary_for(recipe)
        turned = offsets.turned_dimensions(self.model)
        for block in self.model.gpt_neox.layers:
            block.tune(recipe, split, turned)
        return f"{kind} rotary, {recipe.attention} attention, chunked loss"

    def forward(self, batch: Batch) -> Scores:
        body, backend = self.model.gpt_neox, self.recipe.backend
        targets = batch.targets.flatten()
        hidden = body.emb_dropout(body.embed_in(batch.input_ids).float())
        if torch.is_grad_enabled():
            hidden.requires_grad_()  # or, after a frozen embedding, block 0 has a graph of its own
        tables = self._tables(hidden, batch.positions)
        layout = backend.layout(batch.positions)
        # Training moves the offsets, so blocks in fp16 measure them on each batch.
        sample = batch.sample if backend.problem.dtype == torch.float16 else None
        for block in body.layers:
            hidden = block(hidden, tables, layout, sample)
        hidden = body.final_layer_norm(hidden).flatten(0, 1)
        head = self.model.get_output_embeddings()
        if self.recipe.stock_loss:
            dtype = self.recipe.dtype
            return logits_loss(hidden.to(dtype) @ head.weight.to(dtype).T, targets)
        return self.loss(hidden, head.weight, targets)

    def _tables(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        if self.recipe.stock_rotary:
            fresh = modeling_gpt_neox.GPTNeoXRotaryEmbedding(self.model.config)
            return fresh.to(hidden.device)(hidden, positions)
        return rotary_tables(self.model, hidden, positions)


def _rotary_for(recipe: Recipe) -> tuple[str, rotary.RotarySplit]:
    device = recipe.backend.problem.device
    if recipe.stock_rotary:
        return "stock", _stock_split
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):
        from finetune.kernels.rotary_triton import rotary_split

        return "Triton", rotary_split
    return "PyTorch", rotary.rotary_split


def _stock_split(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv.unbind(3)
    query, key = modeling_gpt_neox.apply_rotary_pos_emb(query, key, cos, sin, unsqueeze_dim=2)
    return query.to(qkv.dtype), key.to(qkv.dtype), value.contiguous()
