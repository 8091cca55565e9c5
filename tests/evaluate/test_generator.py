"""Batched generation, against the stock model in fp32 on each prompt alone."""

import copy
import logging
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune.distributed import Group
from finetune.evaluate import decode, standalone
from finetune.evaluate.answers import Decoding
from finetune.evaluate.generator import ALONE, CACHED, PADDED
from finetune.evaluate.standalone import standalone_generator
from finetune.models.experts import experts_of
from finetune.models.hf_compat import expert_matrices, routers_of, set_attention
from finetune.models.linear_attention import use_torch_kernels
from finetune.models.lora.experts import add_expert_adapter
from finetune.models.storage import matrix_shape
from finetune.utils.errors import RunError
from tests.models.families import FAMILIES, MIXTURES, family_model
from tests.support import DEVICE, PYTHIA, tiny_model

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(2, 300, length).tolist() for length in (13, 1, 21, 13, 6)]
OTHERS = {
    "neox": ("gpt_neox", {}),
    "llama": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "gpt2": ("gpt2", {}),
    "gptj": ("gptj", {"rotary_dim": 16}),
    "qwen3-next": ("qwen3_next", FAMILIES["qwen3.5-moe"][1] | {"linear_num_key_heads": 2}),
    "bloom": ("bloom", {}),
    "mamba": ("mamba", {}),
}
OWN_CACHE = ("bloom", "mamba")


def build(name, **changes):
    if name in FAMILIES:
        model = family_model(name, **changes)
    else:
        model = tiny_model(OTHERS[name][0], **OTHERS[name][1] | changes)
    set_attention(model, "eager")
    use_torch_kernels(model)
    model.set_experts_implementation("eager")
    return model.eval().to(DEVICE)


def generator_of(model, precision="fp32", prompts=PROMPTS):
    return standalone_generator(copy.deepcopy(model), Group(DEVICE), precision, prompts)


@torch.no_grad()
def stock_logits(model, prompt, answer):
    ids = torch.tensor([[*prompt, *answer[:-1]]], device=DEVICE)
    return model(ids, use_cache=False).logits[0, len(prompt) - 1 :]


def keep_logits(steps, _, logits):
    steps.append(logits.clone())


def assert_greedy(model, prompts, answers):
    for prompt, answer in zip(prompts, answers, strict=True):
        assert stock_logits(model, prompt, answer).argmax(-1).tolist() == answer


@pytest.mark.parametrize("name", [*OTHERS, *FAMILIES])
def test_a_batch_gives_each_prompt_the_stock_logits_that_it_gets_alone(name, monkeypatch):
    monkeypatch.setattr("finetune.memory.generation.MAX_PREFILL_COLUMNS", 8)
    generator, steps = generator_of(model := build(name)), []
    if name != "gptj":  # It calls transformers' attention interface only in later versions.
        assert generator.method.own_cache == (name not in OWN_CACHE)
    prompts = sorted(PROMPTS, key=len, reverse=True)
    answers = generator.generate(prompts, Decoding(12), (), partial(keep_logits, steps))
    assert_greedy(model, prompts, answers)
    assert generator.method.batches and len(steps) == 12
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        actual = torch.stack([logits[row] for logits in steps])
        torch.testing.assert_close(actual, stock_logits(model, prompt, answer), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "method"),
    [("llama", CACHED), ("llama", PADDED), ("llama", ALONE), ("qwen3.5", CACHED)],
    ids=["cached", "padded", "alone", "recurrent"],
)
def test_answers_end_at_a_stop_token_whatever_the_batches(name, method):
    generator = generator_of(model := build(name))
    generator.method, sizes = method, []
    whole = generator.generate(PROMPTS, Decoding(20), ())
    stop_ids = {whole[0][2], whole[1][5], whole[2][1], whole[3][8]}
    ends = [next((i + 1 for i, t in enumerate(a) if t in stop_ids), 20) for a in whole]
    expected = [answer[:end] for answer, end in zip(whole, ends, strict=True)]
    assert generator.generate(PROMPTS, Decoding(20), stop_ids) == expected
    generator.budget = generator.estimator.bytes(2, 21, 20, 4, method.own_cache)
    assert generator.generate(PROMPTS, Decoding(20), stop_ids, on_batch=sizes.append) == expected
    assert len(sizes) > 1 and len(set(ends)) > 2
    assert_greedy(model, PROMPTS, expected)


def test_a_batch_that_runs_out_of_memory_is_halved(monkeypatch):
    generator, run = generator_of(model := build("neox")), decode.CachedDecoder.run

    def limited(decoder, prompts, *arguments):
        if len(prompts) > 2:
            raise torch.OutOfMemoryError
        run(decoder, prompts, *arguments)

    monkeypatch.setattr(decode.CachedDecoder, "run", limited)
    assert_greedy(model, PROMPTS, generator.generate(PROMPTS, Decoding(4), ()))


def test_each_answer_stops_at_the_models_last_position():
    generator = generator_of(model := build("gpt2", max_position_embeddings=24))
    answers = generator.generate(PROMPTS, Decoding(15), ())
    assert list(map(len, answers)) == [11, 15, 3, 11, 15]
    assert_greedy(model, PROMPTS, answers)


def test_a_long_prompt_does_not_change_longropes_frequencies_for_a_short_one():
    prompts = [RNG.integers(2, 300, 90).tolist(), *PROMPTS[:2]]
    generator = generator_of(model := build("phi4"))
    assert_greedy(model, prompts, generator.generate(prompts, Decoding(5), ()))


def test_a_model_that_batching_changes_gets_one_prompt_at_a_time():
    generator = generator_of(model := tiny_model("rwkv").eval().to(DEVICE))
    assert generator.method == ALONE
    assert_greedy(model, PROMPTS, generator.generate(PROMPTS, Decoding(5), ()))


def test_a_model_that_fails_on_our_cache_runs_on_its_own(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "finetune")
    monkeypatch.setattr(decode.KVCache, "attend", lambda *_: 1 / 0)
    generator = generator_of(model := build("gpt2"))
    assert generator.method == PADDED and "KV cache fails: division by zero" in caplog.text
    assert_greedy(model, PROMPTS, generator.generate(PROMPTS, Decoding(5), ()))


def test_an_overflow_goes_on_in_fp32_unless_fp16_was_named(monkeypatch):
    model = build("llama")
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda _, inputs: inputs[0] * (1e6 if inputs[0].shape[1] > 15 else 1)
    )
    monkeypatch.setattr(standalone, "half_dtypes", lambda *_: [torch.float16, torch.float32])
    generator = generator_of(model, "auto", PROMPTS[1:2])
    assert generator.dtype == torch.float16
    answers = generator.generate(PROMPTS, Decoding(3), ())
    assert (generator.dtype, list(map(len, answers))) == (torch.float32, [3] * 5)
    with pytest.raises(RunError, match="overflows in fp16"):
        generator_of(model, "fp16", PROMPTS[1:2]).generate(PROMPTS, Decoding(3), ())


@pytest.mark.parametrize("name", ["gemma4-moe", "qwen3.5-moe"])
def test_routers_and_logits_stay_in_fp32(name):
    generator, dtypes = generator_of(build(name), "fp16"), set()
    for module, index in routers_of(generator.model).items():
        module.register_forward_hook(lambda _, __, out, i=index: dtypes.add(out[i].dtype))
    generator.generate(PROMPTS, Decoding(2), (), lambda _, x: dtypes.add(x.half().float().equal(x)))
    assert (generator.dtype, dtypes) == (torch.float16, {torch.float32, False})


@pytest.mark.parametrize("name", MIXTURES)
def test_grouped_experts_and_their_adapters_follow_the_stock_loop(name, monkeypatch):
    model = build(name)
    for experts in experts_of(model):
        for matrix in expert_matrices(experts):
            count, rows, columns = matrix_shape(experts, matrix)
            factors = torch.randn(count, 2, columns), torch.randn(count, rows, 2)
            add_expert_adapter(experts, matrix, *(x.to(DEVICE) for x in factors), 0.05)
    generator = standalone_generator(model, Group(DEVICE), "fp16", PROMPTS)
    for prompts in (PROMPTS[:1], sorted(PROMPTS, key=len, reverse=True)):
        steps = []
        with monkeypatch.context() as patch:
            patch.setattr(type(generator.upcaster), "_run_slice", None)
            answers = generator.generate(prompts, Decoding(4), (), partial(keep_logits, steps))
        expected = [stock_logits(model, *pair) for pair in zip(prompts, answers, strict=True)]
        errors = (torch.stack(steps, 1) - torch.stack(expected)).norm(dim=-1)
        assert errors.median() < 5e-3 * expected[0].norm(dim=-1).mean()


@pytest.mark.pinned_only
def test_real_pythia_refuses_bf16_and_needs_its_centring_for_fp16(monkeypatch, caplog):
    model = AutoModelForCausalLM.from_pretrained(
        PYTHIA, dtype=torch.float32, attn_implementation="eager"
    )
    texts = ["Note: two red ladders go to the library on Monday, and", "Once upon a time there"]
    prompts = AutoTokenizer.from_pretrained(PYTHIA)(texts)["input_ids"]
    halves = [torch.bfloat16, torch.float16, torch.float32]
    monkeypatch.setattr(standalone, "half_dtypes", lambda *_: halves)
    caplog.set_level(logging.INFO, "finetune")
    assert generator_of(model, "auto", prompts).dtype == torch.float16, caplog.text
    assert generator_of(model, "bf16", prompts).dtype == torch.bfloat16
    assert "For the model's own answers, use fp32" in caplog.text
    monkeypatch.setattr(standalone, "_centre", lambda *_: None)
    assert generator_of(model, "auto", prompts).dtype == torch.float32, caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "neox", "gemma2", "gemma4", "qwen3.5", *MIXTURES])
def test_graphs_and_half_precision_follow_the_stock_model(name, monkeypatch):
    monkeypatch.setattr(decode, "VISIBLE_STEP", 64)
    monkeypatch.setattr(decode, "MIN_DROPPED_ROWS", 1)
    generator = generator_of(model := build(name))
    whole = generator.generate(PROMPTS, Decoding(100), ())
    stop_ids = {answer[30] for answer in whole[:3]}
    assert_greedy(model, PROMPTS, generator.generate(PROMPTS, Decoding(100), stop_ids))
    assert_greedy(model, PROMPTS, whole)
    assert generator.cached.uses_graphs == (name not in MIXTURES)
    half = generator_of(model, "auto")
    assert half.dtype == torch.float16
    for prompt, answer in zip(PROMPTS, half.generate(PROMPTS, Decoding(100), ()), strict=True):
        logits = stock_logits(model, prompt, answer)
        gaps = logits.amax(-1) - logits[range(100), answer]
        assert gaps.mean() < 0.005
    assert half.cached.uses_graphs
