import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from finetune.config.schema import LoraConfig
from finetune.models import wrap_model
from finetune.models.lora import add_adapters
from finetune.models.storage import quantize
from finetune.training.throughput import Throughput
from tests.support import VOCABULARY, rows_of, tiny_model

HEADS = {"head_dim": 32, "num_key_value_heads": 1}
EXPERTS = HEADS | {"num_local_experts": 8, "num_experts_per_tok": 2}
PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}


def flops(model, length):
    return Throughput(wrap_model(model), 1).metrics(rows_of([length]), 1)["perf/mfu"]


def flops_per_token(model):
    """Take the attention's part, which grows with the square of a short length, away."""
    return (4 * flops(model, 1) - flops(model, 2)) / 2


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("gpt_neox", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32}),
        ("gpt_oss", EXPERTS),
        ("gemma4_text", HEADS | PER_LAYER | {"global_head_dim": 64}),
    ],
)
def test_the_weights_flops_are_those_that_pytorch_counts(model_type, sizes):
    model = tiny_model(model_type, **sizes)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(2, 7)[None], use_cache=False).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    counted = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert flops_per_token(model) == counted / 5


def test_attention_counts_the_tokens_that_a_layer_can_see():
    layers = ["sliding_attention", "full_attention"]
    model = tiny_model("gemma3_text", **HEADS, sliding_window=16, layer_types=layers)
    distance = torch.arange(200)[:, None] - torch.arange(200)
    pairs = (distance >= 0).sum() + ((distance >= 0) & (distance < 16)).sum()
    attention = flops(model, 200) - 200 * flops_per_token(model)
    assert attention == pytest.approx(12 * 64 * pairs.item(), rel=0.01)


def test_quantized_matrices_count_with_their_logical_size():
    plain, quantized = (tiny_model("gpt_oss", **EXPERTS) for _ in range(2))
    quantize(quantized, torch.device("cpu"), keep_originals=False)
    for model in (plain, quantized):
        add_adapters(model, LoraConfig(rank=4), seed=0)
    assert flops(quantized, 10) == flops(plain, 10)
