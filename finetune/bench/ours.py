"""Our side of a benchmark: the real trainer, with all that comes before its first step."""

import time

from finetune.artifacts.history import Metrics
from finetune.bench.result import Result, summarize
from finetune.bench.workload import Workload
from finetune.config import Config
from finetune.distributed import join_group
from finetune.memory.allocator import probe_allocator
from finetune.training.loop import Trainer
from finetune.training.setup import prepare


def run_ours(config: Config, workload: Workload, started: float, expandable: bool) -> Result:
    """`started`: the time at which this process was asked for."""
    group, ends = join_group(), {}
    if group.device.type == "cuda":
        probe_allocator(group.device, expandable)
    corpus = workload.corpus(config)
    setup = prepare(config, corpus, workload.model(config, group.device), group)

    def note(record: Metrics, _: bool) -> None:
        ends[record["step"]] = time.time()

    trainer = Trainer(config, corpus, setup, note)
    trainer.train()
    history = trainer.history
    checks = [record for record in history.records if "parity/seconds" in record]
    parity = {
        "parity_checks": [{k: v for k, v in r.items() if k.startswith("parity/")} for r in checks],
        "parity_failures": history.failed_checks,
    }
    return setup.plan.to_json() | summarize(history.records, ends[1] - started) | parity
