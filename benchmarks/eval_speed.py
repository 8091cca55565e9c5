"""Time `finetune eval`, and the generation that it shares with `generate` and `chat`.

    python benchmarks/eval_speed.py gsm8k_test.jsonl FOLDER [--shape SHAPE] [--layers N]

The model has random weights and Pythia's tokenizer, so nearly every answer has all 256 tokens.
`eval` is timed as a whole command, with its imports, its loading and its check of the precision.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import random_model
from finetune.cli.answerer import StoredAnswerer
from finetune.config import apply_overrides
from finetune.distributed import join_group
from finetune.evaluate.answers import Decoding
from finetune.memory.allocator import release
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


def main(args: argparse.Namespace) -> None:
    save_random_model(args)
    release()
    command = [sys.executable, "-m", "finetune", "eval", args.folder, f"--data={args.records}"]
    command += ["--metric=number", f"--max-new-tokens={NEW_TOKENS}"]
    whole = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    print(f"finetune eval: {whole:.1f} s", file=sys.__stdout__, flush=True)
    questions = [json.loads(line)["question"] for line in args.records.read_text().splitlines()]
    prompts = load_tokenizer(TOKENIZER)(questions)["input_ids"]
    model, decoding = StoredAnswerer(args.folder, None, "auto"), Decoding(NEW_TOKENS)
    model.stop_ids = set()
    model.stream(prompts[0], Decoding(2), len)  # This loads it and checks the precision.
    batch = seconds(lambda: model.answers(prompts, decoding))
    rate = NEW_TOKENS / seconds(lambda: model.stream(prompts[0], decoding, len))
    report = f"{batch:.1f} s for {len(prompts):,} answers, {rate:.0f} tokens/s for one"
    print(f"once it is loaded: {report}", file=sys.__stdout__)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--layers", type=int)
    request_expandable_segments()
    with console_log():
        main(parser.parse_args())
