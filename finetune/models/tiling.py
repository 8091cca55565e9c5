"""Activation checkpointing for a dense fused block, with its MLP on a tile of tokens at a time.

The block has two halves. Attention needs the whole row. The rest, which is the residual sums, the
MLP and its norms, treats each token alone, so only one tile's activations exist at once. The
backward pass recomputes each half once, as ordinary checkpointing does, and less the MLP's last
matmul, whose result no gradient needs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from finetune.data.batch import TILE
from finetune.models.blocks import MAX_GRAPHS, Checkpointing
from finetune.utils.device import fork_rng


def tile_tokens(tokens: int, tiles: int) -> int:
    """Return the tokens in each tile. The last tile may have fewer."""
    size = math.ceil(tokens / tiles)
    return min(size + -size % TILE, tokens) if size > TILE else size


def run_tiled(block: Any, hidden: Tensor, context: tuple[Any, ...], how: Checkpointing) -> Tensor:
    """Return the block's output, and save only `hidden`. `context` is what attention also takes."""
    if not torch.is_grad_enabled():
        return _Halves(block, context, how.tiles).forward(hidden, as_recomputed=False)
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    return _TiledBlock.apply(hidden, _Halves(block, context, how.tiles), how.offloader, *weights)


class _TiledBlock(torch.autograd.Function):
    """Takes the weights as inputs, so that DDP's and FSDP's hooks get each gradient once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, halves: "_Halves", offloader: Any, *weights: Tensor
    ) -> Tensor:
        ctx.halves, ctx.offloader, ctx.weights = halves, offloader, weights
        ctx.random_state = None
        if halves.has_dropout:
            ctx.random_state = torch.get_rng_state(), get_device_states(hidden)
        if offloader and any(ctx.needs_input_grad):
            ctx.stored = offloader.store(hidden)
        else:
            ctx.save_for_backward(hidden)
        return halves.forward(hidden, as_recomputed=halves.has_dropout)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        offloader = ctx.offloader
        hidden = offloader.load(vars(ctx).pop("stored")) if offloader else ctx.saved_tensors[0]
        # A GPU's backward pass has a thread of its own, which does not inherit the limit.
        with (
            torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS),
            _replaying(ctx.random_state, hidden.device),
            torch.enable_grad(),
        ):
            hidden_grad, *weight_grads = ctx.halves.backward(hidden, grads[0], ctx.weights)
        return hidden_grad, None, None, *weight_grads


@contextmanager
def _replaying(random_state: Any, device: torch.device) -> Iterator[None]:
    if random_state is None:
        yield
        return
    with fork_rng(device):
        torch.set_rng_state(random_state[0])
        set_device_states(*random_state[1])
        yield


class _Halves:
    """Runs the two halves of a `FusedBlock` on one micro-batch."""

    def __init__(self, block: Any, context: tuple[Any, ...], tiles: int) -> None:
        self.block, self.context, self.tiles = block, context, tiles
        self.has_dropout = block.training and block.has_dropout
        self.mean: Tensor | None = None

    def forward(self, hidden: Tensor, as_recomputed: bool) -> Tensor:
        """With `as_recomputed`, run the backward pass's graphs, which draw the same dropout."""

        def call(function: Callable[..., Tensor], *args: Any) -> Tensor:
            with torch.set_grad_enabled(as_recomputed):
                return self._call(function, *args).detach()

        attn_out = call(_attention, _leaf(hidden, as_recomputed), *self.context)
        self.mean = self.block.mlp_mean(hidden, attn_out, self.context[-1])
        output = _Joined(hidden)
        for tile in zip(self._split(hidden), self._split(attn_out), strict=True):
            output.append(call(_mlp, *(_leaf(part, as_recomputed) for part in tile), self.mean))
        return output.tensor

    def backward(self, hidden: Tensor, grad: Tensor, weights: Sequence[Tensor]) -> list[Any]:
        """Return the gradients of `hidden` and of each weight, given that of the output."""
        totals: list[Any] = [None] * len(weights)

        def differentiate(output: Tensor, its_grad: Any, *inputs: Tensor) -> Sequence[Tensor]:
            grads = torch.autograd.grad(output, [*inputs, *weights], its_grad, allow_unused=True)
            for index, part in enumerate(grads[len(inputs) :]):
                if part is not None:
                    totals[index] = part if totals[index] is None else totals[index] + part
            return grads[: len(inputs)]

        hidden = _leaf(hidden)
        attn_out = self._call(_attention, hidden, *self.context)
        hidden_grad, attn_grad = _Joined(hidden), _Joined(attn_out)
        tiles = zip(*map(self._split, (hidden, attn_out, grad.contiguous())), strict=True)
        for *tile, tile_grad in tiles:
            inputs = [_leaf(part) for part in tile]
            if self.has_dropout:
                grads = differentiate(self._call(_mlp, *inputs, self.mean), tile_grad, *inputs)
            else:
                seeded = self._call(_mlp_for_gradients, *inputs, self.mean, tile_grad)
                grads = differentiate(seeded, None, *inputs)
            hidden_grad.append(grads[0])
            attn_grad.append(grads[1])
            del grads
        [through_attention] = differentiate(attn_out, attn_grad.tensor, hidden)
        return [through_attention.add_(hidden_grad.tensor), *totals]

    def _call(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        return (_compiled(function) if self.block.compiled else function)(self.block, *args)

    def _split(self, tensor: Tensor) -> list[Tensor]:
        """Cut [batch, seq_len, size] into tiles of [1, tokens, size], outside autograd."""
        flat = tensor.detach().flatten(0, 1)[None]
        return [t.detach() for t in flat.split(tile_tokens(flat.shape[1], self.tiles), 1)]


class _Joined:
    """Collects tiles into a tensor of the shape of `like`. A single tile is not copied."""

    tensor: Tensor

    def __init__(self, like: Tensor) -> None:
        self._shape, self._filled = like.shape, 0

    def append(self, tile: Tensor) -> None:
        if tile.numel() == self._shape.numel():
            self.tensor = tile.reshape(self._shape).detach()
            return
        if not self._filled:
            self.tensor = tile.new_empty(self._shape)
        self.tensor.flatten(0, 1).narrow(0, self._filled, tile.shape[1]).copy_(tile[0])
        self._filled += tile.shape[1]


def _leaf(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def _attention(block: Any, *args: Any) -> Tensor:
    return block.attention_half(*args)


def _mlp(block: Any, hidden: Tensor, attn_out: Tensor, mean: Tensor | None) -> Tensor:
    return block.mlp_half(hidden, attn_out, mean)


def _mlp_for_gradients(
    block: Any, hidden: Tensor, attn_out: Tensor, mean: Tensor | None, grad: Tensor
) -> Tensor:
    """Return a scalar whose backward pass gives the output `grad`.

    The output itself is not used, so the compiler leaves out all that only it needs.
    """
    return _GivenGradient.apply(block.mlp_half(hidden, attn_out, mean), grad)


class _GivenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return grad.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from finetune.models.compiler import inductor

    return torch.compile(function, backend=inductor, fullgraph=True, dynamic=False)
