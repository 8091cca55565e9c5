"""Let stock modules run on weights that are stored elsewhere, or in another format."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.storage import blocks_of, in_fp32, owned_weights

Place = tuple[nn.Module, str, nn.Parameter]  # a module, its name for a weight, and that weight
Reader = Callable[[nn.Module, Tensor], Tensor]


def while_running(part: nn.Module, places: Iterable[Place], read: Reader) -> ExitStack:
    """While `part` runs, each place holds what `read` makes of its weight, and gradients flow
    through that. Closing the result ends it.
    """
    held = list(places)

    def present(*_: Any) -> None:
        for module, name, weight in held:
            module._parameters[name] = read(module, weight)  # type: ignore[assignment]

    def withdraw(*_: Any) -> None:
        for module, name, weight in held:
            module._parameters[name] = weight

    hooks = ExitStack()
    if held:
        hooks.enter_context(part.register_forward_pre_hook(present))
        # A recomputation ends early, with an exception.
        hooks.enter_context(part.register_forward_hook(withdraw, always_call=True))
    return hooks


def by_block(model: nn.Module, wanted: Callable[[Tensor], bool], read: Reader) -> ExitStack:
    """`while_running` for the wanted weights of each block, and of each module outside them."""
    hooks, blocks = ExitStack(), blocks_of(model)
    owner = {module: block for block in blocks for module in block.modules()}
    parts: dict[nn.Module, list[Place]] = {}
    for place in owned_weights(model):
        if wanted(place[2]):
            parts.setdefault(owner.get(place[0], place[0]), []).append(place)
    for part, places in parts.items():
        hooks.enter_context(while_running(part, places, read))
    return hooks


@contextmanager
def streamed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A model in host memory can run on `device` in fp32, without gradients, however large it is.

    Its vectors move there for good. Its matrices are there as copies, one block's at a time.
    """
    for vector in (weight for weight in model.parameters() if weight.ndim <= 1):
        vector.data = vector.data.to(device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    with by_block(model, lambda weight: weight.ndim > 1, partial(in_fp32, device=device)):
        yield
