import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from finetune.bench.workload import architecture
from finetune.config.schema import LoraConfig, ParityLimits
from finetune.data.batch import IGNORE_INDEX, Example
from finetune.distributed import Group, ParallelStrategy
from finetune.memory import reference as sizes
from finetune.models import storage, upcast
from finetune.models.hf_compat import set_attention
from finetune.models.lora import add_adapters
from finetune.parity import reference as reference_module
from finetune.parity.reference import Reference
from tests.distributed.test_training import training
from tests.memory.test_estimate import peak_bytes
from tests.models.families import FAMILIES, GROUPED, family_model
from tests.models.test_upcast import ShapesMade
from tests.processes import run_ranks
from tests.support import (
    DEVICE,
    VOCABULARY,
    make_config,
    make_trainer,
    read_metrics,
    relative_error,
    rows_of,
    save_model,
    series,
    tiny_model,
)

TOKENS, FULL_CHUNK_ELEMENTS = 45, sizes.MIN_CHUNK_ELEMENTS
OTHERS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt_neox": {},
    "granite": GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "bloom": {},  # It does not call the attention interface.
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_UNCHUNKED_TOKENS", 16)
    monkeypatch.setattr(sizes, "MIN_CHUNK_ELEMENTS", 2000)


def build(name):
    model = tiny_model(name, **OTHERS[name]) if name in OTHERS else family_model(name)
    set_attention(model, "eager")
    return model.to(DEVICE)


def reference_of(model, chunked=True):
    with pytest.MonkeyPatch.context() as patch:
        if not chunked:
            patch.setattr(reference_module, "chunk_long_examples", lambda _: None)
        reference = Reference(model)
    reference.share_weights(model, ParallelStrategy(Group(DEVICE)))
    return reference


def example_of(tokens):
    ids, labels, _ = rows_of([tokens])[0][0]
    labels = labels.copy()
    labels[: tokens // 4] = IGNORE_INDEX
    return Example(ids, labels)


def assert_same(actual, expected, tolerance=1e-4):
    assert actual[0] == pytest.approx(expected[0], abs=tolerance / 10)
    assert actual[1].keys() == expected[1].keys()
    assert max(relative_error(actual[1][n], grad) for n, grad in expected[1].items()) < tolerance


@pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])
def test_chunks_give_the_stock_loss_and_gradients_without_whole_scores_or_logits(name):
    model, example = build(name), example_of(TOKENS)
    reference = reference_of(model)
    with ShapesMade() as made:
        actual = reference.differentiate([example])
    ids, labels = (torch.tensor(part, device=DEVICE).long()[None] for part in example[:2])
    loss = model(ids, labels=labels, use_cache=False).loss
    loss.backward()
    assert_same(actual, (loss.item(), {n: w.grad for n, w in model.named_parameters()}))
    assert any(shape.count(TOKENS) == 2 for shape in made.shapes) == (name == "bloom")
    assert not any({TOKENS, VOCABULARY} <= set(shape) for shape in made.shapes)


@pytest.mark.parametrize("stored_as", ["lora", "qlora", "trained bf16"])
def test_chunks_follow_weights_that_are_upcast(stored_as, monkeypatch):
    monkeypatch.setattr(upcast, "SLICE_BYTES", 4 * 64 * 200)
    model = build("gemma2").cpu()
    storage.cast_weights(model, torch.bfloat16)
    if stored_as == "qlora":
        storage.quantize(model, DEVICE, keep_originals=False)
    if "lora" in stored_as:
        add_adapters(model, LoraConfig(rank=4), 0)
        for weight in (w for name, w in model.named_parameters() if "lora_B" in name):
            weight.data.normal_(std=0.1)
    model.to(DEVICE)
    results = (reference_of(model, on).differentiate([example_of(TOKENS)]) for on in (True, False))
    assert_same(*results, 1e-4 if "lora" in stored_as else 2**-7)  # bf16 rounds its gradients.


def test_a_short_example_runs_as_in_the_stock_model_even_after_a_long_one():
    model, short = build("gpt-oss").cpu(), [example_of(16)]
    stock, chunked = copy.deepcopy(model), Reference(model)
    chunked.score([example_of(TOKENS)])
    ids, labels = (torch.tensor(part).long()[None] for part in short[0][:2])
    assert chunked.score(short) == stock.eval()(ids, labels=labels).loss.item()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_stock_half_precision_runs_in_chunks_too(attention):
    references = [reference_of(build("gemma3"), on) for on in (True, False)]
    for reference in references:
        reference.model.set_attn_implementation(attention)
    with ShapesMade() as made:
        actual = references[0].differentiate([example_of(TOKENS)], dtype=torch.bfloat16)
    expected = references[1].differentiate([example_of(TOKENS)], dtype=torch.bfloat16)
    assert_same(actual, expected, 0.05)
    assert not any(shape.count(TOKENS) == 2 for shape in made.shapes)


def test_a_long_prompt_is_prefilled_in_chunks():
    model = build("gemma3")
    ids = torch.tensor(example_of(TOKENS).input_ids, device=DEVICE).long()[None]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": torch.ones_like(ids)}
    with ShapesMade() as made:
        actual = reference_of(model).model.generate(ids, **options).logits
    expected = model.generate(ids, **options).logits
    assert relative_error(torch.stack(actual), torch.stack(expected)) < 1e-5
    assert not any(shape.count(TOKENS) == 2 for shape in made.shapes)


def test_a_check_in_chunks_follows_the_routes(base, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "MIN_CHUNK_ELEMENTS", 8000)
    name = save_model(family_model("qwen3-moe"), tokenizer, tmp_path / "m")
    trainer = make_trainer(base | {"model.name": name})
    parity = trainer.checker.check(trainer.sampler.rows(1)[:1])
    assert parity.routing_errors == 0
    assert parity.faults(ParityLimits(max_loss_delta=1e-5, min_grad_cosine=0.99999)) == []


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the profiler counts the CPU's allocations")
def test_memory_is_linear_in_the_length(monkeypatch):
    monkeypatch.setattr(sizes, "MIN_CHUNK_ELEMENTS", 2**17)
    reference = reference_of(build("llama"))
    short, long = (
        peak_bytes(lambda n=n: reference.differentiate([example_of(n)])) for n in (512, 1024)
    )
    assert long < 2 * short
    assert long < 4 * 4 * 1024**2 / 2  # half of one layer's scores


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "max_gib"), [(2048, 1.75), (32768, 7)])
def test_llama_8b_with_qlora_checks_a_whole_example_in_little_memory(tokens, max_gib, monkeypatch):
    monkeypatch.setattr(sizes, "MIN_CHUNK_ELEMENTS", FULL_CHUNK_ELEMENTS)
    config = make_config({"model.name": "m", "data.train": "d", "data.max_length": tokens})
    # Two blocks have as many inputs on the GPU as all of them have with offloading.
    with DEVICE:
        model = AutoModelForCausalLM.from_config(
            architecture("llama-3.1-8b", config, layers=2),
            dtype=torch.float32,
            attn_implementation="eager",
        )
    storage.cast_weights(model.cpu(), torch.bfloat16)
    storage.quantize(model, DEVICE, keep_originals=False)
    add_adapters(model, LoraConfig(rank=16), 0)
    reference = reference_of(model.to(DEVICE))
    ids = np.arange(tokens, dtype=np.int32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss, _ = reference.differentiate([Example(ids, ids)])
    assert torch.cuda.max_memory_allocated() - before < max_gib * 2**30
    assert loss == pytest.approx(math.log(model.config.vocab_size), abs=2)


CHUNKED_RUN = """
import runpy
from finetune.memory import reference

reference.MAX_UNCHUNKED_TOKENS, reference.MIN_CHUNK_ELEMENTS = 80, 4000
runpy.run_module("finetune", run_name="__main__")
"""


@pytest.mark.pinned_only
def test_sharded_ranks_agree_when_only_some_of_their_examples_run_in_chunks(base, tokenizer):
    Path("chunked.py").write_text(CHUNKED_RUN)
    base |= {"model.name": save_model(family_model("gemma2"), tokenizer, Path("gemma"))}
    base |= {"attention.backend": "eager"}
    keys = training(base, "distributed.strategy=fsdp", "train.steps=1", "parity.tokens=300")[1:]
    status, _, err = run_ranks(["chunked.py", "train", *keys])
    assert status == 0, err
    assert abs(series(read_metrics(), "parity/loss_delta")[0]) < 1e-5
    assert series(read_metrics(), "parity/grad_cosine")[0] > 0.99999
