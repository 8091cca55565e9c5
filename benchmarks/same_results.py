"""Check on the CPU that this checkout trains bit for bit like another, such as the last release.

    git worktree add ../release COMMIT
    python benchmarks/same_results.py ../release

Each case trains in both checkouts, and compares the losses and the saved weights. A third run is
stopped after one step in the other checkout, and resumed in this one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[1]
KEYS = [
    *("--config", "neox.yaml", f"data.train={ROOT}/data/orders.jsonl"),
    *("data.max_length=256", "data.eval_fraction=0.01", "train.steps=4", "train.batch_size=2"),
    *("train.warmup_steps=1", "eval.every=2", "wandb.mode=disabled"),
]
# Each case has a number of processes, and its own config keys.
CASES = {
    "full": (1, []),
    "bf16": (
        1,
        ["train.precision=bf16", "train.block_precision=fp16-attention", "memory.checkpointing=3"],
    ),
    "lora": (1, ["lora.rank=4", "lora.dropout=0.1"]),
    "llama-qlora": (
        1,
        ["model.name=HuggingFaceTB/SmolLM2-135M", "lora.rank=4", "model.quantization=nf4"],
    ),
    "ddp": (2, ["distributed.strategy=ddp"]),
    "fsdp": (2, ["distributed.strategy=fsdp"]),
}


def train(checkout: Path, case: str, output: Path, *keys: str) -> None:
    processes, case_keys = CASES[case]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(launcher if processes > 1 else []), "train.py", *KEYS, *case_keys]
    env = os.environ | {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
    command += [f"output={output}", *keys]
    done = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{case} failed in {checkout}:\n{done.stderr}")


def losses(run: Path) -> list[dict[str, float]]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in r.items() if k.startswith(("train/", "eval/"))} for r in records]


def is_same(run: Path, expected: Path) -> bool:
    ours, theirs = (load_file(next(r.glob("model/*.safetensors"))) for r in (run, expected))
    same_weights = ours.keys() == theirs.keys() and all(
        torch.equal(ours[name], theirs[name]) for name in theirs
    )
    return same_weights and losses(run) == losses(expected)


def compare(other: Path, case: str, folder: Path) -> bool:
    expected, ours, resumed = (folder / f"{case}-{name}" for name in ("other", "ours", "resumed"))
    train(other, case, expected)
    train(ROOT, case, ours)
    train(other, case, resumed, "train.max_minutes=0.0001")
    assert not (resumed / "model").exists(), "the run was meant to stop early"
    train(ROOT, case, resumed)
    results = {"trained": is_same(ours, expected), "resumed": is_same(resumed, expected)}
    verdicts = [f"{name}: {'same' if same else 'DIFFERENT'}" for name, same in results.items()]
    print(f"{case}: last loss {losses(ours)[-1]['train/loss']!r}; {'; '.join(verdicts)}")
    return all(results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = [compare(args.other.resolve(), case, Path(scratch)) for case in args.cases]
    sys.exit(not all(passed))
