"""Run a stock model's dense MLPs and RMS norms on tiles of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.memory import reference as sizes
from finetune.models.hf_compat import is_linear, token_wise_modules
from finetune.models.lora import features
from finetune.parity.recompute import WHOLE, Chunk, ModuleWeights, even_slices, fill_in_chunks


def tile_layers(model: nn.Module) -> None:
    """Have each module that treats every token alone keep only its input on long examples."""
    for module in token_wise_modules(model):
        widths = [features(layer)[1] for layer in module.modules() if is_linear(layer)]
        weights = ModuleWeights(module)
        module.forward = partial(_run_tiled, module.forward, weights, max(widths, default=0))


def _run_tiled(
    forward: Callable[..., Any], weights: ModuleWeights, width: int, *args: Any, **kwargs: Any
) -> Any:
    if len(args) != 1 or kwargs or args[0].ndim < 2:
        return forward(*args, **kwargs)
    [hidden], tensors = args, weights.current()
    # A norm of queries or keys may have the heads before the tokens.
    dim = max(range(hidden.ndim - 1), key=hidden.size)
    tokens, before = hidden.shape[dim], (slice(None),) * dim
    if tokens <= sizes.MAX_UNCHUNKED_TOKENS:
        return forward(hidden)
    width = max(width, hidden.numel() // tokens)
    tiles = even_slices(tokens, sizes.chunk_elements(hidden.numel()) // width)
    if len(tiles) == 1:
        return forward(hidden)

    def run(tile: Tensor, *its_weights: Tensor) -> Any:
        with weights.replaced(its_weights):
            return forward(tile)

    first = hidden.narrow(dim, 0, 1)
    with torch.no_grad():
        sample = run(*(x.detach() for x in (first, *tensors)))
    if not isinstance(sample, Tensor) or sample.shape != first.shape:
        return forward(hidden)
    whole = [WHOLE] * len(tensors)
    chunks = [Chunk(run, [(*before, tile), *whole], (*before, tile)) for tile in tiles]
    return fill_in_chunks(torch.empty_like(hidden, dtype=sample.dtype), chunks, [hidden, *tensors])
