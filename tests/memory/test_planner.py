import functools
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.bench.workload import architecture
from finetune.cli.plan import worst_case_planner
from finetune.config import with_values
from finetune.memory.fit import describe_host_limit, needed_gib, suggestions
from finetune.memory.planner import Hardware
from finetune.memory.settings import MicroBatchPlan
from finetune.utils.errors import InputError
from tests.support import make_config

GIB = 2**30
COMPACT = {"train.weight_dtype": "bf16", "train.optimizer_state": "8bit"}
QLORA = {"lora.rank": 16, "model.quantization": "nf4"}


@functools.cache
def unlimited(shape, length):
    config = make_config({"model.name": "m", "data.train": "d", "data.max_length": length})
    return worst_case_planner(config, architecture(shape, config), Hardware(None, True, "bf16", 1))


def planner(gib, keys=(), shape="pythia-1.4b", batch_size=32, length=2048, **hardware):
    plain = unlimited(shape, length)
    hardware = plain.hardware._replace(memory_bytes=gib and int(gib * GIB), **hardware)
    return replace(
        plain,
        config=with_values(plain.config, dict(keys)),
        hardware=hardware,
        batch_size=batch_size,
    )


def test_less_memory_means_a_smaller_micro_batch_and_then_activation_checkpointing():
    large, medium, small = (planner(gib).best for gib in (78, 40, 24.5))
    assert large == MicroBatchPlan(8, 0)
    assert medium == MicroBatchPlan(4, 0)
    assert 0 < small.checkpointing < 24


@pytest.mark.parametrize(
    ("shape", "rows"), [("pythia-14m", 16), ("pythia-410m", 16), ("pythia-1.4b", 8)]
)
def test_a_smaller_hidden_size_gets_a_larger_micro_batch(shape, rows):
    assert planner(78, shape=shape, batch_size=64).best == MicroBatchPlan(rows, 0)


@pytest.mark.parametrize(("rows", "micro_batch_size"), [(20, 10), (28, 7), (3, 3)])
def test_a_step_is_split_evenly(rows, micro_batch_size):
    assert planner(78, batch_size=rows).best == MicroBatchPlan(micro_batch_size, 0)


@given(st.floats(24, 80), st.integers(1, 70), st.sampled_from([{}, COMPACT, QLORA]))
def test_the_best_plan_is_the_smallest_within_a_percent_of_the_fastest(gib, rows, keys):
    fitted = planner(gib, keys | {"train.cuda_graphs": False}, batch_size=rows)
    best = fitted.best
    others = [
        MicroBatchPlan(n, blocks) for n in range(1, min(rows, 16) + 1) for blocks in range(25)
    ]
    fitting = [plan for plan in others if fitted.estimate(plan).peak <= 0.97 * gib * GIB]
    allowed = 1.01 * min(map(fitted.step_seconds, fitting))
    assert fitted.step_seconds(best) <= allowed
    as_fast = [p for p in fitting if fitted.step_seconds(p) <= allowed and not p.checkpointing]
    assert all(fitted.estimate(best).peak <= fitted.estimate(plan).peak for plan in as_fast)


@pytest.mark.parametrize(("gib", "keys"), [(30, {}), (16, {}), (9, QLORA)])
def test_each_next_plan_is_smaller_and_the_last_is_the_smallest(gib, keys):
    fitted = planner(gib, keys)
    plans = list(fitted.plans())
    assert (plans[0], plans[-1]) == (fitted.best, fitted.smallest)
    sizes = [fitted.estimate(plan)._replace(parity=0).peak for plan in plans]
    assert all(later < earlier <= gib * GIB for earlier, later in pairwise(sizes))


def test_the_plan_says_what_more_memory_would_gain():
    tight = planner(30)
    needed, speed_up = tight.more_memory()
    ample = planner(needed / GIB + 0.01)
    assert tight.step_seconds(tight.best) == pytest.approx(
        speed_up * ample.step_seconds(ample.best)
    )
    assert speed_up > 1.01
    assert ample.more_memory() is None


@pytest.mark.parametrize(
    ("gib", "keys", "shape", "parts"),
    [
        (24, {}, "pythia-1.4b", set()),
        (16, {}, "pythia-1.4b", {"optimizer", "activations"}),
        (12, QLORA, "llama-3.1-8b", set()),
        (7.5, QLORA, "llama-3.1-8b", {"embedding", "activations"}),
    ],
)
def test_auto_offloads_only_when_nothing_else_fits(gib, keys, shape, parts):
    assert set(planner(gib, keys, shape).best.offload) == parts
    assert planner(gib, keys, shape).fits
    assert planner(gib, keys | {"memory.offload": "none"}, shape).fits == (not parts)


@pytest.mark.parametrize(("length", "gib"), [(2048, 7.5), (32768, 13), (131072, 40)])
def test_qlora_of_llama_8b_fits_in_memory_that_is_linear_in_the_length(length, gib):
    long = planner(gib, QLORA, "llama-3.1-8b", batch_size=1, length=length)
    assert long.fits
    assert long.parity_seq_len(long.best) >= length // 2


def test_offloading_needs_the_hosts_memory():
    def long(host_gib):
        return planner(13, QLORA, "llama-3.1-8b", 1, 32768, host_bytes=host_gib * GIB)

    assert (long(20).fits, long(15).fits) == (True, False)
    assert 17 * GIB < long(20).host_bytes(long(20).best) < 18 * GIB
    assert "19.0 GiB of free host memory" in describe_host_limit(long(15))


def test_eager_attention_is_in_the_estimate_if_auto_has_no_other():
    def activations(**hardware):
        sinks = planner(None, QLORA, "gpt-oss-20b", length=8192, **hardware)
        return sinks.estimate(sinks.smallest).activations

    scores = 4 * 64 * 8192**2
    assert activations(capability=(9, 0)) < scores / 2
    assert activations(capability=(7, 5)) > 2 * scores


def test_a_short_run_checks_part_of_a_long_row_unless_parity_tokens_asks_for_all():
    def checked(steps, **keys):
        long = replace(planner(78, QLORA | keys, "llama-3.1-8b", 1, 32768), steps=steps)
        return long.parity_seq_len(long.best)

    assert checked(5) == 2048 < checked(200) < checked(2000) == 32768
    assert checked(5, **{"parity.tokens": 32768}) == 32768


@pytest.mark.parametrize(("checkpointing", "blocks"), [(False, 0), (True, 24), ("1", 1), ("7", 7)])
def test_explicit_settings_are_never_changed(checkpointing, blocks):
    keys = {"train.micro_batch_size": 16, "memory.checkpointing": checkpointing}
    assert {plan[:2] for plan in planner(78, keys).plans()} == {(16, blocks)}


def test_a_gpu_that_outruns_its_host_trades_checkpointing_for_a_larger_micro_batch():
    keys = COMPACT | {"train.cuda_graphs": False}
    slow, fast = (planner(13, keys, flops=flops).best for flops in (30e12, 989e12))
    assert slow.micro_batch_size < fast.micro_batch_size
    assert slow.checkpointing < fast.checkpointing


def test_the_default_micro_batch_on_a_cpu_is_one_row():
    assert planner(None, on_gpu=False).best == MicroBatchPlan(1, 0)
    explicit = planner(None, {"train.micro_batch_size": 3}, on_gpu=False)
    assert explicit.best == MicroBatchPlan(3, 0)


@pytest.mark.parametrize(
    ("shape", "gib", "keys"),
    [("pythia-1.4b", 12, COMPACT), ("pythia-6.9b", 48, COMPACT), ("pythia-6.9b", 8, QLORA)],
)
def test_a_memory_option_is_suggested_and_never_taken_unasked(shape, gib, keys):
    plain = planner(gib, {"memory.offload": "none"}, shape)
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
    ample = planner(24, QLORA, "pythia-6.9b")
    tight = planner(needed_gib(ample), QLORA, "pythia-6.9b")
    assert 128 <= tight.parity_seq_len(tight.best) < ample.parity_seq_len(ample.best) == 2048


@pytest.mark.parametrize(
    ("shape", "keys", "strategy"),
    [
        ("pythia-1.4b", {}, "ddp"),
        ("pythia-6.9b", {}, "fsdp"),
        ("neox-20b", {}, "fsdp"),
        ("neox-20b", QLORA, "ddp"),
        ("llama-3.1-70b", QLORA, "ddp"),
    ],
)
def test_auto_shards_what_one_gpu_cannot_hold(shape, keys, strategy):
    eight = planner(78, keys, shape, world_size=8)
    assert eight.strategy[0] == strategy
    assert eight.estimate(eight.smallest).peak < 60 * GIB


def test_qlora_of_llama_70b_is_sharded_over_two_gpus_of_32_gib():
    one, two = (planner(32, QLORA, "llama-3.1-70b", 8, world_size=count) for count in (1, 2))
    assert (one.fits, two.fits, two.strategy[0]) == (False, True, "fsdp")
    assert two.estimate(two.best).peak <= 0.9 * 32 * GIB


@pytest.mark.parametrize(
    ("shape", "keys", "ranks", "gigabytes"),
    [
        ("llama-3.1-8b", {"distributed.strategy": "ddp"}, 8, 2 * 32.1 * 7 / 8),
        ("llama-3.1-8b", {"distributed.strategy": "fsdp"}, 8, (2 * 14.0 + 4.2 + 18.2) * 7 / 8),
        ("llama-3.1-70b", QLORA | {"distributed.strategy": "fsdp"}, 2, (2 * 39.3 + 4.2 + 0.8) / 2),
    ],
)
def test_only_fsdps_traffic_grows_with_the_micro_batches(shape, keys, ranks, gigabytes):
    run = planner(78, keys, shape, 2 * ranks, world_size=ranks)
    once, twice = (run.sent_bytes(MicroBatchPlan(size, 0)) / 1e9 for size in (2, 1))
    assert once == pytest.approx(gigabytes, rel=0.005)
    assert twice / once == pytest.approx(2 if run.strategy[0] == "fsdp" else 1)


@pytest.mark.parametrize(("shape", "gib"), [("qwen3-30b-a3b", 22), ("gpt-oss-20b", 15)])
def test_qlora_of_a_whole_mixture_of_experts_fits_a_small_gpu(shape, gib):
    assert planner(gib, QLORA, shape).fits
    assert not planner(gib, {"lora.rank": 16}, shape).fits


def test_experts_take_a_larger_micro_batch_than_a_dense_model_of_their_width():
    dense, sparse = (planner(500, QLORA, shape, 64) for shape in ("pythia-1.4b", "qwen3-30b-a3b"))
    assert dense.dims.hidden_size == sparse.dims.hidden_size
    assert (dense.best, sparse.best) == (MicroBatchPlan(8, 0), MicroBatchPlan(32, 0))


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
    assert not sharded.unsupported_reason
    with pytest.raises(InputError, match=r"Set lora\.rank=16"):
        worst_case_planner(with_values(config, {"lora.rank": 0}), published, hardware)


@pytest.mark.parametrize(
    ("shape", "reason"), [("gpt-oss-20b", "a dense model"), ("olmo-2-1b", "our fused blocks")]
)
def test_fp8_is_refused_outside_dense_fused_blocks(shape, reason):
    assert f"fp8 needs {reason}" in planner(78, shape=shape, precision="fp8").unsupported_reason
    assert planner(78, shape=shape).compiled
