import copy
import importlib.util
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.integrations import hub_kernels

from finetune.data.batch import BatchShape, collate
from finetune.models.linear_attention import LinearAttention, use_torch_kernels
from tests.support import DEVICE, relative_error, rows_of, tiny_model

SHAPE = BatchShape(2, 150, 100, 4)
LENGTHS = [70, 2, 56, 22], [3, 100]
SIZES = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    # On Hopper, fla needs no autotuning for heads of 128.
    "linear_key_head_dim": 128 if DEVICE.type == "cuda" else 16,
    "linear_value_head_dim": 128 if DEVICE.type == "cuda" else 32,
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
MODELS = {"qwen3_5_text": {}, "qwen3_5_moe_text": EXPERTS, "qwen3_next": EXPERTS}


def build(model_type="qwen3_5_text"):
    model = tiny_model(model_type, **SIZES | MODELS[model_type]).to(DEVICE)
    use_torch_kernels(model)
    linear_attention = LinearAttention(model)
    for layer in linear_attention.layers:  # from heads that remember to heads that forget at once
        layer.A_log.data = torch.linspace(-5, 2, 4, device=DEVICE)
    return linear_attention


def positions_of(lengths):
    return collate(rows_of(*lengths), SHAPE, DEVICE).positions


def errors(call, layer, stock, lengths):
    """Compare the output and all gradients of a packed batch with `stock` on each example alone."""
    hidden, grad = torch.randn(2, SHAPE.batch_size, SHAPE.seq_len, 64, device=DEVICE)
    hidden.requires_grad_()
    packed, alone = call(hidden), torch.zeros_like(hidden)
    is_real = torch.zeros_like(hidden, dtype=torch.bool)
    for index, row in enumerate(lengths):
        for count, length in enumerate(row):
            span = slice(index, index + 1), slice(sum(row[:count]), sum(row[:count]) + length)
            alone[span], is_real[span] = stock(hidden[span]), True
    actual, expected = (
        (output, *torch.autograd.grad(output, [hidden, *module.parameters()], grad))
        for output, module in ((packed.float() * is_real, layer), (alone, stock))
    )
    return list(map(relative_error, actual, expected))


@pytest.mark.parametrize("model_type", MODELS)
def test_a_packed_layer_matches_the_stock_layer_on_each_example(model_type):
    linear_attention = build(model_type)
    assert len(linear_attention.layers) == 2
    layer = linear_attention.layers[0]
    stock = copy.deepcopy(layer)
    linear_attention.fuse()
    linear_attention.start(positions_of(LENGTHS))
    assert max(errors(layer, layer, stock, LENGTHS)) < 1e-4


def test_unfuse_restores_the_stock_layer():
    linear_attention = build()
    layer, hidden = linear_attention.layers[0], torch.randn(2, 150, 64, device=DEVICE)
    before = layer(hidden)
    linear_attention.fuse()
    linear_attention.start(positions_of(LENGTHS))
    assert relative_error(layer(hidden), before) > 0.1
    linear_attention.unfuse()
    assert torch.equal(layer(hidden), before)


def test_layers_and_batches_share_one_graph_under_autocast():
    linear_attention = build()
    stocks = copy.deepcopy(linear_attention.layers)
    linear_attention.fuse()
    description = linear_attention.apply_kernels(SHAPE, torch.bfloat16, DEVICE, plain=False)
    assert description.startswith("fla" if DEVICE.type == "cuda" else "PyTorch")
    counter = CompileCounterWithBackend("inductor" if DEVICE.type == "cuda" else "eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=False)
    def block(layer, hidden):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return layer(hidden_states=hidden, attention_mask=None)

    batches = LENGTHS, [[100, 50], [64, 64]]
    for layer, stock, lengths in zip(linear_attention.layers, stocks, batches, strict=True):
        linear_attention.start(positions_of(lengths))
        assert max(errors(partial(block, layer), layer, stock, lengths)) < 0.05
    assert counter.frame_count == 1


def test_use_torch_kernels_undoes_an_installed_library_for_one_instance(monkeypatch):
    def kernel(*args, **kwargs):
        raise RuntimeError("the library's kernel ran")

    expected = build().layers[0]
    rules = SimpleNamespace(chunk_gated_delta_rule=kernel)
    fla = SimpleNamespace(ops=SimpleNamespace(gated_delta_rule=rules))
    monkeypatch.setitem(sys.modules, "fla", fla)
    monkeypatch.setitem(sys.modules, "causal_conv1d", SimpleNamespace(causal_conv1d_fn=kernel))
    # From some version on, transformers itself keeps these libraries off a CPU.
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    spec = importlib.util.find_spec(type(expected).__module__)
    spec.loader.exec_module(modeling := importlib.util.module_from_spec(spec))
    config = modeling.Qwen3_5TextConfig(hidden_size=64, **SIZES)
    layer, other = (modeling.Qwen3_5GatedDeltaNet(config, 0).to(DEVICE) for _ in range(2))
    use_torch_kernels(layer)
    layer = copy.deepcopy(layer)  # as the parity reference is made
    layer.load_state_dict(expected.state_dict())
    hidden = torch.randn(1, 9, 64, device=DEVICE)
    assert torch.equal(layer(hidden), expected(hidden))
    with pytest.raises(RuntimeError, match="the library's kernel ran"):
        other(hidden)
