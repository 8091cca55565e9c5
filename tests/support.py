"""Small models, data and stock-transformers references that the tests share."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from finetune.artifacts.export.provenance import Base, describe_provenance
from finetune.artifacts.export.save import TrainedModel, save_trained_model
from finetune.config import apply_overrides
from finetune.data.batch import Example
from finetune.training.inputs import load_inputs
from finetune.training.loop import Trainer
from finetune.training.setup import prepare

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "data" / "orders.jsonl"
PYTHIA = "EleutherAI/pythia-14m"
SMOL = "HuggingFaceTB/SmolLM2-135M"
VOCABULARY = 512
# The path that Pythia takes on a GPU. Curves on it are compared on the random model: real Pythia's
# move by 0.015 within four steps from rounding alone, which the compiler's tuning varies.
COMPILED_FP16 = (
    *("train.precision=bf16", "train.block_precision=fp16", "train.compile=true"),
    "train.steps=6",
)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


MEMORY_OPTIONS = {
    "lora": ("lora.rank=4", "lora.dropout=0.1"),
    "qlora": ("lora.rank=4", "model.quantization=nf4"),
    "bf16": ("train.weight_dtype=bf16",),
    "8bit": ("train.optimizer_state=8bit",),
    "offload": ("memory.offload=all", "memory.checkpointing=1"),
    "together": ("train.weight_dtype=bf16", "train.optimizer_state=8bit", "memory.offload=all"),
}


def train_tokenizer():
    bpe = ByteLevelBPETokenizer()
    texts = ["".join(json.loads(line).values()) for line in SAMPLE.read_text().splitlines()]
    bpe.train_from_iterator(texts, VOCABULARY, special_tokens=["</s>", "<s>"], show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token="</s>", bos_token="<s>"
    )


def tiny_model(model_type="gpt_neox", **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": 1,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | changes))
    with torch.no_grad():  # fresh biases are zero and attention is flat, which would hide faults
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def save_model(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_config(keys):
    return apply_overrides({k: str(v) if isinstance(v, Path) else v for k, v in keys.items()})


def make_trainer(keys):
    inputs = load_inputs(config := make_config(keys))
    setup = prepare(config, inputs.corpus, inputs.load_model(), inputs.group, inputs.prompts)
    return Trainer(config, inputs.corpus, setup)


def save_trained(trainer, folder):
    """Save the trainer's current weights as a model folder."""
    inputs = load_inputs(config := trainer.config)
    base = Base(name=config.model.name, dtype="fp32", digest="")
    provenance = describe_provenance(config, base, inputs.data, trainer.plan, trainer.history)
    save_trained_model(
        TrainedModel(trainer.runner.model.model, inputs.tokenizer, provenance), Path(folder)
    )


def spoil_gradients(trainer):
    """Make one gradient NaN until the returned hook is removed. Matmuls would bypass a hook."""
    trainer.runner.drop_graphs()  # So would a CUDA graph.
    vector = next(weight for weight in trainer.runner.model.parameters() if weight.ndim == 1)
    return vector.register_hook(lambda grad: grad * torch.nan)


def series(records, key):
    return [record[key] for record in records if key in record]


def read_metrics(folder="run"):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def curves(folder="run"):
    """The metrics that do not depend on the clock."""
    kept = ("step", "train/", "eval/")
    return [{k: v for k, v in r.items() if k.startswith(kept)} for r in read_metrics(folder)]


def assert_same_losses(folder, expected):
    for key in ("train/loss", "eval/loss"):
        wanted = series(curves(expected), key)
        assert series(curves(folder), key) == pytest.approx(wanted, abs=0.005)


def weights(folder="run"):
    [file] = Path(folder, "model").glob("*model.safetensors")
    return file.read_bytes()


def assert_as_unbroken(cli, *keys):
    assert cli("train", *keys)[0] == 0
    assert cli("train", *keys, "output=unbroken")[0] == 0
    assert curves() == curves("unbroken")
    assert weights() == weights("unbroken")


def checkpoints(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def snapshot(folder="run"):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def rows_of(*lengths):
    """Rows of examples with the given lengths, in which every token is trained."""
    ids = np.random.default_rng(0).integers(2, VOCABULARY, 4096, np.int32)
    return [[Example(ids[:n], ids[:n]) for n in row] for row in lengths]


def load_stock(name, dtype=torch.float32, attention="eager"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention)
    return model.to(DEVICE)


def load_adapted(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(load_stock(base), adapter, is_trainable=True).eval()


def stock_loss(model, rows):
    """The mean loss of a stock model over the trained tokens, each example run alone."""
    total, count = 0, 0
    for example in (example for row in rows for example in row):
        ids, labels = (torch.tensor(part, device=model.device).long() for part in example[:2])
        logits = model(ids[None], use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1].float(), labels[1:], reduction="sum")
        count += (labels[1:] != -100).sum()
    return total / count


def flat_gradient(model):
    return torch.cat([weight.grad.flatten() for _, weight in sorted(model.named_parameters())])


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_matches_stock(keys):
    """The fast path's loss and gradient on packed rows are those of the examples run alone."""
    trainer = make_trainer(keys)
    rows = trainer.sampler.rows(1)
    stock = load_stock(keys["model.name"])
    expected = stock_loss(stock, rows)
    expected.backward()
    assert abs(trainer.runner.backward(rows) - expected.item()) < 1e-5
    assert relative_error(flat_gradient(trainer.runner.model.model), flat_gradient(stock)) < 1e-4
    return trainer


def read_wandb(folder):
    """The records of the one offline W&B run in a run's folder."""
    [run] = Path(folder, "wandb").glob("offline-run-*")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", run]
    return list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))


def wandb_history(folder):
    rows = [record["history"]["item"] for record in read_wandb(folder) if "history" in record]
    return [{k: v for k, v in row.items() if not k.startswith("_")} for row in rows]


class Page(HTMLParser):
    """A report's text, tags and links, and each chart's text by its caption."""

    def __init__(self):
        super().__init__()
        self.text, self.tags, self.links, self.charts = "", set(), [], {}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def read_page(path):
    page, html = Page(), Path(path).read_text(encoding="utf-8")
    page.feed(html)
    page.charts = dict(re.findall("<figcaption>(.*?)</figcaption>(.*?)</figure>", html, re.DOTALL))
    return page
