"""Time `finetune eval` and the generation that `chat` shares, beside transformers' `generate`.

    python benchmarks/eval_speed.py gsm8k_test.jsonl FOLDER [--shape SHAPE] [--layers N]

The model has random weights and Pythia's tokenizer, so nearly every answer has all 256 tokens.
`eval` is timed as a whole command, with its imports, its loading and its check of the precision.
transformers runs in bf16, on its dynamic cache and compiled on its static one. It is timed after a
first call with the same shapes, and gets the questions sorted by length, in two batches.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from transformers import AutoModelForCausalLM, GenerationConfig

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import random_model
from finetune.cli.answerer import StoredAnswerer
from finetune.config import apply_overrides
from finetune.distributed import join_group
from finetune.evaluate.answers import Decoding
from finetune.evaluate.decode import Prompts
from finetune.evaluate.kv_cache import KERNELS
from finetune.memory.allocator import release
from finetune.models.linear_attention import use_fla_kernel
from finetune.models.load import load_tokenizer
from finetune.utils.console import console_log
from finetune.utils.device import synchronize
from finetune.utils.process import request_expandable_segments

TOKENIZER, NEW_TOKENS = "EleutherAI/pythia-14m", 256


def save_random_model(args: argparse.Namespace) -> None:
    config = apply_overrides(DEFAULTS | {"lora.rank": 1})  # Its matrices are then in bf16.
    model = random_model(args.shape, config, device := join_group().device, args.layers)
    model.generation_config = GenerationConfig()
    model.to(device, torch.bfloat16).save_pretrained(args.folder)
    load_tokenizer(TOKENIZER).save_pretrained(args.folder)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    synchronize(join_group().device)
    return time.perf_counter() - start


def ours(folder: Path, prompts: Prompts) -> Callable[[], Any]:
    """Load the model and check its precision. Return a function that answers the prompts."""
    model = StoredAnswerer(folder, None, "auto")
    model.stop_ids = set()
    model.answers(prompts, Decoding(2))
    return partial(model.answers, prompts, Decoding(NEW_TOKENS))


def stock(cache: str, folder: Path, prompts: Prompts) -> Callable[[], Any]:
    """Load transformers' model and warm it up. Return a function that answers the prompts."""
    device, tokenizer = join_group().device, load_tokenizer(TOKENIZER)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    use_fla_kernel(model, device)
    if len(prompts) > 1:
        # To decode, transformers copies each token's experts, which is slow for a large batch.
        # Without this method it keeps its grouped matmuls.
        model._optimize_model_for_decode = nullcontext
    by_length, half = sorted(prompts, key=len), (len(prompts) + 1) // 2

    def generate(**options: Any) -> None:
        for batch in filter(None, (by_length[:half], by_length[half:])):
            inputs = tokenizer.pad({"input_ids": batch}, padding_side="left", return_tensors="pt")
            options |= {"max_new_tokens": NEW_TOKENS, "cache_implementation": cache}
            with sdpa_kernel(KERNELS):  # cuDNN would build a plan for each new length.
                model.generate(**inputs.to(device), **options)

    def after_four_tokens(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(ids),), next(calls) % 4 == 0, device=device)

    calls = itertools.count(1)
    generate(stopping_criteria=[after_four_tokens])
    return generate


SIDES: dict[str, Callable[[Path, Prompts], Callable[[], Any]]] = {
    "finetune": ours,
    "transformers": partial(stock, "dynamic"),
    "transformers, compiled": partial(stock, "static"),
}


def time_command(args: argparse.Namespace) -> float:
    command = [sys.executable, "-m", "finetune", "eval", args.folder, f"--data={args.records}"]
    command += ["--metric=number", f"--max-new-tokens={NEW_TOKENS}"]
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def read_prompts(records: Path) -> Prompts:
    questions = [json.loads(line)["question"] for line in records.read_text().splitlines()]
    return load_tokenizer(TOKENIZER)(questions)["input_ids"]


def main(args: argparse.Namespace) -> None:
    save_random_model(args)
    release()
    print(f"finetune eval: {time_command(args):.1f} s", file=sys.__stdout__, flush=True)
    prompts = read_prompts(args.records)
    for name, prepare in SIDES.items():
        batch = seconds(prepare(args.folder, prompts))
        release()
        rate = NEW_TOKENS / seconds(prepare(args.folder, prompts[:1]))
        release()
        report = f"{batch:.1f} s for {len(prompts):,} answers, {rate:.0f} tokens/s for one"
        print(f"{name}: {report}", file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--layers", type=int)
    request_expandable_segments()
    with console_log():
        main(parser.parse_args())
