"""Measure a whole run's memory: mixed lengths, evaluation, parity, saves, export and resume.

    python benchmarks/whole_run.py pythia-410m FOLDER [--starts 2] [KEY=VALUE ...]

It writes a model of that shape with random weights to FOLDER, and trains it on random words.
Each start is a process of its own, and takes six more steps.
"""

import argparse
import json
import math
import random
from pathlib import Path

import torch

from finetune.bench.options import SHAPES
from finetune.bench.workload import random_model
from finetune.cli.train import train
from finetune.config import Config, apply_overrides, with_values
from finetune.models.load import load_tokenizer
from finetune.utils.device import GIB
from finetune.utils.process import in_new_process

STEPS, EXAMPLES = 6, 800
TOKENIZER = "EleutherAI/pythia-14m"
WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was")


def write_inputs(shape: str, config: Config) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    random_model(shape, config, device).half().save_pretrained(config.model.name)
    load_tokenizer(TOKENIZER).save_pretrained(config.model.name)
    rng, longest = random.Random(0), config.data.max_length - 1
    with Path(config.data.train[0].path).open("w") as file:
        for _ in range(EXAMPLES):
            length = round(math.exp(rng.uniform(math.log(longest / 64), math.log(longest))))
            print(json.dumps({"text": " ".join(rng.choices(WORDS, k=length))}), file=file)


def start(config: Config) -> str:
    summary = train(config)
    choices, parity = summary["choices"], summary["parity"]
    # The run's own figures end with its last step. These include the last save and the export.
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    allocated = max(allocated, summary["memory"]["allocated_gib"] * GIB)  # with the graphs' memory
    return (
        f"{choices['device']}, to step {summary['steps']}: micro-batches of "
        f"{choices['micro_batch_size']}, {choices['checkpointing']} blocks recomputed; "
        f"{choices['estimated_gib']:.2f} GiB estimated, "
        f"{allocated / GIB:.2f} allocated, {reserved / GIB:.2f} reserved "
        f"({reserved / allocated:.3f}x); {summary['memory']}; "
        f"{parity['failed']} of {parity['checks']} checks failed"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--starts", type=int, default=2)
    args = parser.parse_intermixed_args()
    paths = {"model.name": "base", "data.train": "words.jsonl", "output": "run"}
    keys = {key: str(args.folder / name) for key, name in paths.items()}
    every = dict.fromkeys(("eval.every", "parity.every", "checkpoint.every"), 3)
    settings = apply_overrides(keys | every | {"wandb.mode": "disabled"}, args.overrides)
    in_new_process(write_inputs, args.shape, settings)
    for count in range(1, args.starts + 1):
        print(in_new_process(start, with_values(settings, {"train.steps": count * STEPS})))
