import pytest
import torch
from torch._dynamo.utils import counters

from finetune.models.blocks import is_checkpointed
from tests.support import (
    PYTHIA,
    VOCABULARY,
    assert_matches_stock,
    flat_gradient,
    load_stock,
    make_trainer,
    relative_error,
    save_model,
    stock_loss,
    tiny_model,
)

FP16_BLOCKS = {"train.precision": "bf16", "train.block_precision": "fp16"}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_parallel_residual": False},
        {"rotary_pct": 1.0},
        {"rope_parameters": YARN},
        {"attention_bias": False},
        {"tie_word_embeddings": True},
    ],
    ids=lambda changes: next(iter(changes), "pythia"),
)
def test_packed_rows_give_the_loss_and_gradient_of_examples_run_alone(
    base, tokenizer, tmp_path, changes
):
    folder = save_model(tiny_model(**changes), tokenizer, tmp_path / "model")
    assert assert_matches_stock(base | {"model.name": folder}).runner.shape.packed


@pytest.mark.parametrize(
    "keys",
    [{"attention.backend": "eager"}, {"data.packing": False}, {"memory.checkpointing": True}],
    ids=lambda keys: next(iter(keys)),
)
def test_settings_do_not_change_the_gradient(base, keys):
    trainer = assert_matches_stock(base | keys)
    checkpointed = any(map(is_checkpointed, trainer.runner.model.blocks))
    assert checkpointed == ("memory.checkpointing" in keys)


def test_packed_rows_of_real_pythia_match_the_stock_model(base):
    trainer = make_trainer(base | {"model.name": PYTHIA})
    rows, stock = trainer.sampler.rows(1), load_stock(PYTHIA)
    expected = stock_loss(stock, rows)
    expected.backward()
    assert trainer.runner.backward(rows) == pytest.approx(expected.item(), abs=1e-4)
    assert relative_error(flat_gradient(trainer.runner.model.model), flat_gradient(stock)) < 0.01


@pytest.mark.pinned_only
def test_all_blocks_share_one_graph_and_nothing_compiles_after_step_1(base):
    counters.clear()
    keys = {"train.compile": True, "train.micro_batch_size": 2, "data.eval_fraction": 0}
    trainer = assert_matches_stock(base | keys | {"train.steps": 6})
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    assert trainer.history.failed_checks == 0


@pytest.mark.parametrize(
    "changes",
    [{}, {"use_parallel_residual": False}, {"attention_bias": False}, {"rotary_pct": 1.0}],
    ids=lambda changes: next(iter(changes), "pythia"),
)
@pytest.mark.parametrize("blocks", ["fp16", "fp16-attention"])
@pytest.mark.pinned_only
def test_centring_on_the_batch_keeps_every_weight_s_gradient(
    base, tokenizer, tmp_path, changes, blocks
):
    folder = save_model(tiny_model(**changes), tokenizer, tmp_path / "model")
    trainer = make_trainer(
        base | FP16_BLOCKS | {"model.name": folder, "train.block_precision": blocks}
    )
    rows, stock = trainer.sampler.rows(1), load_stock(folder)
    stock_loss(stock, rows).backward()
    trainer.runner.backward(rows)
    ours = trainer.runner.gradients()
    for name, weight in stock.named_parameters():
        assert relative_error(ours[name], weight.grad) < 0.02, name


@pytest.mark.parametrize(("blocks", "bf16_projections"), [("fp16", 0), ("fp16-attention", 2)])
@pytest.mark.usefixtures("no_kernels")
@pytest.mark.pinned_only
def test_compiled_blocks_keep_their_dtypes_in_the_backward_pass(base, blocks, bf16_projections):
    keys = {"train.compile": True, "data.max_length": 128, "train.block_precision": blocks}
    trainer = make_trainer(base | FP16_BLOCKS | keys)
    rows = trainer.sampler.rows(1)[:1]
    trainer.runner.backward(rows)  # the compiler's tracing stays out of the profile
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.runner.backward(rows)
    others = {VOCABULARY, 1}  # These sizes occur only in the LM head and in products with a mean.
    in_blocks = [dtypes for sizes, dtypes in profiled_matmuls(profile) if not others & sizes]
    assert len(in_blocks) == 2 * 4 * 3  # layers, projections, and passes
    assert sum("BFloat16" in str(dtypes) for dtypes in in_blocks) == 2 * bf16_projections * 3


def profiled_matmuls(profile):
    """Yield each matmul's sizes and operand dtypes.

    On a CPU, a weight gradient is an fp32 `addmm_` whose operands were upcast just before it.
    """
    upcast_from = None
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.name == "aten::to":
            upcast_from = event.input_dtypes
        elif event.name in ("aten::mm", "aten::addmm", "aten::addmm_"):
            sizes = {size for shape in event.input_shapes for size in shape}
            yield sizes, upcast_from if event.name == "aten::addmm_" else event.input_dtypes
