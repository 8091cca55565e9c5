"""Measure what bf16 weights and 8-bit AdamW cost in held-out loss, against fp32 AdamW.

    python benchmarks/rounding_cost.py data.train=FILE [--seeds 0 1 2] [KEY=VALUE ...]

It trains neox.yaml once for each seed and format, and scores each result with the reference.
"""

import argparse

import torch

from finetune.config import Config, load_config, with_values
from finetune.memory.fit import BF16, EIGHT_BIT
from finetune.training.inputs import load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare

FORMATS = {"bf16 weights": BF16, "8-bit moments": EIGHT_BIT, "both": BF16 | EIGHT_BIT}


def train(config: Config) -> tuple[float, int]:
    """Return the held-out loss, and how many parity checks failed."""
    torch.compiler.reset()
    inputs = load_inputs(config)
    setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group)
    trainer = Trainer(config, inputs.corpus, setup)
    trainer.train()
    assert setup.checker
    loss = setup.checker.reference.score(list(inputs.corpus.eval.examples))
    return loss, trainer.history.failed_checks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_intermixed_args()
    for seed in args.seeds:
        config = load_config("neox", ["train.steps=150", f"train.seed={seed}", *args.overrides])
        expected, failed = train(config)
        print(f"seed {seed}, fp32 AdamW: {expected:.4f}, {failed} checks failed", flush=True)
        for name, keys in FORMATS.items():
            loss, failed = train(with_values(config, keys))
            print(
                f"seed {seed}, {name}: {loss - expected:+.4f}, {failed} checks failed", flush=True
            )
