"""Teach SmolLM2-135M-Instruct to reason, and count the answers that reason, are right, and stop.

    python benchmarks/reasoning.py FOLDER [--questions 40] [KEY=VALUE ...]

The data are stock-keeping sums from model-written templates, with the steps in `reasoning_content`.
`finetune train` trains on them, and stock transformers answers questions that it has not seen.
"""

import argparse
import json
import random
import re
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune.cli import main

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 600
ITEMS = ("saws", "ladders", "hammers", "buckets", "brooms", "drills")
QUESTIONS = (
    "We had {had} {item}. {came} came in and we sold {sold}. How many are left?",
    "The shelf held {had} {item}. We added {came}, then sold {sold}. How many now?",
)
SETTINGS = {
    "model.name": BASE,
    "data.reasoning": "inline",
    "data.max_length": 512,
    "train.batch_size": 1,
    "train.lr": 1e-4,
    "train.warmup_steps": 5,
    "wandb.mode": "disabled",
}


def make_records() -> list[dict[str, Any]]:
    """Return shuffled records, no two of which have the same three numbers."""
    rng, records = random.Random(0), []
    sums = [s for s in product(range(2, 20), range(2, 10), range(2, 10)) if s[0] + s[1] > s[2] + 1]
    for had, came, sold in rng.sample(sums, len(sums)):
        item, total = rng.choice(ITEMS), had + came
        question = rng.choice(QUESTIONS).format(had=had, came=came, sold=sold, item=item)
        answer = {
            "role": "assistant",
            "reasoning_content": f"{had} + {came} = {total}. {total} - {sold} = {total - sold}.",
            "content": f"{total - sold} {item}.",
        }
        records.append({"messages": [{"role": "user", "content": question}, answer]})
    return records


def score(name: str, records: list[dict[str, Any]]) -> str:
    """Answer greedily, with the template and the stop tokens of the model's own folder."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [record["messages"][:1] for record in records]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = model.generate(**prompts, max_new_tokens=96, do_sample=False)
    reasons = right = stops = 0
    for record, ids in zip(records, answers[:, prompts["input_ids"].shape[1] :], strict=True):
        text, expected = tokenizer.decode(ids, skip_special_tokens=True), record["messages"][1]
        reasons += bool(re.match(r"<think>\n\d+ \+ .+\n</think>\n\n\S", text))
        right += re.findall(r"\d+", text)[-1:] == expected["content"].split()[:1]
        stops += tokenizer.eos_token_id in ids
    counts = f"{reasons} reason, {right} end on the right number, {stops} stop"
    return f"{name}: of {len(records)} answers, {counts}. The last: {text!r}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the run")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--questions", type=int, default=40)
    args = parser.parse_intermixed_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    records, data, config = make_records(), args.folder / "sums.jsonl", args.folder / "sums.yaml"
    data.write_text("".join(json.dumps(record) + "\n" for record in records[:EXAMPLES]))
    paths = {"data.train": str(data), "output": str(args.folder / "run")}
    config.write_text(json.dumps(SETTINGS | paths))
    if status := main(["train", "--config", str(config), *args.overrides]):
        raise SystemExit(status)
    for name in (BASE, str(args.folder / "run" / "model")):
        print(score(name, records[EXAMPLES:][: args.questions]))
