import functools
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.bench.workload import architecture
from finetune.cli.plan import worst_case_planner
from finetune.config import with_values
from finetune.memory.fit import needed_gib, suggestions
from finetune.memory.planner import Hardware
from finetune.memory.settings import MicroBatchPlan
from finetune.utils.errors import InputError
from tests.support import make_config

GIB = 2**30
COMPACT = {"train.weight_dtype": "bf16", "train.optimizer_state": "8bit"}
QLORA = {"lora.rank": 16, "model.quantization": "nf4"}


@functools.cache
def unlimited(shape):
    config = make_config({"model.name": "m", "data.train": "d"})
    return worst_case_planner(config, architecture(shape, config), Hardware(None, True, "bf16", 1))


def planner(gib, keys=(), shape="pythia-1.4b", batch_size=32, **hardware):
    plain = unlimited(shape)
    hardware = plain.hardware._replace(memory_bytes=gib and int(gib * GIB), **hardware)
    return replace(
        plain,
        config=with_values(plain.config, dict(keys)),
        hardware=hardware,
        batch_size=batch_size,
    )


def test_less_memory_means_a_smaller_micro_batch_and_then_activation_checkpointing():
    large, medium, small = (planner(gib).plans()[0] for gib in (78, 40, 24.5))
    assert large == MicroBatchPlan(16, 0)
    assert medium == MicroBatchPlan(4, 0)
    assert 0 < small.checkpointing < 24


@pytest.mark.parametrize(
    ("shape", "rows"), [("pythia-14m", 32), ("pythia-410m", 32), ("pythia-1.4b", 16)]
)
def test_a_smaller_hidden_size_gets_a_larger_micro_batch(shape, rows):
    assert planner(78, shape=shape, batch_size=64).plans()[0] == MicroBatchPlan(rows, 0)


@pytest.mark.parametrize(("rows", "micro_batch_size"), [(20, 10), (28, 14), (3, 3)])
def test_a_step_is_split_evenly(rows, micro_batch_size):
    assert planner(78, batch_size=rows).plans()[0] == MicroBatchPlan(micro_batch_size, 0)


@given(st.floats(24, 80), st.integers(1, 70), st.sampled_from([{}, COMPACT, QLORA]))
def test_the_first_plan_is_the_fastest_that_fits_and_each_next_one_is_smaller(gib, rows, keys):
    fitted = planner(gib, keys, batch_size=rows)
    plans = fitted.plans()
    assert plans[-1] == MicroBatchPlan(1, 24)
    assert all(fitted.estimate(plan).peak <= gib * GIB for plan in plans)
    sizes = [fitted.estimate(plan).activations for plan in plans]
    assert all(later < earlier for earlier, later in pairwise(sizes))
    others = [
        MicroBatchPlan(size, blocks) for size in range(1, min(rows, 8) + 1) for blocks in range(25)
    ]
    faster = [plan for plan in others if fitted.step_seconds(plan) < fitted.step_seconds(plans[0])]
    assert all(fitted.estimate(plan).peak > 0.95 * gib * GIB for plan in faster)


@pytest.mark.parametrize(("checkpointing", "blocks"), [(False, 0), (True, 24), ("1", 1), ("7", 7)])
def test_explicit_settings_are_never_changed(checkpointing, blocks):
    keys = {"train.micro_batch_size": 16, "memory.checkpointing": checkpointing}
    assert planner(16, keys).plans() == [MicroBatchPlan(16, blocks)]


def test_a_gpu_that_outruns_its_host_trades_checkpointing_for_a_larger_micro_batch():
    slow, fast = (planner(16, COMPACT, flops=flops).plans()[0] for flops in (30e12, 989e12))
    assert slow.micro_batch_size < fast.micro_batch_size
    assert slow.checkpointing < fast.checkpointing


def test_the_default_micro_batch_on_a_cpu_is_one_row():
    assert planner(None, on_gpu=False).plans()[0] == MicroBatchPlan(1, 0)
    explicit = planner(None, {"train.micro_batch_size": 3}, on_gpu=False)
    assert explicit.plans()[0] == MicroBatchPlan(3, 0)


@pytest.mark.parametrize(
    ("shape", "gib", "keys"),
    [("pythia-1.4b", 12, COMPACT), ("pythia-6.9b", 48, COMPACT), ("pythia-6.9b", 8, QLORA)],
)
def test_a_memory_option_is_suggested_and_never_taken_unasked(shape, gib, keys):
    plain = planner(gib, shape=shape)
    assert not plain.fits
    assert planner(gib, keys, shape).fits
    assert any(suggestion.settings.items() <= keys.items() for suggestion in suggestions(plain))


@given(st.floats(1, 20), st.sampled_from([{}, {"train.micro_batch_size": 32}, {"lora.rank": 999}]))
def test_every_suggestion_fits_in_the_memory_that_it_names(gib, keys):
    for suggestion in suggestions(planner(gib, keys)):
        if "data.max_length" not in suggestion.settings:
            assert planner(gib, keys | suggestion.settings).fits
            assert planner(suggestion.needed_gib, keys | suggestion.settings).fits


def test_the_memory_needed_is_the_least_that_is_accepted():
    needed = needed_gib(planner(1))
    assert planner(needed).fits
    assert not planner(needed - 0.02).fits


def test_the_parity_check_is_shortened_before_a_run_is_refused():
    assert planner(24, QLORA, "pythia-6.9b").parity_seq_len == 2048
    assert 128 <= planner(8, QLORA, "pythia-6.9b").parity_seq_len < 2048


@pytest.mark.parametrize(
    ("shape", "keys", "strategy"),
    [
        ("pythia-1.4b", {}, "ddp"),
        ("pythia-6.9b", {}, "fsdp"),
        ("neox-20b", {}, "fsdp"),
        ("neox-20b", QLORA, "ddp"),
    ],
)
def test_auto_shards_what_one_gpu_cannot_hold(shape, keys, strategy):
    eight = planner(78, keys, shape, world_size=8)
    assert eight.strategy[0] == strategy
    assert eight.estimate(eight.smallest).peak < 60 * GIB


@pytest.mark.parametrize(("shape", "gib"), [("qwen3-30b-a3b", 22), ("gpt-oss-20b", 15)])
def test_qlora_of_a_whole_mixture_of_experts_fits_a_small_gpu(shape, gib):
    assert planner(gib, QLORA, shape).fits
    assert not planner(gib, {"lora.rank": 16}, shape).fits


def test_experts_take_a_larger_micro_batch_than_a_dense_model_of_their_width():
    dense, sparse = (planner(500, QLORA, shape, 64) for shape in ("pythia-1.4b", "qwen3-30b-a3b"))
    assert dense.dims.hidden_size == sparse.dims.hidden_size
    assert (dense.plans()[0], sparse.plans()[0]) == ((16, 0), (32, 0))


def test_a_4_bit_checkpoint_is_planned_in_its_own_format():
    config = make_config({"model.name": "m", "data.train": "d", "lora.rank": 16})
    published = architecture("gpt-oss-20b", config, layers=2)
    hardware = Hardware(None, True, "bf16", 1)
    plain = worst_case_planner(config, published, hardware)
    published.quantization_config = {"quant_method": "mxfp4"}
    mxfp4 = worst_case_planner(config, published, hardware)
    experts = 2 * 32 * 3 * 2880 * 2880
    saved = plain.estimate(plain.smallest).weights - mxfp4.estimate(mxfp4.smallest).weights
    assert saved == experts * (2 - 17 / 32)
    assert "on mxfp4 blocks" in mxfp4.estimator.describe_storage()
    sharded = replace(mxfp4, config=with_values(config, {"distributed.strategy": "fsdp"}))
    assert "cannot shard a 4-bit checkpoint" in sharded.unsupported_reason
    with pytest.raises(InputError, match=r"Set lora\.rank=16"):
        worst_case_planner(with_values(config, {"lora.rank": 0}), published, hardware)


@pytest.mark.parametrize(
    ("shape", "reason"), [("gpt-oss-20b", "a dense model"), ("olmo-2-1b", "our fused blocks")]
)
def test_fp8_is_refused_outside_dense_fused_blocks(shape, reason):
    assert f"fp8 needs {reason}" in planner(78, shape=shape, precision="fp8").unsupported_reason
    assert planner(78, shape=shape).compiled
