"""Read a stock NeoX model: its rotary tables, and what passes through its projections."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from torch import Tensor, nn
from transformers import PreTrainedModel


def rotary_tables(model: PreTrainedModel, like: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """The cosines and sines for `rotary_split`, in the dtype of `like`."""
    # The stock tables honour any rotary scaling. They hold each angle twice.
    tables = model.gpt_neox.rotary_emb(like, positions)
    return tuple(table.chunk(2, -1)[0].contiguous() for table in tables)


def hooked(linears: Iterable[nn.Linear], hook: Callable[..., Tensor | None]) -> ExitStack:
    """A context in which each of `linears` has the forward hook."""
    hooks = ExitStack()
    for linear in linears:
        hooks.enter_context(linear.register_forward_hook(hook))
    return hooks


def visit_projections(
    model: PreTrainedModel, input_ids: Tensor, visit: Callable[[nn.Linear, Tensor, Tensor], None]
) -> None:
    """Run [1, length], and show `visit` each layer's QKV projection with its input and output."""
    projections = (block.attention.query_key_value for block in model.gpt_neox.layers)
    with hooked(projections, lambda projection, inputs, qkv: visit(projection, inputs[0], qkv)):
        model.gpt_neox(input_ids, use_cache=False)
