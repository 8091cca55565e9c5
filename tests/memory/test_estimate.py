"""The estimate beside what a real run allocates on the CPU, for models without a formula."""

import logging
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

from finetune.bench.workload import architecture
from finetune.cli.plan import worst_case_planner
from finetune.config.schema import ParityLimits
from finetune.memory.planner import Hardware, Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.memory.trace import Tracer
from finetune.training.inputs import load_inputs
from finetune.training.warm_up import longest_group
from tests.models.checkpoints import tiny_checkpoint
from tests.support import DEVICE, SAMPLE, make_config, make_trainer, save_model

QLORA = {"lora.rank": 4, "model.quantization": "nf4"}
EXPERT_LORA = {"lora.rank": 4, "lora.targets": ["q_proj", "experts"]}


def peak_bytes(work):
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the profiler counts the CPU's allocations")
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("olmo2", {}),
        ("gemma4_text", QLORA),  # Its blocks differ, and it has a second embedding.
        ("qwen3_5", {}),  # It has a vision tower and linear attention.
        ("qwen3_moe", {"train.weight_dtype": "bf16"}),
        ("gpt_oss", QLORA | EXPERT_LORA),
    ],
)
def test_the_estimate_is_what_a_run_allocates(base, tokenizer, kind, keys):
    Path("text.txt").write_text(SAMPLE.read_text()[:4000])
    base |= {"model.name": save_model(tiny_checkpoint(kind), tokenizer, Path("model"))}
    base |= {"data.train": "text.txt", "data.eval_fraction": 0, "data.max_length": 128}
    base |= {"train.micro_batch_size": 3, "attention.backend": "eager", "parity.every": 0} | keys
    estimate = load_inputs(make_config(base)).plan().estimate(MicroBatchPlan(3, 0))
    trainer = make_trainer(base)
    runner, rows = trainer.runner, trainer.sampler.rows(1)
    runner.backward(rows)
    assert estimate.weights == sum(weight.nbytes for weight in runner.model.parameters())
    assert estimate.gradients == sum(grad.nbytes for grad in runner.gradients().values())
    assert estimate.activations == pytest.approx(
        peak_bytes(lambda: runner.backward(rows)), rel=0.15
    )


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the profiler counts the CPU's allocations")
@pytest.mark.parametrize("length", [128, 576])
@pytest.mark.pinned_only
def test_the_reference_holds_one_gradient_of_a_large_tied_embedding(base, tokenizer, length):
    Path("text.txt").write_text(SAMPLE.read_text()[:4000])
    sizes = {"vocab_size": 16384, "hidden_size": 1024, "max_position_embeddings": 1024}
    model = tiny_checkpoint("llama", tie_word_embeddings=True, num_hidden_layers=1, **sizes)
    base |= {"model.name": save_model(model, tokenizer, Path("model")), "data.train": "text.txt"}
    base |= {"data.eval_fraction": 0, "data.max_length": length}
    estimate = load_inputs(make_config(base)).plan().estimate(MicroBatchPlan(1, 0))
    trainer = make_trainer(base)
    rows = [longest_group(trainer.corpus)]
    assert not trainer.checker.check(rows).faults(ParityLimits(min_grad_cosine=0.99999))
    peak = peak_bytes(lambda: trainer.checker.warm_up(rows))
    assert estimate.parity == pytest.approx(peak, rel=0.15)


def llama(traced):
    """Return a planner for compiled blocks on a GPU, for which the formula has been measured."""
    config = make_config({"model.name": "m", "data.train": "d"})
    hf_config = architecture("llama-3.2-1b", config, layers=2)
    planner = worst_case_planner(config, hf_config, Hardware(None, True, "bf16", 1))
    dims = planner.dims._replace(tracer=Tracer(hf_config) if traced else None)
    return Planner(config, dims, torch.bfloat16, planner.hardware, planner.shape, 8)


@pytest.mark.parametrize("checkpointing", [0, 2])
def test_a_trace_of_compiled_blocks_agrees_with_the_formula(checkpointing, caplog):
    plan = MicroBatchPlan(32, checkpointing)
    assert llama(traced=True).estimate(plan).activations == llama(False).estimate(plan).activations
    assert not caplog.text


def test_a_model_that_cannot_be_traced_gets_the_formula_and_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(Tracer, "_trace", lambda *_: 1 / 0)
    plan = MicroBatchPlan(1, 0)
    with caplog.at_level(logging.WARNING):
        assert llama(traced=True).estimate(plan) == llama(traced=False).estimate(plan)
    assert caplog.text.count("cannot be measured without weights (division by zero)") == 1
