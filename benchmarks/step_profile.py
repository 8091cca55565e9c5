"""Profile one training step by kind of GPU kernel, on random weights and full rows.

python benchmarks/step_profile.py pythia-1.4b [KEY=VALUE ...]
"""

import argparse
import re
from collections import Counter

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.config import apply_overrides
from finetune.utils.process import request_expandable_segments
from finetune.utils.text import table

WARM_UP_STEPS = 4  # until the card's clock has settled
# A kernel is of the first kind whose pattern matches its name.
KINDS = {
    "the matmul with the softmax": "softmax_matmul|GemmMod__exponentials",
    "matmuls with GELU or SwiGLU": "mlp_matmul|GemmMod",
    "attention": "cudnn|flash|flex_attention|fmha",
    "other matmuls": "nvjet|gemm|cutlass|cublas|fp8_matmul",
    "fp8 casts and scales": "fp8_cast|amax",
    "norms": "layer_?norm|rms_norm",
    "activation": "swiglu|silu|gelu",
    "rotary": "rotary",
    "cross entropy": "cross_entropy|target_logit|copy_rows",
    "AdamW, clipping, zeroing": "multi_tensor|adamw",
    "residuals, casts, biases": "",
}


def profile(shape: str, overrides: list[str]) -> str:
    request_expandable_segments()
    import torch

    from finetune.bench.workload import Workload

    config = apply_overrides(DEFAULTS | {"parity.every": 0}, overrides)
    trainer = Workload(shape, "full").trainer(config)
    for step in range(1, WARM_UP_STEPS + 1):
        trainer.train_step(step)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        rate = trainer.train_step(WARM_UP_STEPS + 1)["perf/tokens_per_s"]
    spent: Counter[str] = Counter()
    for event in recorded.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kind = next(k for k, pattern in KINDS.items() if re.search(pattern, event.name, re.I))
            spent[kind] += event.device_time
    step_us = 1e6 * config.train.batch_size * config.data.max_length / rate
    parts = [*spent.most_common(), ("idle", step_us - spent.total()), ("the step", step_us)]
    return table([(kind, f"{us / 1000:6.0f} ms", f"{us / step_us:6.1%}") for kind, us in parts])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    print(profile(args.shape, args.overrides))
