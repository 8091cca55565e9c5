"""Tokens a second, and the share of the GPU's peak rate that they stand for."""

from collections.abc import Sequence

from finetune.data.batch import Row, count_tokens
from finetune.models import CausalLM


class Throughput:
    """Counts 6 FLOPs a matmul weight, 4 if it is frozen, and 6 x layers x width x length for
    causal attention.
    """

    def __init__(self, model: CausalLM, peak_flops: float | None) -> None:
        """`peak_flops`: of all devices together, in half precision."""
        matrices = {weight for weight in model.parameters() if weight.ndim > 1}
        embedding = model.model.get_input_embeddings().weight
        if embedding is not model.model.get_output_embeddings().weight:
            matrices.remove(embedding)  # a look-up, not a matmul
        self._per_token = sum(
            w.numel() * (6 if w.requires_grad else 4) * (1 if w.is_floating_point() else 2)
            for w in matrices  # a byte of codes holds two weights
        )
        self._per_pair = 6 * model.num_layers * model.num_heads * model.head_dim
        self._peak = peak_flops

    def metrics(self, rows: Sequence[Row], seconds: float) -> dict[str, float]:
        tokens = count_tokens(rows)
        metrics = {"perf/tokens_per_s": tokens / seconds}
        if self._peak:
            pairs = sum(len(example.input_ids) ** 2 for row in rows for example in row)
            flops = tokens * self._per_token + pairs * self._per_pair
            metrics["perf/mfu"] = flops / seconds / self._peak
        return metrics
