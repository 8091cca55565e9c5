"""Time an epoch of DPO, with the reference's pass, beside TRL's `DPOTrainer` at several settings.

    python benchmarks/dpo_speed.py [KEY=VALUE ...]

Both train LoRA of rank 16 on Llama-3.2-1B's shape with random weights, on the same random pairs:
prompts of 512 tokens, answers of 256, and 16 pairs a step. Neither side's start-up or compiling is
timed. Our seconds are those of the reference pass and all steps. TRL's are those of any reference
pass, and its median step times the number of steps.
"""

import json
import sys
import time
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.bench.options import DEFAULTS
from finetune.bench.workload import Workload
from finetune.config import Config, apply_overrides
from finetune.data.batch import IGNORE_INDEX, Example
from finetune.data.examples import Examples
from finetune.data.packing.corpus import build_corpus
from finetune.distributed import join_group
from finetune.training.loop import Trainer
from finetune.training.reference_pass import score_reference
from finetune.training.setup import prepare
from finetune.utils.device import GIB, synchronize
from finetune.utils.process import in_new_process, request_expandable_segments

WORKLOAD = Workload("llama-3.2-1b", None)
PROMPT, ANSWER, EOS = 512, 256, 0
SETTINGS = {"train.objective": "dpo", "lora.rank": 16, "train.lr": 5e-6, "train.steps": 16}
SETTINGS |= {"data.packing": False, "train.batch_size": 16, "data.eval_fraction": 0}


class TrlSettings(NamedTuple):
    micro_batch: int  # pairs
    liger: bool = True
    precomputes: bool = False
    compiled: bool = False


TRL_SETTINGS = (
    *(TrlSettings(4), TrlSettings(8), TrlSettings(16), TrlSettings(16, precomputes=True)),
    TrlSettings(8, liger=False, compiled=True),
)


def random_pairs(config: Config) -> list[list[list[int]]]:
    """Return each pair's prompt, chosen answer and rejected answer, the last two without EOS."""
    rng = np.random.default_rng(0)
    vocab_size, count = WORKLOAD.architecture(config).vocab_size, config.train.batch_size
    return [
        [rng.integers(1, vocab_size, size).tolist() for size in (PROMPT, ANSWER - 1, ANSWER - 1)]
        for _ in range(count * (config.train.steps or 1))
    ]


def our_trainer(config: Config, workload: Workload = WORKLOAD) -> Trainer:
    examples = []
    for prompt, *answers in random_pairs(config):
        for answer, desirable in zip(answers, (True, False), strict=True):
            ids, labels = ([*start, *answer, EOS] for start in (prompt, [IGNORE_INDEX] * PROMPT))
            examples.append(Example(np.array(ids, np.int32), np.array(labels, np.int32), desirable))
    group, corpus = join_group(), build_corpus(Examples.of(examples), None, config)
    model = workload.model(config, group.device)
    return Trainer(config, corpus, prepare(config, corpus, model, group))


def time_ours(trainer: Trainer) -> dict[str, Any]:
    start = time.perf_counter()
    score_reference(trainer.runner, trainer.corpus, trainer.sampler)
    reference_s = time.perf_counter() - start
    trainer.train()
    history = trainer.history
    return trainer.plan.to_json() | {
        "seconds": reference_s + history.training_seconds,
        "reference_seconds": reference_s,
        "parity_seconds": history.parity_seconds,
        "parity_failures": history.failed_checks,
        "first_loss": next(r["train/loss"] for r in history.records if r["step"]),
        **{key: value for key, value in history.records[-1].items() if key.startswith("memory/")},
    }


def run_ours(config: Config) -> dict[str, Any]:
    return time_ours(our_trainer(config))


def run_trl(config: Config, settings: TrlSettings, workload: Workload = WORKLOAD) -> dict[str, Any]:
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    device, step_ends, reference_s = join_group().device, [], [0.0]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            synchronize(device)
            step_ends.append(time.perf_counter())

    class Timed(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset  # It is tokenized already.

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            super()._precompute_ref_logps(arguments[0].take(2), "warm-up", 2)
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments)
            reference_s[0] = time.perf_counter() - start
            return dataset

    records = [
        {"prompt_ids": prompt, "chosen_ids": [*chosen, EOS], "rejected_ids": [*rejected, EOS]}
        for prompt, chosen, rejected in random_pairs(config)
    ]
    vocabulary = Tokenizer(models.WordLevel({"</s>": EOS}, "</s>"))
    model = workload.model(config, device).to(device, torch.bfloat16)
    model.set_attn_implementation("sdpa")
    with TemporaryDirectory() as folder:
        arguments = DPOConfig(
            output_dir=folder,
            num_train_epochs=1,
            per_device_train_batch_size=settings.micro_batch,
            gradient_accumulation_steps=config.train.batch_size // settings.micro_batch,
            learning_rate=config.train.lr,
            use_liger_kernel=settings.liger,
            precompute_ref_log_probs=settings.precomputes,
            torch_compile=settings.compiled,
            gradient_checkpointing=False,
            use_cpu=device.type == "cpu",
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Timed(
            model,
            args=arguments,
            train_dataset=Dataset.from_list(records),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="</s>"),
            peft_config=LoraConfig(r=config.lora.rank, target_modules="all-linear"),
            callbacks=[Clock()],
        ).train()
    step_s = median(end - start for start, end in pairwise(step_ends))
    return settings._asdict() | {
        "seconds": reference_s[0] + len(step_ends) * step_s,
        "reference_seconds": reference_s[0],
        "memory/allocated_gib": torch.cuda.max_memory_allocated() / GIB,
    }


if __name__ == "__main__":
    request_expandable_segments()
    config = apply_overrides(DEFAULTS | SETTINGS, sys.argv[1:])
    results = [in_new_process(run_ours, config)]
    results += [in_new_process(run_trl, config, settings) for settings in TRL_SETTINGS]
    print(*map(json.dumps, results), sep="\n")
    ours, best = results[0], min(results[1:], key=lambda result: result["seconds"])
    memory = ours["memory/allocated_gib"] / best["memory/allocated_gib"]
    print(f"{best['seconds'] / ours['seconds']:.2f}x TRL's best speed, in {memory:.2f}x its memory")
