import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.schema import ParityLimits
from finetune.data.batch import Example
from finetune.memory.allocator import release
from finetune.parity.check import ParityChecker, ParitySchedule, truncate_left
from tests.support import (
    PYTHIA,
    flat_gradient,
    load_stock,
    make_trainer,
    relative_error,
    save_model,
    save_trained,
    series,
    stock_loss,
    tiny_model,
)


def check(trainer):
    return trainer.checker.check(trainer.sampler.rows(1))


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("keys", [{}, {"train.precision": "bf16", "train.block_precision": "fp16"}])
def test_the_metrics_are_those_of_a_separately_loaded_stock_model(base, keys, keeps, monkeypatch):
    trainer = make_trainer(base | keys)
    if keeps:  # as for long rows, whose gradient is computed only once
        monkeypatch.setattr("finetune.data.batch.LONG_SEQ_LEN", 1)
    # This lets attention cross from one example into the next.
    trainer.runner.model.kernels.backend.layout = lambda positions: None
    parity = check(trainer)
    rows, stock = trainer.sampler.rows(1), load_stock(base["model.name"])
    loss, reference_loss = trainer.runner.backward(rows), stock_loss(stock, rows)
    reference_loss.backward()
    models = trainer.runner.model.model, stock
    ours, theirs = (flat_gradient(model).double() for model in models)
    cosine, ratio = torch.cosine_similarity(ours, theirs, 0), ours.norm() / theirs.norm()
    expected = (loss, reference_loss, loss - reference_loss, cosine, ratio)
    assert list(parity[:5]) == pytest.approx(
        [torch.as_tensor(value).item() for value in expected], abs=1e-4
    )
    worst = [flat_gradient(model.get_submodule(parity.worst_layer)) for model in models]
    assert parity.worst_layer_error == pytest.approx(relative_error(*worst), abs=1e-3)
    assert parity.worst_layer_error >= relative_error(ours, theirs) > 0.01


@pytest.mark.parametrize("keys", [{}, {"train.precision": "bf16", "train.block_precision": "fp16"}])
@pytest.mark.pinned_only
def test_the_check_does_not_change_the_run(base, tokenizer, tmp_path, keys):
    model = tiny_model(hidden_dropout=0.2, attention_dropout=0.2)
    keys = base | keys | {"model.name": save_model(model, tokenizer, tmp_path / "m")}
    checked, unchecked = (make_trainer(keys | {"parity.every": every}) for every in (1, 0))
    checked.train()
    unchecked.train()
    assert len(series(checked.history.records, "parity/loss")) == 3
    assert checked.history.failed_checks == 0
    assert series(unchecked.history.records, "parity/loss") == []
    # GPU kernels add in no fixed order; on a CPU the runs agree bit for bit.
    tolerance = 1e-5 if torch.cuda.is_available() else 0
    losses = [series(trainer.history.records, "train/loss") for trainer in (checked, unchecked)]
    assert losses[0] == pytest.approx(losses[1], rel=0, abs=tolerance)


def test_functional_dropout_is_off_during_the_check_only(base, tokenizer, tmp_path):
    model = tiny_model("opt", ffn_dim=128, word_embed_proj_dim=64, dropout=0.2)
    name = save_model(model, tokenizer, tmp_path / "m")
    trainer = make_trainer(base | {"model.name": name, "data.packing": False})
    assert check(trainer).worst_layer_error < 1e-3
    assert trainer.runner.model.model.model.decoder.layers[0].dropout == 0.2


def test_the_check_follows_the_weights(base, tokenizer, tmp_path):
    model = tiny_model(hidden_dropout=0.2, attention_dropout=0.2)
    keys = base | {"model.name": save_model(model, tokenizer, tmp_path / "m"), "train.lr": 0.01}
    trainer = make_trainer(keys | {"parity.every": 1})
    trainer.train()
    deltas = series(trainer.history.records, "parity/loss_delta")
    assert deltas == pytest.approx([0, 0, 0], abs=1e-5)


@pytest.mark.pinned_only
def test_the_reference_is_the_model_as_it_would_be_exported_now(base, tmp_path):
    short = {"train.steps": 2, "train.batch_size": 1, "data.eval_fraction": 0}
    trainer = make_trainer(base | short | {"model.name": PYTHIA, "train.lr": 1e-4})
    trainer.train()
    save_trained(trainer, tmp_path / "model")
    exported = stock_loss(load_stock(tmp_path / "model"), trainer.sampler.rows(1)).item()
    assert check(trainer).reference_loss == pytest.approx(exported, abs=1e-5)
    assert exported < trainer.history.records[1]["train/loss"] - 0.1
    kinds = {type(module).__module__ for module in trainer.checker.reference.model.modules()}
    assert {kind.partition(".")[0] for kind in kinds} == {"torch", "transformers"}


def test_the_check_holds_no_second_copy_of_the_gradients(base):
    trainer = make_trainer(base)
    seen = {}
    for name, weight in trainer.checker.reference.model.named_parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight, name=name: seen.update({name: weakref.ref(weight.grad)})
        )
    check(trainer)
    buffers = trainer.runner.gradients()
    assert seen.keys() == buffers.keys()
    assert all(seen[name]() is grad for name, grad in buffers.items())


@pytest.mark.pinned_only
def test_a_check_of_long_rows_runs_the_fast_path_once(base, monkeypatch):
    trainer, passes = make_trainer(base), []
    trainer.runner.model.register_forward_pre_hook(lambda *_: passes.append(1))
    check(trainer)
    twice = len(passes)
    monkeypatch.setattr("finetune.data.batch.LONG_SEQ_LEN", 1)
    check(trainer)
    assert len(passes) - twice == twice / 2


def test_a_row_is_cut_to_the_examples_that_the_check_has_time_for():
    row = [Example(np.arange(length), np.arange(length)) for length in (50, 30, 30)]

    def lengths(*limits):
        return [len(example.input_ids) for example in truncate_left([row], *limits)[0]]

    assert lengths(40) == [40, 30, 30]
    assert lengths(40, 99) == lengths(40, 70) == [40, 30]
    assert lengths(40, 10) == [40]


@pytest.mark.pinned_only
def test_a_reference_that_runs_out_of_memory_gets_fewer_tokens_and_says_so(base, caplog):
    trainer = make_trainer(base)
    full = check(trainer)

    def run_out_of_memory(module, inputs):
        if inputs[0].shape[1] > 40:
            raise torch.OutOfMemoryError

    trainer.checker.reference.model.gpt_neox.embed_in.register_forward_pre_hook(run_out_of_memory)
    truncated = check(trainer)
    assert 0 < truncated.tokens < full.tokens
    assert truncated.faults(ParityLimits(max_loss_delta=1e-5, min_grad_cosine=0.99999)) == []
    assert f"the last {trainer.checker.max_seqlen} tokens of each example" in caplog.text
    assert not flat_gradient(trainer.runner.model.model).any()


@pytest.mark.pinned_only
def test_a_warm_up_runs_only_the_reference_and_finds_the_length_that_fits(base, caplog):
    trainer, lengths = make_trainer(base), []
    rows = trainer.sampler.rows(1)
    trainer.runner.backward(rows)
    checker = ParityChecker(trainer.runner, trainer.checker.reference, 60)
    assert "to fit in memory" not in caplog.text

    def run_out_of_memory(module, inputs):
        lengths.append(inputs[0].shape[1])
        if lengths[-1] > 40:
            raise torch.OutOfMemoryError

    checker.reference.model.gpt_neox.embed_in.register_forward_pre_hook(run_out_of_memory)
    trainer.runner.model.register_forward_pre_hook(lambda *_: pytest.fail("the fast path ran"))
    checker.warm_up(rows)
    assert checker.max_seqlen == lengths[-1] == 30
    assert "the last 30 tokens of each example" in caplog.text
    assert not flat_gradient(trainer.runner.model.model).any()


@pytest.mark.gpu
def test_the_check_fits_in_the_memory_that_training_needs(base, tmp_path, caplog):
    text = tmp_path / "long.txt"
    text.write_text(" ".join(map(str, range(8000))))
    keys = base | {"model.name": PYTHIA, "data.train": text, "data.max_length": 2048}
    keys |= {"train.precision": "bf16", "train.micro_batch_size": 1, "train.lr": 1e-5}
    release()
    torch.cuda.reset_peak_memory_stats()
    make_trainer(keys | {"parity.every": 0, "train.cuda_graphs": False}).train()
    needed = torch.cuda.max_memory_reserved()
    release()
    torch.cuda.set_per_process_memory_fraction(1.02 * needed / torch.cuda.mem_get_info()[1])
    try:
        trainer = make_trainer(keys)
        trainer.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert min(series(trainer.history.records, "parity/grad_cosine")) >= 0.99
    assert "to fit in memory, checks use the last" in caplog.text


def checked_steps(every, steps, check_s):
    """Return the steps that are checked in a run whose steps each take a second."""
    schedule, checked = ParitySchedule(every, steps), []
    for step in range(1, steps + 1):
        if schedule.is_due(step, step - 1):
            schedule.checked(step, step - 1, check_s)
            checked.append(step)
    return checked


@given(st.floats(0.01, 8), st.integers(0, 3000))
def test_auto_takes_under_two_percent_of_any_run_longer_than_a_hundred_checks(check_s, extra):
    steps = max(round(100 * check_s) + 1, 2) + extra
    checked = checked_steps("auto", steps, check_s)
    assert (checked[0], checked[-1]) == (1, steps)
    assert len(checked) * check_s / (steps + len(checked) * check_s) < 0.02


def test_auto_checks_every_hundred_steps_where_that_is_cheap():
    assert checked_steps("auto", 420, 0.5) == [1, 101, 201, 301, 420]
    assert checked_steps("auto", 1000, 3) == [1, 301, 601, 1000]


def test_a_fixed_interval_is_obeyed_whatever_it_costs():
    assert checked_steps(4, 10, 1000) == [1, 4, 8, 10]
    assert checked_steps(0, 10, 1) == []
