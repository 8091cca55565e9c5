"""Follow TRL's preference trainers step by step in fp32, and print how far the two sides part.

    python benchmarks/follow_trl.py [OBJECTIVE ...] [--model NAME] [--steps N]

The pairs are the sample orders, each with another order's answer as its rejected one. Both sides
train all weights on the same batches. Ours shares prefixes. docs/preferences.md explains what is
changed in TRL's ORPO, and why TRL gets no BOS.
"""

import argparse
import json
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset

from finetune.config import apply_overrides
from finetune.training.inputs import load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare

ORDERS = Path(__file__).resolve().parents[1] / "data" / "orders.jsonl"
BATCH, LR, MARGIN, SEED = 2, 2e-6, 0.5, 42
BETAS = {"dpo": 0.1, "simpo": 2.0, "orpo": 0.1, "kto": 0.1}

Record = dict[str, Any]
Curve = list[tuple[float, float]]  # each step's loss and gradient norm


def make_records(objective: str, count: int) -> list[Record]:
    orders = list(map(json.loads, ORDERS.read_text().splitlines()[: count + 1]))
    pairs = [
        {"prompt": order["prompt"], "chosen": order["completion"], "rejected": other["completion"]}
        for order, other in pairwise(orders)
    ]
    if objective != "kto":
        return pairs
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for index, pair in enumerate(pairs)
        for side in ["rejected" if index % 3 == 1 else "chosen"]
    ]


def train_ours(objective: str, name: str, records: list[Record], folder: Path) -> Curve:
    if objective == "kto":  # TRL's trainer shuffles its data once, whatever the sampler.
        records = Dataset.from_list(records).shuffle(SEED).to_list()
    (path := folder / "data.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    settings = {"model.name": name, "data.train": str(path), "train.objective": objective}
    overrides = ["data.eval_fraction=0", "data.packing=false", "data.share_prefixes=true"]
    overrides += ["train.shuffle=false", "train.precision=fp32", "train.schedule=constant"]
    overrides += [f"train.batch_size={BATCH}", f"train.lr={LR}", "parity.every=0"]
    inputs = load_inputs(config := apply_overrides(settings, overrides))
    setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group)
    (trainer := Trainer(config, inputs.corpus, setup)).train()
    steps = [record for record in trainer.history.records if record["step"]]
    return [(record["train/loss"], record["train/grad_norm"]) for record in steps]


def train_trl(objective: str, name: str, records: list[Record], folder: Path) -> Curve:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    class ORPOOnAnswers(ORPOTrainer):
        """Takes the SFT term from the chosen answers alone, with the same weight for each pair."""

        def concatenated_forward(self, *arguments: Any) -> Any:
            chosen, *others, _ = super().concatenated_forward(*arguments)
            return chosen, *others, -chosen.mean()

    def load() -> Any:
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(name, **options)

    simpo = {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": MARGIN}
    trainers: dict[str, tuple[Any, Any, Record]] = {
        "dpo": (DPOTrainer, DPOConfig, {}),
        "simpo": (CPOTrainer, CPOConfig, simpo),
        "orpo": (ORPOOnAnswers, ORPOConfig, {}),
        "kto": (KTOTrainer, KTOConfig, {}),
    }
    trainer_class, config_class, own_settings = trainers[objective]
    settings = config_class(
        output_dir=str(folder / "trl"),
        beta=BETAS[objective],
        num_train_epochs=1,
        seed=SEED,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        learning_rate=LR,
        lr_scheduler_type="constant",
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **own_settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.bos_token, tokenizer.pad_token = None, tokenizer.eos_token
    trainer = trainer_class(
        load(),
        **({"ref_model": load()} if objective in ("dpo", "kto") else {}),
        args=settings,
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [(r["loss"], r["grad_norm"]) for r in trainer.state.log_history if "loss" in r]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", default=list(BETAS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    for objective in args.objectives:
        records = make_records(objective, BATCH * args.steps)
        with TemporaryDirectory() as folder:
            ours, theirs = (
                train(objective, args.model, records, Path(folder))
                for train in (train_ours, train_trl)
            )
        steps = list(zip(ours, theirs, strict=True))
        print(
            f"{objective}: {len(steps)} steps, loss {ours[0][0]:.4f} to {ours[-1][0]:.4f}; "
            f"at worst the loss differs by {max(abs(a[0] - b[0]) for a, b in steps):.1e}, and "
            f"the gradient's norm by {max(abs(a[1] / b[1] - 1) for a, b in steps):.1e} of itself",
            flush=True,
        )
