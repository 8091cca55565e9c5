"""Token rows and `lora.also_train` on two real CPU processes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load

from tests.models.lora.adapters import chatml_run
from tests.processes import run_ranks, training
from tests.support import weights


@pytest.mark.parametrize(("strategy", "tied"), [("ddp", False), ("fsdp", True)])
def test_two_processes_resume_what_one_began(cli, command, base, tokenizer, strategy, tied):
    """There are three token rows, which two ranks cannot shard evenly."""
    base |= chatml_run(tokenizer, "llama", "identical", torch.bfloat16, tie_word_embeddings=tied)
    base |= {"lora.also_train": "[k_proj, norm]", "data.special_tokens": "<new>"}
    base |= {"checkpoint.every": 1, "checkpoint.keep": 3, "train.eps": 1e-5}
    base |= {"eval.prompts": "Note", "eval.max_new_tokens": 3}
    assert cli("train", "output=one")[0] == 0
    shutil.copytree("one/checkpoints/step-1", "run/checkpoints/step-1")
    keys = training(base, f"distributed.strategy={strategy}", "--json")
    status, out, err = run_ranks(keys)
    assert status == 0, err
    summary = json.loads(out)
    assert "after step 1" in err
    assert len(summary["choices"]["token_rows"]) == 3
    assert summary["parity"]["worst_grad_cosine"] > 0.9999
    torch.testing.assert_close(load(weights()), load(weights("one")), atol=1e-5, rtol=0)
    assert command("export", "run/checkpoints/step-3", "--to", "joined/model")[0] == 0
    assert weights("joined") == weights()
