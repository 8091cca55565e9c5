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
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner
from finetune.utils.device import DTYPE_NAMES, dtype_of, resolve_precision

log = logging.getLogger(__name__)

KINDS = {"full": "full", "packed": "mixed"}  # of rows, with their examples' lengths


def time_attention(
    config: Config, workload: Workload, lengths: Sequence[int] | None
) -> dict[str, Any]:
    """Every call has about as many tokens as the longest row. Only a right result gets a time."""
    device = join_group().device
    lengths = sorted(lengths or ATTENTION_LENGTHS[: None if device.type == "cuda" else 1])
    model = wrap_model(empty_model(workload.architecture(config)))
    dtype = dtype_of(resolve_precision(config.train.precision, device))
    group, times = model.num_heads // model.num_kv_heads, []
    for kind, examples in KINDS.items():
        for length in lengths:
            log.info("attention: %s rows of %d tokens", kind, length)
            rows = lengths[-1] // length
            keys = {"data.max_length": length, "train.batch_size": rows, "train.steps": 4}
            corpus = random_corpus(examples, with_values(config, keys | {"data.packing": True}))
            shape = corpus.shape(rows)
            spec = AttentionSpec(
                shape, model.num_heads, model.head_dim, dtype, device, gqa_groups=group
            )
            trial = Autotuner(spec, corpus.train[:rows])
            for name, backend in BACKENDS.items():
                times.append(
                    {"rows": kind, "length": length} | trial.run(backend, True).figures(name)
                )
            del trial
            torch.compiler.reset()  # or flex's graphs would count towards the limit on recompiles
            release()
    return {
        "tokens": lengths[-1],
        "heads": model.num_heads,
        "key_heads": model.num_kv_heads,
        "head_size": model.head_dim,
        "precision": DTYPE_NAMES[dtype],
        "times": times,
    }
