"""Measure how far fp8 training is from fp32. Its parity limits come from these figures.

    python benchmarks/fp8_cost.py model.name=NAME data.train=FILE [KEY=VALUE ...]

It trains neox.yaml in bf16 and in fp8, and scores both results with the reference. Without an fp8
GPU the casts are the same, and their products are summed in fp32. With `lora.rank` it measures
`model.quantization=fp8`, and scores the adapter on the stock base model.
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

from finetune.config import Config, load_config, with_values
from finetune.data.examples import Rows
from finetune.training.inputs import load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare

DEFAULTS = [
    *("train.precision=bf16", "train.steps=12", "train.lr=5e-5", "parity.every=6"),
    *("data.max_length=512", "data.eval_fraction=0.015", "attention.backend=eager"),
    "train.cuda_graphs=false",  # A graph would keep the kernels that it was captured with.
]


def train(config: Config, fp8: bool) -> str:
    if fp8 and config.lora.rank:
        config = with_values(config, {"model.quantization": "fp8"})
    inputs = load_inputs(config)
    with patch("finetune.memory.fit.require_fp8_hardware"):
        setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group)
    assert setup.checker
    model, reference = setup.runner.model, setup.checker.reference
    model.apply_kernels(replace(model.kernels, fp8=fp8 and not config.lora.rank))

    def held_out() -> str:
        examples = list(inputs.corpus.eval.examples)
        loss = reference.score(examples)
        if not reference.is_quantized:
            return f"{loss:.4f}"
        with reference.unquantized():
            return f"{reference.score(examples):.4f} ({loss:.4f} on the fp8 weights)"

    before = held_out()
    trainer = Trainer(config, replace(inputs.corpus, eval=Rows.of([])), setup)
    trainer.train()
    checks = [record for record in trainer.history.records if "parity/tokens" in record]

    def worst(name: str, ideal: float = 0) -> float:
        return max((check[f"parity/{name}"] for check in checks), key=lambda x: abs(x - ideal))

    return (
        f"blocks in {setup.plan.block_precision}; the worst of {len(checks)} checks: "
        f"loss {worst('loss_delta'):+.4f}, cosine {worst('grad_cosine', 1):.4f}, "
        f"norm ratio {worst('grad_norm_ratio', 1):.3f}, layer {worst('worst_layer_error'):.0%}; "
        f"held-out loss {before} -> {held_out()}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    config = load_config("neox", [*DEFAULTS, *parser.parse_args().overrides])
    for name in ("fp8", "bf16"):
        print(f"{name}: {train(config, name == 'fp8')}", flush=True)
