"""What the tests of sharding run on each rank."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from finetune.cli import main
from finetune.distributed import local
from finetune.memory.planner import Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.models.blocks import blocks_of
from finetune.models.storage import deferred, weight_slots
from finetune.ops.kernels.dither import dithered
from finetune.optim.adamw import allocate_state
from finetune.parity.culprit import _swap
from finetune.training import setup
from finetune.training.step import StepRunner
from tests.support import make_trainer, relative_error


def train(runs):
    """Train each run, and check that no block is loaded before it is sharded."""
    place_model = setup.place_model

    def checked(model, *arguments):
        for block in blocks_of(model):
            assert any(deferred(m) or w.is_meta for m, _, w in weight_slots(block))
        return place_model(model, *arguments)

    setup.place_model = checked
    for arguments in runs:
        assert main(["train", *arguments]) == 0, arguments


def exchange(keys):
    """Check what the first block computes with, as its kernels go from bf16 to fp32 and back."""
    trainer = make_trainer(keys)
    runner, rows = trainer.runner, trainer.sampler.rows(1)
    model, block, seen = runner.model, blocks_of(runner.model)[0], {}
    whole = {name: w.full_tensor().detach() for name, w in block.named_parameters()}
    in_bf16 = model.kernels

    @torch.compiler.disable
    def record(*_):
        seen.update({name: w.detach().clone() for name, w in block.named_parameters()})

    block.register_forward_pre_hook(record)
    for kernels in (in_bf16, _swap(in_bf16, rows, ["precision"], 1)[0], in_bf16):
        model.apply_kernels(kernels)
        assert not trainer.checker.check(rows).faults(trainer.config.limits)
        for name, expected in whole.items():
            if expected.ndim > 1 and not name.endswith("gate.weight"):
                expected = dithered(expected.flatten(0, -2), kernels.dtype).view(expected.shape)
            torch.testing.assert_close(seen[name], expected, rtol=0, atol=0)
        assert {grad.dtype for grad in runner.gradients().values()} == {torch.float32}


def retry(cases):
    for keys in cases:
        retry_one(after_a_failed_plan(keys))


def after_a_failed_plan(keys):
    """Return the trainer of a run whose first micro-batch size does not fit on rank 1."""
    train_on = StepRunner._train_on

    def run_out(runner, *arguments):
        if runner.shape.batch_size > 1 and runner.group.rank:
            raise torch.OutOfMemoryError("no memory")
        train_on(runner, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plans", lambda _: (MicroBatchPlan(size, 0) for size in (2, 1)))
        patch.setattr(StepRunner, "_train_on", run_out)
        trainer = make_trainer(keys)
    assert trainer.plan.micro_batch_size == 1
    assert not trainer.checker.check(trainer.sampler.rows(1)).faults(trainer.config.limits)
    return trainer


def retry_one(trainer):
    """Have rank 1 alone run out of memory in either pass, and then expect the same results."""
    runner, rows = trainer.runner, trainer.sampler.rows(1)
    block = blocks_of(runner.model)[1]

    def work():
        runner.backward(rows)
        allocate_state(runner.optimizer)

    def results():
        runner.zero_grad()
        loss = runner.backward(rows)
        return loss, torch.cat([local(grad).flatten() for grad in runner.gradients().values()])

    def run_out(*_):
        if runner.device.type == "cuda":
            torch.empty(2**40, device=runner.device)
        raise torch.OutOfMemoryError("no memory")

    @torch.compiler.disable
    def run_out_in_backward(_, inputs):
        if inputs[0].requires_grad:
            inputs[0].register_hook(run_out)

    expected_loss, expected = results()
    for fault in (torch.compiler.disable(run_out), run_out_in_backward):
        hook = block.register_forward_pre_hook(fault if runner.group.rank else lambda *_: None)
        with hook, pytest.raises(torch.OutOfMemoryError, match="process 1"):
            runner.strategy.try_on_all_ranks(work)
        is_sharded = {isinstance(weight, DTensor) for weight in runner.model.parameters()}
        assert is_sharded == {runner.strategy.sharded}
        runner.strategy.try_on_all_ranks(work)
        loss, gradient = results()
        assert loss == pytest.approx(expected_loss)
        # A GPU's backward pass of attention sums in an order that varies.
        assert relative_error(gradient, expected) <= (0.005 if gradient.is_cuda else 0)
