"""FSDP's bf16 exchange, and retrying after running out of memory, on two real ranks."""

import json
from pathlib import Path

import pytest

from tests.models.checkpoints import tiny_checkpoint
from tests.processes import two_ranks
from tests.support import ROOT, save_model

BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
FSDP = {"distributed.strategy": "fsdp"}


def on_two_ranks(backend, function, argument):
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    script += f"from tests.distributed.ranks import {function} as run\n"
    script += "import json; run(json.loads(sys.argv[1]))\n"
    Path("script.py").write_text(script)
    with two_ranks(backend, "script.py", json.dumps(argument, default=str)):
        pass
    return Path("log").read_text()


@pytest.mark.parametrize("backend", BACKENDS)
def test_blocks_in_bf16_gather_the_values_that_one_gpu_computes_with(base, tokenizer, backend):
    """Two ranks cannot shard the three experts evenly."""
    base["model.name"] = save_model(tiny_checkpoint("mixtral"), tokenizer, "model")
    base |= {"train.precision": "bf16", "train.block_precision": "bf16"}
    on_two_ranks(backend, "exchange", base | FSDP | {"train.compile": backend == "nccl"})


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_ranks_can_try_again_when_one_runs_out_of_memory(base, backend):
    in_bf16 = {"train.precision": "bf16", "train.block_precision": "bf16"}
    cases = [{"distributed.strategy": "ddp", "train.cuda_graphs": False}, FSDP | in_bf16]
    on_two_ranks(backend, "retry", [base | case for case in cases])
