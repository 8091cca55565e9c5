"""Time a whole LoRA job, from the command to the saved adapter, beside TRL's `SFTTrainer`.

    python benchmarks/whole_job.py qwen3-0.6b RECORDS.jsonl FOLDER [--examples N] [--no-liger]
        [--trl-attention NAME]

It writes random weights of that shape to FOLDER, and numbered copies of the records as text. Each
side trains one epoch of packed rows in a new process, from empty token and compile caches. Ours
also runs its parity checks and writes its checkpoint and report. `--trl-attention` is TRL's
`attn_implementation`, which should be the fastest one that is installed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

ROWS, SEQ_LEN, RANK, LR = 2, 2048, 16, 2e-4
TOKENIZER = "EleutherAI/pythia-14m"
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FINETUNE_CACHE", "HF_DATASETS_CACHE")


def write_inputs(shape: str, records: Path, folder: Path, examples: int) -> None:
    import torch

    from finetune.bench.workload import random_model
    from finetune.config import apply_overrides
    from finetune.models.load import load_tokenizer

    config = apply_overrides({"model.name": shape, "data.train": str(records)})
    random_model(shape, config, torch.device("cpu")).bfloat16().save_pretrained(folder / "base")
    load_tokenizer(TOKENIZER).save_pretrained(folder / "base")
    texts = ["\n".join(json.loads(line).values()) for line in records.read_text().splitlines()]
    with (folder / "data.jsonl").open("w") as file:
        for number, text in enumerate(islice(cycle(texts), examples)):
            print(json.dumps({"text": f"{number}. {text}"}), file=file)


def train_with_trl(folder: Path, liger: bool, attention: str) -> None:
    """Train as TRL's documentation does, but without its default of activation checkpointing."""
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": torch.bfloat16, "attn_implementation": attention},
        num_train_epochs=1,
        per_device_train_batch_size=ROWS,
        max_length=SEQ_LEN,
        packing=True,
        learning_rate=LR,
        use_liger_kernel=liger,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        str(folder / "base"),
        settings,
        train_dataset=load_dataset("json", data_files=str(folder / "data.jsonl"), split="train"),
        peft_config=LoraConfig(r=RANK, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    # TRL's own `num_tokens` includes the padding of packed rows.
    print(json.dumps({"tokens": sum(map(sum, trainer.train_dataset["seq_lengths"]))}))


def timed(name: str, folder: Path, arguments: list[str]) -> tuple[float, int]:
    """Run Python with `arguments`. Return the seconds, and `tokens` from its last line of JSON."""
    environment = os.environ | {cache: str(folder / f"{name}-caches" / cache) for cache in CACHES}
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    seconds = time.perf_counter() - start
    tokens = json.loads(output.splitlines()[-1])["tokens"]
    print(f"{name}: {tokens:,} tokens in {seconds:.1f} s", flush=True)
    return seconds, tokens


def race(folder: Path, liger: bool) -> None:
    config = {
        "model": {"name": str(folder / "base")},
        "data": {"train": str(folder / "data.jsonl"), "max_length": SEQ_LEN, "eval_fraction": 0},
        "train": {"batch_size": ROWS, "lr": LR},
        "lora": {"rank": RANK},
        "wandb": {"mode": "disabled"},
        "output": str(folder / "finetune"),
    }
    (path := folder / "config.yaml").write_text(json.dumps(config))
    command = ["-m", "finetune", "train", "--config", str(path), "--json"]
    ours, our_tokens = timed("finetune", folder, command)
    theirs, their_tokens = timed("TRL", folder, [__file__, *sys.argv[1:], "--trl-only"])
    if our_tokens != their_tokens:
        sys.exit("The two sides trained on different tokens, so their times do not compare.")
    print(f"finetune is {theirs / ours:.2f}x as fast as TRL{' with Liger' * liger}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("records", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--examples", type=int, default=30000)
    parser.add_argument("--liger", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--trl-attention", default="sdpa")
    parser.add_argument("--trl-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trl_only:
        train_with_trl(args.folder, args.liger, args.trl_attention)
    else:
        args.folder.mkdir(parents=True)  # An earlier race's caches would be warm.
        write_inputs(args.shape, args.records, args.folder, args.examples)
        race(args.folder.absolute(), args.liger)
