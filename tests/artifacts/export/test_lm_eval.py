"""lm-evaluation-harness scores an export on a local task as the stock model does."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from tests.data.support import jsonl
from tests.support import DEVICE, load_adapted, load_stock

pytestmark = [
    pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the lm-eval package"),
    pytest.mark.pinned_only,
]

COLOURS = ["red", "black", "orange"]
RECORDS = [
    {"question": f"Send {count} ladders in {COLOURS[count % 3]}. Colour:", "label": count % 3}
    for count in range(12)
]


def write_tasks(is_chat):
    Path("colours.jsonl").write_text(jsonl(*RECORDS))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "colours.jsonl"}}}
    shared |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "label"}
    shared |= {"doc_to_choice": COLOURS, "target_delimiter": "" if is_chat else " "}
    tasks = {
        "choose": {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]},
        "write": {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]},
    }
    tasks["write"]["generation_kwargs"] = {"until": [], "max_gen_toks": 6, "do_sample": False}
    Path("tasks").mkdir()
    for name, task in tasks.items():
        Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | task))


def samples(task):
    [path] = Path("results").rglob(f"samples_{task}_*.jsonl")
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])


@torch.no_grad()
def log_probability(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer], device=DEVICE)).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum().item()


@pytest.mark.parametrize(
    ("kind", "is_chat"), [("full", False), ("full", True), ("merged", True), ("adapter", True)]
)
def test_the_harness_has_the_stock_models_numbers(cli, command, tiny, monkeypatch, kind, is_chat):
    keys = ["parity.every=0", *["lora.rank=4"] * (kind != "full"), *["data.format=chat"] * is_chat]
    assert cli("train", *keys)[0] == 0
    assert command("export", "run", "--to", "out", *["--merge"] * (kind == "merged"))[0] == 0
    write_tasks(is_chat)
    monkeypatch.setenv("HF_DATASETS_CACHE", "datasets")
    source = f"{tiny},peft=out,tokenizer=out" if kind == "adapter" else "out"
    arguments = ["--model", "hf", "--model_args", f"pretrained={source},dtype=float32"]
    arguments += ["--tasks", "choose,write", "--include_path", "tasks", "--device", DEVICE.type]
    arguments += ["--output_path", "results", "--log_samples", *["--apply_chat_template"] * is_chat]
    subprocess.run([sys.executable, "-m", "lm_eval", *arguments], check=True)

    model = load_stock("run/model") if kind == "full" else load_adapted(tiny, "run/model")
    tokenizer, right = AutoTokenizer.from_pretrained("run/model"), 0
    for record, sample in zip(RECORDS, samples("choose"), strict=True):
        prompt = tokenizer.encode(record["question"])
        if is_chat:
            messages = [{"role": "user", "content": record["question"]}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        answers = [tokenizer.encode(colour if is_chat else f" {colour}") for colour in COLOURS]
        if is_chat:  # The harness scores the newline that ends a prompt as part of the answer.
            prompt, answers = prompt[:-1], [prompt[-1:] + answer for answer in answers]
        expected = [log_probability(model, prompt, answer) for answer in answers]
        scored = [float(response[0]) for response in sample["filtered_resps"]]
        assert scored == pytest.approx(expected, abs=1e-3)
        right += expected.index(max(expected)) == record["label"]
    [results] = Path("results").rglob("results_*.json")
    accuracy = json.loads(results.read_text())["results"]["choose"]["acc,none"]
    assert accuracy == pytest.approx(right / len(RECORDS))

    Path("prompts.jsonl").write_text(jsonl(*(record["question"] for record in RECORDS)))
    options = "--prompts", "prompts.jsonl", "--max-new-tokens", 6, "--precision", "fp32", "--json"
    ours = [a["answer"] for a in json.loads(command("generate", "run", *options)[1])["answers"]]
    assert [sample["resps"][0][0] for sample in samples("write")] == ours
