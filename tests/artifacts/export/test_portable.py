"""Exports must load in transformers 4 too, which `make test` installs beside the environment."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from tests.data.support import train_sentencepiece
from tests.support import PYTHIA, save_model, tiny_model

LOAD_SCRIPT = """
import sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
outputs = {"version": transformers.__version__}
for folder in folders:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], (folder, report)
    tokenizer, dtype = AutoTokenizer.from_pretrained(folder), str(model.dtype)
    chat = [{"role": "user", "content": "Two  red <|end|> saws, é."}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text * 3)["input_ids"]
    logits = model.float()(torch.tensor([ids])).logits.detach()
    outputs[folder] = logits, ids, dtype, model.generation_config.eos_token_id
"""
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GQA = {"num_key_value_heads": 1}
LAYER_TYPES = ["sliding_attention", "full_attention"]
ALTERNATING = GQA | {"layer_types": LAYER_TYPES, "sliding_window": 8}
GEMMA_3 = ALTERNATING | {
    "head_dim": 32,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    },
}
MODELS = {
    "gpt_neox": {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}},
    "llama": GQA | {"rope_parameters": LLAMA_3, "tie_word_embeddings": True},
    "mistral": GQA | {"sliding_window": 8},
    "qwen3": GQA | {"rope_parameters": {"rope_theta": 50.0}},
    "gptj": {"rotary_dim": 8},
    "gemma3_text": GEMMA_3,
    "olmo3": ALTERNATING | {"rope_parameters": {t: {"rope_theta": 50.0} for t in LAYER_TYPES}},
}
PROCESSOR_FILES = {
    "preprocessor_config.json": '{"image_processor_type": "Gemma3ImageProcessor"}',
    "processor_config.json": '{"image_seq_length": 4}',
    "chat_template.json": '{"chat_template": "the base model\'s"}',
    "tokenizer.model": "pieces",
}


def save_multimodal(tokenizer, folder):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = small | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    text = tiny_model("gemma3_text", **copy.deepcopy(GEMMA_3))
    config = Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = AutoModelForCausalLM.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    save_model(model, tokenizer, folder)
    tensors = load_file(path := Path(folder, "model.safetensors"))
    published = {  # transformers 5 has dropped a level of these names
        re.sub(
            r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name
        ): tensor.clone()
        for name, tensor in tensors.items()
    }
    save_file(published, path, {"format": "pt"})
    for name, content in PROCESSOR_FILES.items():
        Path(folder, name).write_text(content)


def save_with_old_keys(tokenizer, folder):
    """Save a Phi-3 as transformers 4 did, which accepts only its own spelling of LongRoPE."""
    save_model(tiny_model("phi3", pad_token_id=0), tokenizer, folder)
    config = json.loads(Path(folder, "config.json").read_text())
    del config["rope_parameters"]
    scaling = {"type": "longrope", "short_factor": [2.0] * 16, "long_factor": [4.0] * 16}
    config |= {"rope_theta": 50.0, "rope_scaling": scaling, "original_max_position_embeddings": 512}
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("keys", [["data.format=chat"], ["lora.rank=2"]])
def test_every_export_has_the_base_model_s_other_files(cli, command, tokenizer, keys):
    save_multimodal(tokenizer, "base")
    Path("base/notes.txt").write_text("private")
    assert cli("train", "model.name=base", "train.steps=1", "parity.every=0", *keys)[0] == 0
    assert command("export", "run/checkpoints/step-1", "--to=a")[0] == 0
    assert command("export", "run", "--merge", "--dtype=bf16", "--to=b")[0] == 0
    old = shutil.copytree("run/model", Path("old"), ignore=lambda *_: PROCESSOR_FILES)
    provenance = json.loads((old / "finetune.json").read_text()) | {"version": 1, "files": {}}
    (old / "finetune.json").write_text(json.dumps(provenance))
    assert command("export", old, "--to=c")[0] == 0
    expected = dict(PROCESSOR_FILES)
    if "data.format=chat" in keys:  # the processor then reads the trained template
        del expected["chat_template.json"]
    for folder in map(Path, ("run/model", "a", "b", "c")):
        names = [name for name in (*PROCESSOR_FILES, "notes.txt") if (folder / name).exists()]
        assert {name: (folder / name).read_text() for name in names} == expected


@pytest.mark.skipif("OLD_READER" not in os.environ, reason="`make test` installs transformers 4")
def test_transformers_4_and_5_read_the_same_tokens_and_logits(cli, command, tokenizer):
    runs = {PYTHIA: ["data.special_tokens=<|end|>"], "gptj": ["lora.rank=4"]}
    for model_type, changes in MODELS.items():
        model_tokenizer = train_sentencepiece() if model_type == "llama" else tokenizer
        save_model(tiny_model(model_type, **copy.deepcopy(changes)), model_tokenizer, model_type)
        runs.setdefault(model_type, ["data.special_tokens=<|end|>"])
    save_multimodal(tokenizer, "gemma3")
    save_with_old_keys(tokenizer, "phi3")
    runs |= {"gemma3": [], "phi3": []}
    folders = []
    for name, keys in runs.items():
        run = f"runs/{Path(name).name}"
        quick = "data.format=chat", "train.steps=1", "parity.every=0", "data.eval_fraction=0"
        assert cli("train", f"model.name={name}", f"output={run}", *quick, *keys)[0] == 0
        dtype = "bf16" if name == "mistral" else "fp32"
        assert command("export", run, "--merge", f"--dtype={dtype}", f"--to={run}-out")[0] == 0
        folders += [f"{run}-out", *[f"{run}/model"] * (name == PYTHIA)]
    script = f"folders = {folders}\n{LOAD_SCRIPT}torch.save(outputs, 'old.pt')"
    environment = os.environ | {"PYTHONPATH": os.environ["OLD_READER"]}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    exec(LOAD_SCRIPT, scope := {"folders": folders})
    old, new = torch.load("old.pt"), scope["outputs"]
    assert (old["version"][0], new["version"][0]) == ("4", "5")
    for folder in folders:
        assert old[folder][1:] == new[folder][1:], folder
        assert (old[folder][0] - new[folder][0]).abs().max() < 1e-5, folder
