"""Measure the routing gaps that rounding causes, beside those of a faulty router.

    python benchmarks/routing_ties.py [KEY=VALUE ...]

The model is SmolLM2-135M as a mixture of experts, so that the routers see a trained model's hidden
states. Each MLP becomes the shared expert, and slices of it become 64 routed experts.
"""

import argparse
import tempfile
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2MoeConfig

from finetune.config import load_config
from finetune.data.batch import first_rows
from finetune.parity import routing
from finetune.training.inputs import load_inputs
from finetune.training.setup import prepare
from finetune.utils.text import table

BASE, EXPERTS, TOP_K = "HuggingFaceTB/SmolLM2-135M", 64, 8
SHARED_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "rms_norm_eps", "rope_parameters", "tie_word_embeddings"),
)
# Each maps the router's logits, [tokens, experts], to those that a faulty router would choose by.
FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "the ninth expert for the eighth": lambda logits: logits.scatter(
        1, logits.topk(TOP_K).indices[:, -1:], -torch.inf
    ),
    "the next token's experts": lambda logits: logits.roll(1, 0),
}


@torch.no_grad()
def save_mixture(folder: str) -> None:
    torch.manual_seed(0)
    dense = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = Qwen2MoeConfig.from_dict(
        {key: getattr(dense.config, key) for key in SHARED_KEYS},
        qkv_bias=False,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=dense.config.intermediate_size // EXPERTS,
        shared_expert_intermediate_size=dense.config.intermediate_size,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.load_state_dict(dense.state_dict(), strict=False)
    for block, source in zip(model.model.layers, dense.model.layers, strict=True):
        moe, mlp = block.mlp, source.mlp
        moe.shared_expert.load_state_dict(mlp.state_dict())
        moe.shared_expert_gate.weight.zero_()
        moe.shared_expert.down_proj.weight *= 2  # That gate is now 0.5.
        halves = (
            layer.weight.unflatten(0, (EXPERTS, -1)) for layer in (mlp.gate_proj, mlp.up_proj)
        )
        moe.experts.gate_up_proj.copy_(torch.cat(list(halves), 1))
        moe.experts.down_proj.copy_(
            mlp.down_proj.weight.unflatten(1, (EXPERTS, -1)).transpose(0, 1)
        )
        moe.gate.weight.normal_(std=0.1)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)


def misrouting(router: Any, fault: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    def forward(hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = (hidden @ router.weight.T).float()
        chosen = fault(logits).topk(TOP_K).indices
        return logits, logits.softmax(-1).gather(1, chosen), chosen

    return forward


def measure(folder: str, overrides: list[str]) -> str:
    keys = ["train.precision=bf16", "train.compile=false", "data.max_length=512"]
    keys += ["train.cuda_graphs=false"]  # A graph would keep the routers that it was captured with.
    config = load_config("neox", [f"model.name={folder}", *keys, *overrides])
    inputs = load_inputs(config)
    setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group)
    rows = first_rows(inputs.corpus.train, config.parity.tokens)
    lines = [("", "ties", "errors", "largest gap", "cosine", "worst layer", "")]

    def check(label: str) -> None:
        assert setup.checker
        result = setup.checker.check(rows)
        figures = (
            "{routing_ties:.2%} {routing_errors:.2%} {routing_max_gap:.3f} {grad_cosine:.5f} "
            "{worst_layer_error:.1%}".format(**result.figures())
        )
        ties, errors, gap, cosine, worst = figures.split()
        verdict = "FAIL" if result.faults(config.limits) else "pass"
        lines.append((label, ties, errors, gap, cosine, worst, verdict))

    check("rounding")
    with patch.dict(routing.MAX_TIE_GAP, dict.fromkeys(routing.MAX_TIE_GAP, 0)):
        check("rounding, ties not followed")
    routers = [block.mlp.gate for block in setup.runner.model.model.model.layers]
    for label, fault in FAULTS.items():
        for router in routers:
            router.forward = misrouting(router, fault)
        check(label)
    return table(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save_mixture(scratch)
        print(measure(scratch, arguments.overrides))
