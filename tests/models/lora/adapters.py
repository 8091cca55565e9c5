"""A tiny base model that never learned ChatML, and stock PEFT as the reference for its adapters."""

import copy
import json
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM

from tests.data.support import chat, jsonl, write
from tests.support import (
    DEVICE,
    SAMPLE,
    VOCABULARY,
    make_trainer,
    relative_error,
    save_model,
    save_trained,
    stock_loss,
    tiny_model,
)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ["<|im_start|>", "<|im_end|>"]
START, END = VOCABULARY, VOCABULARY + 1
TIED = {"tie_word_embeddings": True}
SIZES = {
    "gptj": {"rotary_dim": 16},
    "gemma3_text": {"head_dim": 32, "num_key_value_heads": 2},
    "gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
}


def chatml_run(tokenizer, kind="llama", markers="identical", dtype=torch.float32, **changes):
    """Save a model and some chats, and return the keys of a LoRA run on them.

    `markers` says what the ChatML tokens' embedding rows are: `identical`, `zero` or `random`. With
    `new` or `spare` the run adds the tokens, and the embedding must grow or has unused rows.
    """
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = CHATML
    rows = VOCABULARY if markers == "new" else VOCABULARY + 8
    model = tiny_model(kind, vocab_size=rows, **SIZES.get(kind, {}) | changes)
    keys = {"lora.rank": 4}
    if markers in ("new", "spare"):
        keys["data.special_tokens"] = json.dumps(MARKERS)
    else:
        tokenizer.add_tokens(MARKERS, special_tokens=True)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if markers in ("identical", "zero"):
            layer.weight.data[START:] = layer.weight.data[-1].clone() * (markers != "zero")
    records = map(json.loads, SAMPLE.read_text().splitlines()[:16])
    chats = (chat(r["prompt"][:40], r["completion"][1:24]) for r in records)
    return keys | {
        "model.name": save_model(model.to(dtype), tokenizer, Path("base").resolve()),
        "data.train": Path(write("chats.jsonl", jsonl(*chats))).resolve(),
    }


def parse_lists(keys):
    """Return `keys` with each list that is written as JSON text parsed."""
    return {k: json.loads(v) if str(v).startswith('["') else v for k, v in keys.items()}


def perturbed_trainer(keys):
    """Return a trainer whose trained weights have noise added, and save them in ./adapter."""
    trainer, random = make_trainer(parse_lists(keys)), torch.Generator().manual_seed(0)
    for weight in trainer.runner.weights.values():
        weight.data += 0.05 * torch.randn(weight.shape, generator=random).to(weight.device)
    save_trained(trainer, "adapter")
    return trainer


def load_with_peft(adapter, **options):
    model = AutoPeftModelForCausalLM.from_pretrained(
        str(adapter), dtype=torch.float32, attn_implementation="eager", **options
    )
    return model.to(DEVICE).eval()


def errors_against_peft(trainer):
    """Return the error of the loss, and the largest relative error of any weight's gradient."""
    rows, stock = trainer.sampler.rows(1), load_with_peft("adapter", is_trainable=True)
    expected = stock_loss(stock, rows)
    expected.backward()
    theirs = {}
    for name, weight in stock.base_model.model.named_parameters():
        name = name.replace("token_adapter.trainable_tokens_delta.default", "token_rows")
        if weight.grad is not None:
            theirs[name.replace("modules_to_save.default.", "")] = weight.grad
    trainer.runner.zero_grad()
    loss, ours = trainer.runner.backward(rows), trainer.runner.gradients()
    assert ours.keys() == theirs.keys()
    return abs(loss - expected.item()), max(relative_error(ours[n], theirs[n]) for n in ours)


def assert_matches_peft(trainer):
    loss_error, gradient_error = errors_against_peft(trainer)
    assert loss_error < 1e-5
    assert gradient_error < 1e-4
    parity = trainer.checker.check(trainer.sampler.rows(1))
    assert abs(parity.loss_delta) < 1e-5
    assert parity.worst_layer_error < 1e-3


def non_lora_weights(trainer):
    return sorted(name for name in trainer.runner.weights if ".lora_" not in name)
