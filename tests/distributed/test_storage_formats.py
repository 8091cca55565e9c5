"""FSDP with weights in 16, 8 and 4 bits, and with experts, on two real ranks."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load

from finetune.cli import main
from tests.distributed.test_sharding import BACKENDS, on_two_ranks
from tests.models.checkpoints import tiny_checkpoint
from tests.models.test_checkpoint import publish
from tests.support import MEMORY_OPTIONS, assert_same_losses, save_model, weights

BF16, QLORA = MEMORY_OPTIONS["bf16"], MEMORY_OPTIONS["qlora"]
PROMPTS = ("eval.prompts=Note", "eval.max_new_tokens=2")
COMPILED = ("train.precision=bf16", "train.compile=true", "attention.backend=sdpa")
# With one row and no clipping, two ranks compute the very gradient that one does.
SAME_GRADIENT = ("train.batch_size=1", "train.max_grad_norm=0")
EXPERT = "model.layers.0.mlp.experts.2.up_proj.weight"  # The second rank has it.
# Each case is a model and its settings. "published" is gpt-oss in MXFP4.
CASES = {
    "bf16": ("tied", *BF16, "train.optimizer_state=8bit", *SAME_GRADIENT),
    "qlora": ("qwen2_moe", *QLORA),
    "mxfp4": ("published", "lora.rank=4", *PROMPTS),
    "lora": ("llama", "lora.rank=4", "memory.checkpointing=1"),
}
GPU_CASES = {
    "bf16-compiled": ("llama", *BF16, *COMPILED),
    "qlora-compiled": ("llama", *QLORA, *COMPILED, "memory.checkpointing=true"),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_sharded_runs_pass_parity_and_resume_across_strategies(cli, base, tokenizer, backend):
    for kind in ("llama", "qwen2_moe"):
        save_model(tiny_checkpoint(kind).bfloat16(), tokenizer, kind)
    save_model(tiny_checkpoint("qwen3_moe", tie_word_embeddings=True), tokenizer, "tied")
    publish("gpt_oss", "mxfp4", tokenizer)
    base |= {"train.steps": 2, "train.batch_size": 2, "data.eval_fraction": 0.05}
    base |= {"checkpoint.every": 1, "parity.on_fail": "stop", "attention.backend": "eager"}
    chosen = CASES | (GPU_CASES if backend == "nccl" else {})
    cases = {name: [f"model.name={model}", *keys] for name, (model, *keys) in chosen.items()}
    for name, keys in cases.items():
        assert cli("train", *keys, f"output={name}-one")[0] == 0
    shutil.copytree("qlora-one/checkpoints/step-1", "qlora/checkpoints/step-1")
    sharded = ["--config", "base.yaml", "distributed.strategy=fsdp"]
    on_two_ranks(backend, "train", [[*sharded, *k, f"output={name}"] for name, k in cases.items()])
    for name in cases:
        summary = json.loads(Path(name, "run.json").read_text())["summary"]
        assert (summary["choices"]["strategy"], summary["parity"]["failed"]) == ("fsdp", 0)
        assert_same_losses(name, f"{name}-one")
    ours, one = (load(weights(folder))[EXPERT] for folder in ("bf16", "bf16-one"))
    assert (ours != one).float().mean() < 0.05  # Shards round as the whole matrix does.
    assert main(["export", "bf16/checkpoints/step-2", "--to", "joined/model"]) == 0
    assert weights("joined") == weights("bf16")
    shutil.copytree("bf16/checkpoints/step-1", "run/checkpoints/step-1")
    assert "after step 1" in cli("train", *cases["bf16"])[1]
    assert_same_losses("run", "bf16")
