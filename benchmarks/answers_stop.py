"""Count the answers that stop after LoRA with ChatML, with and without training its tokens' rows.

    python benchmarks/answers_stop.py [--answers 40] [--max-new-tokens 96] [KEY=VALUE ...]

It trains SmolLM2-135M on data/orders.jsonl twice: as `finetune train` does, and with the embedding
and LM-head rows of ChatML's tokens left frozen. Stock PEFT loads each adapter, and stock `generate`
answers held-out prompts greedily.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM

from finetune.config import Config, apply_overrides
from finetune.data.batch import IGNORE_INDEX
from finetune.models.lora import save_adapter, saved_weights, set_trained_tokens
from finetune.training.inputs import Inputs, load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare

SETTINGS = {
    "model.name": "HuggingFaceTB/SmolLM2-135M",
    "data.train": str(Path(__file__).resolve().parents[1] / "data" / "orders.jsonl"),
    "data.format": "chat",
    "data.chat_template": "chatml",
    "data.max_length": 256,
    "lora.rank": 16,
    "train.lr": 5e-4,
    "train.steps": 100,
    "train.batch_size": 4,
    "parity.every": 0,
    "eval.every": 0,
}


def train(inputs: Inputs, train_rows: bool, folder: Path) -> float:
    """Save an adapter in `folder`, and return its held-out loss."""
    torch.compiler.reset()
    config, model = inputs.config, inputs.load_model()
    if not train_rows:
        set_trained_tokens(model, [])
    setup = prepare(config, inputs.corpus, model, inputs.group)
    trainer = Trainer(config, inputs.corpus, setup)
    trainer.train()
    state = {name: weight.detach() for name, weight in saved_weights(model).items()}
    save_adapter(model, state, config.model.name, folder)
    inputs.tokenizer.save_pretrained(folder)
    return setup.runner.evaluate(inputs.corpus.eval)["eval/loss"]


def count_stops(inputs: Inputs, folder: Path, answers: int, max_new_tokens: int) -> tuple[int, int]:
    """Return how many answers ended with the template's end token, and how many were asked for."""
    model = AutoPeftModelForCausalLM.from_pretrained(str(folder), dtype=torch.float32)
    model.to(inputs.group.device)
    ends, stopped = inputs.data.end_tokens, 0
    examples = list(inputs.corpus.eval.examples)[:answers]
    for input_ids, labels, _ in examples:
        prompt = torch.tensor(input_ids[None, : np.argmax(labels != IGNORE_INDEX)]).long()
        [output_ids] = model.generate(
            input_ids=prompt.to(model.device),
            attention_mask=torch.ones_like(prompt, device=model.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        stopped += output_ids[-1].item() in ends
    return stopped, len(examples)


def compare(config: Config, answers: int, max_new_tokens: int, scratch: Path) -> None:
    inputs = load_inputs(config)
    for name, train_rows in (("frozen", False), ("trained", True)):
        loss = train(inputs, train_rows, scratch / name)
        stopped, asked = count_stops(inputs, scratch / name, answers, max_new_tokens)
        print(
            f"{name} rows: {stopped} of {asked} answers stop; held-out loss {loss:.4f}", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--answers", type=int, default=40)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = apply_overrides(SETTINGS, args.overrides)
        compare(config, args.answers, args.max_new_tokens, Path(scratch))
