"""Runs with adapters on the experts: their files, their resume and what is made from them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from finetune.training.inputs import load_inputs
from tests.models.checkpoints import tiny_checkpoint
from tests.support import load_adapted, load_stock, make_config, save_model, stock_loss

EXPERTS = ("lora.rank=2", "lora.targets=[experts, q_proj]", "train.lr=0.01", "parity.every=0")


def test_peft_and_the_merged_model_have_the_logged_loss(cli, command, base, tokenizer):
    name = save_model(tiny_checkpoint("gpt_oss"), tokenizer, "base")
    keys = (*EXPERTS, f"model.name={name}", "attention.backend=eager")
    status, out, err = cli("train", *keys, "--json")
    assert status == 0, err
    first, last = (json.loads(out)["eval_loss"][key] for key in ("first", "last"))
    assert abs(last - first) > 0.01
    assert command("export", "run", "--merge", "--to", "merged")[0] == 0
    rows = load_inputs(make_config(base | {"model.name": name})).corpus.eval
    with torch.no_grad():
        for model in (load_adapted(name, "run/model"), load_stock("merged")):
            assert stock_loss(model, rows).item() == pytest.approx(last, abs=1e-5)


def test_a_qlora_run_resumes_exports_and_generates(cli, command, stopped, tokenizer):
    name = save_model(tiny_checkpoint("mixtral"), tokenizer, "base")
    keys = (*EXPERTS, f"model.name={name}", "model.quantization=nf4", "data.eval_fraction=0")
    stopped(2, *keys)
    assert cli("train", *keys)[0] == cli("train", *keys, "output=unbroken")[0] == 0
    assert command("export", "run/checkpoints/step-3", "--to", "exported")[0] == 0
    unbroken, *others = (
        load_file(f"{folder}/adapter_model.safetensors")
        for folder in ("unbroken/model", "run/model", "exported")
    )
    assert sum("experts" in name and bool(tensor.any()) for name, tensor in unbroken.items()) == 8
    for tensors in others:
        torch.testing.assert_close(tensors, unbroken, atol=0, rtol=0)
    ask = ("--prompt", "Order", "--max-new-tokens", 4)
    answers = [
        command("generate", source, *ask)[:2] for source in ("run", "run/checkpoints/step-3")
    ]
    assert answers[0] == answers[1] and answers[0][0] == 0
