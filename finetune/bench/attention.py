"""Time each attention backend alone, on the model's heads and rows of several lengths."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from finetune.bench.options import ATTENTION_LENGTHS
from finetune.bench.workload import Workload, random_corpus
from finetune.config import Config, with_values
from finetune.distributed import join_group
from finetune.memory.allocator import release
from finetune.models import wrap_model
from finetune.models.load import empty_model
from finetune.ops.attention import BACKENDS
from finetune.ops.attention.autotune import Autotuner
from finetune.utils.device import DTYPE_NAMES, dtype_of, resolve_precision

log = logging.getLogger(__name__)

EXAMPLE_LENGTHS = {"full": "full", "packed": "mixed"}  # by the kind of row


def time_attention(
    config: Config, workload: Workload, lengths: Sequence[int] | None
) -> dict[str, Any]:
    """Time every backend that is correct, on about as many tokens at each sequence length."""
    device = join_group().device
    lengths = sorted(lengths or ATTENTION_LENGTHS[: None if device.type == "cuda" else 1])
    model = wrap_model(empty_model(workload.architecture(config)))
    dtype = dtype_of(resolve_precision(config.train.precision, device))
    # The layers without a sliding window cost the most, and may have larger heads.
    layer = max(model.attention_layers, key=lambda layer: layer.window is None)
    layer, times = layer._replace(window=None, dropout=0.0), []
    for kind, examples in EXAMPLE_LENGTHS.items():
        for seq_len in lengths:
            log.info("attention: %s rows of %d tokens", kind, seq_len)
            rows = lengths[-1] // seq_len
            keys = {"data.max_length": seq_len, "train.batch_size": rows, "train.steps": 4}
            corpus = random_corpus(examples, with_values(config, keys | {"data.packing": True}))
            spec = layer.spec(corpus.shape(rows), dtype, device)
            autotuner = Autotuner(spec, corpus.train[:rows])
            for name, backend in BACKENDS.items():
                figures = autotuner.run(backend, True).figures(name)
                times.append({"rows": kind, "length": seq_len} | figures)
            del autotuner
            torch.compiler.reset()  # Otherwise FlexAttention would hit the recompile limit.
            release()
    return {
        "tokens": lengths[-1],
        "heads": layer.num_heads,
        "key_heads": layer.num_kv_heads,
        "head_size": layer.head_dim,
        "precision": DTYPE_NAMES[dtype],
        "times": times,
    }
