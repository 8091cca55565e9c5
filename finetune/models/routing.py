"""Record how an MoE model routes its tokens, and compute the routers' load-balancing loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Batch, Tree
from finetune.models.blocks import blocks_of, replace_forward
from finetune.models.experts import experts_of
from finetune.models.hf_compat import aux_loss_coefficient, experts_per_token, routers_of
from finetune.utils.errors import InputError

# This maps an example's token ids to each MoE layer's chosen experts, [tokens, top_k].
Routes = dict[tuple[int, ...], list[Tensor]]


@dataclass
class _Recorder:
    """Takes a tensor out of a block. The compiler makes it one more output of the block's graph."""

    forward: Callable[..., Any]  # the module's forward method from before it was wrapped
    output_index: int | None = None  # where a router's output has the logits, if they are wanted
    in_fp32: bool = False
    tensor: Tensor | None = None


class Routing:
    """Wraps the routers and experts of one model instance. A dense model is left as it is."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.aux_loss_coefficient = aux_loss_coefficient(model.config)
        self._top_k = experts_per_token(model.config)
        self._routes: Routes | None = None
        self._chosen = [_wrap(experts, _run_experts) for experts in experts_of(model)]
        self._static_chosen: list[Tensor] = []
        self._logits = []
        for router, index in routers_of(model).items():
            self._logits.append(recorder := _wrap(router, _run_router))
            recorder.output_index = index if self.aux_loss_coefficient else None
            # Some models name a whole MoE layer as the source of the logits.
            recorder.in_fp32 = all(weight.ndim <= 2 for weight in router.parameters())
        if not self.aux_loss_coefficient:
            return
        if not self._logits:
            raise InputError(
                "model.name: its config asks for the routers' load-balancing loss, and the model "
                "names no routers. Set output_router_logits to false in a copy of its config.json."
            ).shared()
        for block in blocks_of(model):
            # Recomputed logits would keep all of the block's recomputed activations alive.
            vars(block)["after_recomputing"] = self._forget_logits

    def aux_losses(self, batch: Batch) -> Tensor | None:
        """Return each example's load-balancing loss, or None if the config asks for none.

        It is the loss that transformers gives the example alone, so packing, shared prefixes and
        the micro-batch change nothing.
        """
        if not self.aux_loss_coefficient:
            return None
        layers = [recorder.tensor for recorder in self._logits if recorder.tensor is not None]
        self._forget_logits()
        positions = batch.positions.flatten()
        probabilities = choices = layers[0].new_zeros(len(positions), layers[0].shape[-1]).float()
        for logits in layers:
            softmax = logits.flatten(0, -2).float().softmax(-1)
            chosen = softmax.topk(self._top_k).indices
            probabilities = probabilities + softmax
            choices = choices.scatter_add(1, chosen, softmax.new_ones(chosen.shape))
        rows = len(layers) * (positions[batch.last_tokens] + 1)
        overlap = (batch.sum_by_example(probabilities.T) * batch.sum_by_example(choices.T)).sum(0)
        return (choices.shape[1] * overlap / rows**2).float()

    @contextmanager
    def recording(self) -> Iterator[Routes]:
        """Collect the routes of each example that is run inside this context, in host memory."""
        self._routes = {}
        try:
            yield self._routes
        finally:
            self._routes = None

    def keep_choices(self) -> None:
        """Copy a forward pass's choices of experts to buffers that a CUDA graph can keep using."""
        chosen = [recorder.tensor for recorder in self._chosen if recorder.tensor is not None]
        if [layer.shape for layer in chosen] != [layer.shape for layer in self._static_chosen]:
            self._static_chosen = [torch.empty_like(layer) for layer in chosen]
        if chosen:
            torch._foreach_copy_(self._static_chosen, chosen)

    def record(self, rows: Sequence[Tree], seq_len: int) -> None:
        """Add the last forward pass's routes to those of `recording`, if that is active."""
        if self._routes is None or not self._static_chosen:
            return
        layers = [layer.cpu() for layer in self._static_chosen]
        for number, tree in enumerate(rows):
            for index, _, path in tree.paths():
                ids, tokens = tree.examples[index].input_ids, path + number * seq_len
                self._routes[tuple(ids.tolist())] = [layer[tokens] for layer in layers]

    def _forget_logits(self) -> None:
        for recorder in self._logits:
            recorder.tensor = None


def _wrap(module: Any, function: Callable[..., Any]) -> _Recorder:
    module.recorder = _Recorder(module.forward)
    replace_forward(module, function)
    return module.recorder


def _run_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    experts.recorder.tensor = chosen
    return experts.recorder.forward(hidden, chosen, weights)


def _run_router(router: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a router outside autocast, where bf16's few bits would make many of its logits equal."""
    recorder = router.recorder
    if recorder.in_fp32 and args:
        with torch.autocast(args[0].device.type, enabled=False):
            output = recorder.forward(args[0].float(), *args[1:], **kwargs)
    else:
        output = recorder.forward(*args, **kwargs)
    if recorder.output_index is not None:
        recorder.tensor = output[recorder.output_index] if isinstance(output, tuple) else output
    return output
