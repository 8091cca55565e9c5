"""Time `data.share_prefixes=auto` beside `false`, with and without a common prompt.

    python benchmarks/prefix_speed.py gsm8k_test.jsonl FOLDER [KEY=VALUE ...]

The records have a `question` and an `answer`. They train as chats, on Llama-3.2-1B's shape with
random weights, LoRA of rank 16 and Pythia's tokenizer, once behind a system prompt of 1,024 tokens
and once as they are. A rate is all tokens over all seconds of the steps after the first.
"""

import json
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from finetune.bench.options import DEFAULTS
from finetune.bench.workload import Workload
from finetune.config import Config, apply_overrides
from finetune.data.batch import count_tokens
from finetune.models.load import load_tokenizer
from finetune.utils.process import in_new_process, request_expandable_segments

SHAPE, TOKENIZER, SYSTEM_TOKENS = "llama-3.2-1b", "EleutherAI/pythia-14m", 1024
RULE = "Work through the problem one step at a time, and end with the result on a line of its own."
SETTINGS = {"model.name": TOKENIZER, "lora.rank": 16, "train.batch_size": 8, "train.steps": 40}
SETTINGS |= {"data.format": "chat", "data.chat_template": "plain", "data.eval_fraction": 0.01}


def write_records(records: Path, folder: Path) -> dict[str, Path]:
    tokenizer = load_tokenizer(TOKENIZER)
    system = tokenizer.decode(list(islice(cycle(tokenizer.encode(f" {RULE}")), SYSTEM_TOKENS)))
    files = {"prefixed": folder / "prefixed.jsonl", "plain": records}
    with files["prefixed"].open("w") as file:
        for line in records.read_text().splitlines():
            print(json.dumps({"system": system} | json.loads(line)), file=file)
    return files


def configure(records: Path, share: str, overrides: list[str]) -> Config:
    values = DEFAULTS | SETTINGS | {"data.train": str(records)}
    return apply_overrides(values, [f"data.share_prefixes={share}", *overrides])


def measure(config: Config, workload: Workload) -> dict[str, Any]:
    trainer = workload.trainer(config)
    trainer.train()
    steps = [record for record in trainer.history.records if record["step"] > 1]
    sizes = [count_tokens(trainer.sampler.rows(int(record["step"]))) for record in steps]
    seconds = sum(size / r["perf/tokens_per_s"] for size, r in zip(sizes, steps, strict=True))
    return trainer.plan.to_json() | {
        "tokens_per_s": sum(sizes) / seconds,
        "computed_fraction": sum(record["perf/computed_tokens"] for record in steps) / sum(sizes),
        "last_loss": steps[-1]["train/loss"],
        "parity_failures": trainer.history.failed_checks,
        **{key: value for key, value in steps[-1].items() if key.startswith("memory/")},
    }


if __name__ == "__main__":
    request_expandable_segments()
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    for name, path in write_records(Path(sys.argv[1]), folder).items():
        shared, plain = (
            in_new_process(measure, configure(path, share, sys.argv[3:]), Workload(SHAPE, None))
            for share in ("auto", "false")
        )
        print(json.dumps({"data": name, "auto": shared, "false": plain}))
        print(f"{name}: {shared['tokens_per_s'] / plain['tokens_per_s']:.2f}x")
