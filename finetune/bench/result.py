"""What one contender measured."""

import statistics
from collections.abc import Sequence
from typing import Any

from finetune.artifacts.history import Metrics
from finetune.bench.options import WARM_UP_STEPS

Result = dict[str, Any]  # its figures, or why it has none under `failure`


def summarize(records: Sequence[Metrics], first_step_s: float) -> Result:
    """The median rates of the steps after the warm-up, and the peaks of memory."""
    timed = [record for record in records if record["step"] > WARM_UP_STEPS]
    result = {"last_loss": timed[-1]["train/loss"], "first_step_s": first_step_s}
    for key in timed[-1]:
        group, _, name = key.partition("/")
        if group == "perf":
            result[name] = statistics.median(record[key] for record in timed)
        elif group == "memory":
            result[name] = timed[-1][key]
    return result
