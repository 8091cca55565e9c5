"""Checkpointed blocks, with their MLP in tiles and their inputs in host memory."""

import functools

import pytest
import torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from finetune.data.batch import collate
from finetune.memory.planner import Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.models import tiling
from finetune.models.blocks import blocks_of, set_checkpointing
from finetune.models.host_embedding import untied_tables
from finetune.models.offload import ActivationOffloader
from finetune.utils.device import seed_step
from tests.models.families import FAMILIES, family_model
from tests.support import (
    DEVICE,
    assert_matches_stock,
    make_trainer,
    relative_error,
    save_model,
    tiny_model,
)

QLORA = {"lora.rank": 4, "model.quantization": "nf4"}


@pytest.fixture
def keys_for(base, tokenizer, tmp_path):
    def keys(kind, **changes):
        model = family_model(kind) if kind in FAMILIES else tiny_model(kind, **changes)
        name = save_model(model, tokenizer, tmp_path / "model")
        return base | {"model.name": name, "attention.backend": "eager"}

    return keys


@pytest.fixture
def planned(monkeypatch):
    def force(*fields):
        monkeypatch.setattr(Planner, "plans", lambda _: iter([MicroBatchPlan(*fields)]))

    return force


def gradient(runner, rows):
    runner.zero_grad()
    seed_step(runner.device, 0, 1, 0)
    loss = runner.backward(rows)
    return loss, torch.cat([grad.flatten() for grad in runner.gradients().values()])


def with_trained_adapters(keys):
    trainer = make_trainer(keys)
    for name, weight in trainer.runner.weights.items():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    return trainer


@pytest.mark.parametrize(
    ("kind", "blocks", "tiles"),
    [("gpt_neox", 2, 3), ("llama", 1, 1), ("gemma2", 2, 2), ("mixtral", 2, 2), ("gemma4", 4, 1)],
)
def test_tiled_and_offloaded_blocks_give_the_stock_gradient(keys_for, planned, kind, blocks, tiles):
    planned(2, blocks, tiles, ("activations",))
    trainer = assert_matches_stock(keys_for(kind))
    assert not trainer.checker.check(trainer.sampler.rows(1)).faults(trainer.config.limits)
    assert trainer.plan.offload == ["activations"]


@pytest.mark.pinned_only
def test_each_half_runs_twice_and_the_mlp_sees_only_a_tile(keys_for, planned):
    planned(2, 1, 4)
    trainer, runs = make_trainer(keys_for("llama")), []
    for index, block in enumerate(blocks_of(trainer.runner.model)):
        block.parts.activation.register_forward_hook(
            lambda _, inputs, __, index=index: runs.append((index, inputs[0].shape[:-1].numel()))
        )
    trainer.runner.backward(trainer.sampler.rows(1)[:2])
    assert runs == [*[(0, 128)] * 4, (1, 512), *[(0, 128)] * 4]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", QLORA),
        ("gpt_neox", {"train.precision": "bf16", "train.block_precision": "fp16"}),
        ("llama", {"lora.rank": 4, "lora.targets": ["q_proj"], "lora.also_train": ["down_proj"]}),
    ],
)
@pytest.mark.pinned_only
def test_tiles_change_neither_the_loss_nor_the_evaluation(keys_for, kind, keys):
    trainer = with_trained_adapters(keys_for(kind) | keys)
    runner, rows = trainer.runner, trainer.sampler.rows(1)
    (loss, expected), held_out = gradient(runner, rows), runner.evaluate(rows)
    set_checkpointing(runner.model, 2, ActivationOffloader(DEVICE), tiles=2)
    tiled_loss, tiled = gradient(runner, rows)
    tolerance = 1e-5 if "train.precision" not in keys else 2e-3
    assert tiled_loss == pytest.approx(loss, abs=tolerance)
    assert relative_error(tiled, expected) < tolerance
    assert runner.evaluate(rows) == pytest.approx(held_out, rel=tolerance)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.pinned_only
def test_the_recomputation_draws_the_same_dropout(keys_for, planned, compiled):
    """The gradient is the slope of the loss, which it would not be with other masks."""
    planned(1, 2, 2)
    keys = keys_for("gpt_neox", hidden_dropout=0.3) | {"lora.rank": 4, "lora.dropout": 0.3}
    trainer = with_trained_adapters(keys | {"train.compile": compiled})
    runner, rows = trainer.runner, trainer.sampler.rows(1)[:1]
    grad = gradient(runner, rows)[1]
    steps = [0.01 * weight.grad / grad.norm() for weight in runner.weights.values()]
    losses = []
    for sign in (1, -2):
        for weight, step in zip(runner.weights.values(), steps, strict=True):
            weight.data += sign * step
        losses.append(gradient(runner, rows)[0])
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(grad.norm().item(), rel=0.01)


@pytest.mark.pinned_only
def test_a_compiled_recomputation_leaves_out_the_last_matmul(keys_for, planned, monkeypatch):
    planned(1, 2, 1)
    trainer = make_trainer(keys_for("llama") | {"parity.every": 0})
    runner, rows, forward_flops = trainer.runner, trainer.sampler.rows(1)[:1], {}
    expected = gradient(runner, rows)[1]

    def compiled(function):
        def count(graph, inputs):
            def run(*args):
                with FlopCounterMode(display=False) as counter:
                    result = graph(*args)
                forward_flops[function] = counter.get_total_flops()
                return result

            return make_boxed_func(run)

        backend = aot_autograd(fw_compiler=count, bw_compiler=nop)
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    monkeypatch.setattr(tiling, "_compiled", functools.cache(compiled))
    for block in blocks_of(runner.model):
        block.compiled = True
    assert relative_error(gradient(runner, rows)[1], expected) < 1e-5
    assert 3 * forward_flops[tiling._mlp_for_gradients] == 2 * forward_flops[tiling._mlp] > 0


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_only_the_last_offloaded_input_stays_on_the_device(keys_for, planned, kind):
    def inputs_alive(*offload):
        planned(1, 3, 1, offload)
        trainer = make_trainer(keys_for(kind, num_hidden_layers=3))
        runner, seen = trainer.runner, []
        for block in blocks_of(runner.model):
            block.register_forward_pre_hook(
                lambda _, inputs: seen.append(StorageWeakRef(inputs[0].untyped_storage()))
            )
        batch = collate(trainer.sampler.rows(1)[:1], runner.shape, runner.device)
        loss = runner.model(batch, runner.objective.loss).loss
        assert loss.requires_grad
        return [not storage.expired() for storage in seen]

    assert (inputs_alive(), inputs_alive("activations")) == ([True] * 3, [False, False, True])


def test_host_buffers_are_reused_and_each_load_prefetches_the_one_before():
    offloader = ActivationOffloader(DEVICE, [4096] * 3)
    addresses = []
    for size in (1024, 700):
        tensors = [torch.randn(size, device=DEVICE) for _ in range(3)]
        stored = [offloader.store(tensor.clone()) for tensor in tensors]
        addresses.append({each.on_host.data_ptr() for each in stored})
        while stored:
            assert torch.equal(offloader.load(stored.pop()), tensors.pop())
            assert [each.on_device is not None for each in stored] == [False, True][
                2 - len(stored) :
            ]
    assert addresses[0] == addresses[1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma3", "gpt_neox", "gemma4"])
@pytest.mark.parametrize("offload", [("embedding",), ("embedding", "activations")])
def test_compiled_tiles_keep_parity_with_the_embedding_on_the_host(
    keys_for, planned, kind, offload
):
    planned(2, 2, 2, offload)
    tuned = {"train.precision": "bf16", "train.compile": True, "attention.backend": "auto"}
    trainer = with_trained_adapters(keys_for(kind) | QLORA | tuned)
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    assert trainer.history.failed_checks == 0
    assert trainer.history.records[-1]["memory/driver_allocations"] == 0
    tables = untied_tables(trainer.runner.model.model)
    segments = [(s["address"], s["total_size"]) for s in torch.cuda.memory_snapshot()]
    assert tables or kind == "gemma3"
    assert not any(0 <= t.data_ptr() - start < size for t in tables for start, size in segments)
