"""Tokens per second, and model FLOPs utilization (MFU)."""

import math
from collections import Counter
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from finetune.data.batch import Row, count_tokens
from finetune.models import CausalLM
from finetune.models.experts import active_share
from finetune.models.multimodal import non_text_weights
from finetune.models.storage import matrix_shape, weight_slots


class Throughput:
    """Counts, per token, 6 FLOPs for each matmul weight that it meets (4 if that is frozen), and
    for each token that it attends to, 6 x num_heads x (head_dim + value_dim) in each layer.

    Linear attention counts only with its weights. `peak_flops` is for all GPUs together.
    """

    def __init__(self, model: CausalLM, peak_flops: float | None) -> None:
        sizes = _active_sizes(model.model)
        self._per_token = sum(size * (6 if w.requires_grad else 4) for w, size in sizes.items())
        self._per_pair = Counter[int | None]()  # by the layers' window
        for layer in model.attention_layers:
            head_sizes = layer.head_dim + (layer.value_dim or layer.head_dim)
            self._per_pair[layer.window] += 6 * layer.num_heads * head_sizes
        self._peak = peak_flops

    def metrics(
        self, rows: Sequence[Row], seconds: float, shared: Sequence[int] = ()
    ) -> dict[str, float]:
        """`shared` has the length of each prefix that an example did not compute again."""
        tokens = count_tokens(rows)
        computed = tokens - sum(shared)
        metrics = {"perf/tokens_per_s": tokens / seconds, "perf/computed_tokens": computed}
        if self._peak:
            lengths = [len(example.input_ids) for row in rows for example in row]
            flops = computed * self._per_token
            for window, per_pair in self._per_pair.items():
                flops += per_pair * sum(_causal_pairs(length, window) for length in lengths)
                flops -= per_pair * sum(_causal_pairs(length, window) for length in shared)
            metrics["perf/mfu"] = flops / seconds / self._peak
        return metrics


def _active_sizes(model: PreTrainedModel) -> dict[nn.Parameter, float]:
    """Return, for each matrix of the text model, how many of its weights multiply one token."""
    shares, towers, sizes = active_share(model), non_text_weights(model), {}
    for module, name, weight in weight_slots(model):
        # A tied embedding is counted with the lm_head. The experts' biases have two dimensions.
        is_look_up = isinstance(module, nn.Embedding) or name.endswith("bias")
        if weight.ndim > 1 and not is_look_up and weight not in towers:
            sizes[weight] = math.prod(matrix_shape(module, name)) * shares.get(module, 1)
    return sizes


def _causal_pairs(length: int, window: int | None) -> float:
    """Return the area of an example's causal mask: a triangle, less what lies beyond the window."""
    return (length**2 - max(length - (window or length), 0) ** 2) / 2
