"""Tell a near-tie in a mixture of experts' routing from a fault.

A router takes the top k of its scores, so where two are nearly equal, rounding decides which expert
a token gets. That changes the gradient by far more than rounding does, although either choice is
right. The reference therefore computes its own scores, and takes the fast path's experts for a
token if none of them scores much below its own last choice. Otherwise it keeps its own, and counts
the token as misrouted.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from finetune.distributed import Group
from finetune.models.blocks import blocks_of
from finetune.models.experts import count_experts, experts_of
from finetune.models.routing import Routes

# The widest gap that is a tie, in standard deviations of the token's scores over all experts.
# docs/measurements.md has the gaps that rounding causes.
MAX_TIE_GAP = {torch.float32: 1e-3, torch.float16: 0.5, torch.bfloat16: 0.5}


class RoutingResult(NamedTuple):
    """How the routing differed from the reference's. The first two are fractions of all choices."""

    routing_ties: float  # The choices differed within a near-tie.
    routing_errors: float  # They differed by more.
    routing_max_gap: float


class RouteFollower(TorchFunctionMode):
    """Stands in for the routers' `topk` in the reference. Every rank passes the routes it saw."""

    def __init__(self, routes: Routes, dtype: torch.dtype, group: Group) -> None:
        super().__init__()
        self._routes = {ids: own for part in group.all_gather(routes) for ids, own in part.items()}
        self._max_gap, self._group = MAX_TIE_GAP[dtype], group
        self._example: tuple[int, ...] = ()
        self._layer = self._num_experts = 0
        self._gaps: dict[tuple[tuple[int, ...], int], Tensor] = {}  # by example and layer

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Follow the routes in `model`, which must run the same examples, one at a time."""
        layers = {experts: index for index, experts in enumerate(experts_of(model))}
        with ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(self._start, with_kwargs=True))
            for block in blocks_of(model):
                for experts in experts_of(block)[:1]:
                    enter = partial(self._enter, layers[experts], count_experts(experts))
                    hooks.enter_context(block.register_forward_pre_hook(enter))
                    hooks.enter_context(block.register_forward_hook(self._exit, always_call=True))
            yield

    def result(self) -> RoutingResult | None:
        """Return the result over all ranks, or None if no router was seen to call `topk`."""
        own = [gaps.cpu() for gaps in self._gaps.values()]
        if not (parts := [gaps for part in self._group.all_gather(own) for gaps in part]):
            return None
        gaps = torch.cat(parts)
        errors = ~(gaps <= self._max_gap)
        ties = (gaps > 0) & ~errors
        return RoutingResult(
            ties.float().mean().item(), errors.float().mean().item(), gaps.max().item()
        )

    def _start(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._example = tuple(kwargs["input_ids"][0].tolist())

    def _enter(self, layer: int, num_experts: int, *_: Any) -> None:
        self._layer, self._num_experts = layer, num_experts
        self.__enter__()

    def _exit(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, chosen = args[0], self._routes[self._example][self._layer].long().to(args[0].device)
        rows, count, top_k = len(chosen), scores.shape[-1], result.indices.shape[-1]
        if scores.numel() != rows * count or self._num_experts % count:
            return result
        if count < self._num_experts:
            indices = self._follow_groups(scores.detach().view(rows, count), chosen, top_k)
        elif top_k == chosen.shape[1]:
            indices = self._follow_experts(
                scores.detach().view(rows, count), chosen, result.indices
            )
        else:
            return result
        indices = indices.view(result.indices.shape)
        return torch.return_types.topk((scores.gather(-1, indices), indices))

    def _follow_experts(self, scores: Tensor, chosen: Tensor, own: Tensor) -> Tensor:
        """Choose between two sets of experts, [tokens, top_k], by `scores`, [tokens, experts]."""
        own = own.view(chosen.shape)
        shortfall = scores.gather(1, own).amin(1) - scores.gather(1, chosen).amin(1)
        spread = scores.nan_to_num(neginf=0).std(1).clamp(min=torch.finfo().tiny)
        self._gaps[self._example, self._layer] = gaps = shortfall / spread
        return torch.where((gaps <= self._max_gap)[:, None], chosen, own)

    def _follow_groups(self, scores: Tensor, chosen: Tensor, top_k: int) -> Tensor:
        """Break near-ties in favour of the groups of the `chosen` experts, [tokens, their top_k].

        DeepSeek's router first takes the `top_k` of these `scores`, [tokens, groups of experts].
        """
        groups = chosen // (self._num_experts // scores.shape[1])
        is_needed = torch.zeros_like(scores).scatter(1, groups, 1)
        return (scores + is_needed * self._max_gap * scores.std()).topk(top_k).indices
