"""Measure how far fp8 training is from fp32. Its parity limits come from these figures.

    python benchmarks/fp8_cost.py model.name=NAME data.train=FILE [KEY=VALUE ...]

It trains neox.yaml in bf16 and in fp8, and scores both results with the reference. Without an fp8
GPU the casts are the same, and their products are summed in fp32.
"""

import argparse
from dataclasses import replace

from finetune.config import Config, load_config
from finetune.data.examples import Rows
from finetune.training.inputs import load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare

DEFAULTS = [
    *("train.precision=bf16", "train.steps=12", "train.lr=5e-5", "parity.every=6"),
    *("data.max_length=512", "data.eval_fraction=0.015", "attention.backend=eager"),
]


def train(config: Config, fp8: bool) -> str:
    inputs = load_inputs(config)
    setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group)
    model = setup.runner.model
    model.apply_kernels(replace(model.kernels, fp8=fp8))
    trainer = Trainer(config, replace(inputs.corpus, eval=Rows.of([])), setup)
    trainer.train()
    checks = [record for record in trainer.history.records if "parity/tokens" in record]

    def worst(name: str, ideal: float = 0) -> float:
        return max((check[f"parity/{name}"] for check in checks), key=lambda x: abs(x - ideal))

    assert setup.checker
    held_out = setup.checker.reference.score(list(inputs.corpus.eval.examples))
    return (
        f"blocks in {setup.plan.block_precision}; the worst of {len(checks)} checks: "
        f"loss {worst('loss_delta'):+.4f}, cosine {worst('grad_cosine', 1):.4f}, "
        f"norm ratio {worst('grad_norm_ratio', 1):.3f}, layer {worst('worst_layer_error'):.0%}; "
        f"held-out loss {held_out:.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    config = load_config("neox", [*DEFAULTS, *parser.parse_args().overrides])
    for name in ("fp8", "bf16"):
        print(f"{name}: {train(config, name == 'fp8')}", flush=True)
