"""Tokens per second, and model FLOPs utilization (MFU)."""

from collections.abc import Sequence

from finetune.data.batch import Row, count_tokens
from finetune.models import CausalLM


class Throughput:
    """Counts, per token, 6 FLOPs for each matmul weight (4 if it is frozen), and
    6 x layers x hidden_size x seq_len for causal attention. `peak_flops` is for all GPUs together.
    """

    def __init__(self, model: CausalLM, peak_flops: float | None) -> None:
        matrices = {weight for weight in model.parameters() if weight.ndim > 1}
        embedding = model.model.get_input_embeddings().weight
        if embedding is not model.model.get_output_embeddings().weight:
            matrices.remove(embedding)  # An untied embedding is only a look-up.
        self._per_token = sum(
            w.numel() * (6 if w.requires_grad else 4) * (1 if w.is_floating_point() else 2)
            for w in matrices  # A byte of NF4 holds two weights.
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
