"""Distil for a few steps with random weights, and compare the memory plan with the allocator.

    python benchmarks/distill_memory.py [--student SHAPE] [--teacher SHAPE] [KEY=VALUE ...]

The exit status is 1 if a parity check fails, or if the estimate is over 10% off the peak.
"""

import argparse
import sys
from tempfile import TemporaryDirectory

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import architecture, random_corpus, random_model
from finetune.config import apply_overrides, with_values
from finetune.distributed import join_group
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.utils.console import console_log
from finetune.utils.process import request_expandable_segments

SETTINGS = {"train.objective": "distill", "train.steps": 4, "train.batch_size": 4}
MAX_ERROR = 0.1


def train(args: argparse.Namespace, folder: str) -> Trainer:
    """Train with a teacher whose config is in `folder`, and whose weights are only in memory."""
    config = apply_overrides(DEFAULTS | SETTINGS | {"distill.teacher": folder}, args.overrides)
    group, teacher_config = join_group(), architecture(args.teacher, config, args.layers)
    teacher_config.save_pretrained(folder)
    # With LoRA, a random model has the half-precision matrices of a published checkpoint.
    frozen = with_values(config, {"lora.rank": 1, "train.seed": config.train.seed + 1})
    teacher = random_model(args.teacher, frozen, group.device, args.layers)
    student = random_model(args.student, config, group.device, args.layers)
    vocab_size = min(model.config.get_text_config().vocab_size for model in (student, teacher))
    corpus = random_corpus("mixed", config, vocab_size)
    trainer = Trainer(config, corpus, prepare(config, corpus, student, group, teacher=teacher))
    trainer.train()
    return trainer


def report(trainer: Trainer) -> bool:
    """Print the figures, and return True if parity and the estimate hold."""
    records, estimate = trainer.history.records, trainer.plan.estimated_gib or 0
    for record in records:
        if "parity/grad_cosine" in record:
            parity = (f"{k[7:]} {v:.5g}" for k, v in record.items() if k.startswith("parity/"))
            print(f"parity at step {record['step']}: {', '.join(parity)}")
    print("parity FAILED" if trainer.history.failed_checks else "parity holds")
    print(f"{records[-1]['perf/tokens_per_s']:,.0f} tokens/s in the last step")
    error, memory = 0.0, f"{estimate:.2f} GiB estimated"
    if peak := records[-1].get("memory/allocated_gib"):
        error = estimate / peak - 1
        memory += f" ({error:+.1%}), {peak:.2f} allocated"
    print(f"{memory}; CUDA graphs {'on' if trainer.plan.cuda_graphs else 'off'}")
    return not trainer.history.failed_checks and abs(error) <= MAX_ERROR


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--student", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--teacher", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--layers", type=int, help="keep only this many layers of each model")
    request_expandable_segments()
    with TemporaryDirectory() as scratch, console_log():
        sys.exit(0 if report(train(parser.parse_intermixed_args(), scratch)) else 1)
