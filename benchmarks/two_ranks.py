"""Check the memory plan of an FSDP run on two real ranks that share one GPU.

    python benchmarks/two_ranks.py llama-3.1-70b --layers 4 lora.rank=16 [KEY=VALUE ...]

The model has random weights. Each rank goes through two steps, a parity check and an evaluation,
and prints its peaks. NCCL takes the ranks for two machines and links them through the loopback
interface, so no speed is measured. Without a GPU, the ranks run on the CPU.
"""

import argparse
import os
import resource
import socket
import subprocess
import sys
import time

import torch

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import architecture, random_corpus, random_model
from finetune.config import apply_overrides
from finetune.data.batch import first_rows
from finetune.distributed import join_group
from finetune.models.load import empty_model
from finetune.models.storage import cast_weights, loading_dtype
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.utils.console import console_log
from finetune.utils.device import GIB, device_name
from finetune.utils.process import request_expandable_segments

KEYS = DEFAULTS | {"distributed.strategy": "fsdp", "train.steps": 2, "train.batch_size": 2}


def measure(shape: str, layers: int | None, overrides: list[str]) -> str:
    config, group = apply_overrides(KEYS, overrides), join_group()
    device, hf_config = group.device, architecture(shape, config, layers)
    if group.is_main:
        model = random_model(shape, config, device, layers)
    else:
        cast_weights(model := empty_model(hf_config), loading_dtype(config, hf_config.dtype))
    corpus = random_corpus("full", config, hf_config.get_text_config().vocab_size)
    setup = prepare(config, corpus, model, group)
    figures = {"estimated": setup.plan.estimated_gib}
    if device.type == "cuda":
        figures["allocated before step 1"] = torch.cuda.max_memory_allocated() / GIB
    trainer = Trainer(config, corpus, setup)
    trainer.train_step(1)
    trainer.memory.metrics()
    verdict = "off"
    if setup.checker:
        parity = setup.checker.check(first_rows(trainer.sampler.rows(2), config.parity.tokens, 2))
        verdict = " and ".join(parity.faults(config.limits)) or "passed"
    trainer.train_step(2)
    loss = trainer.runner.evaluate(corpus.eval)["eval/loss"]
    if memory := trainer.memory.metrics():
        figures |= {key: memory[f"memory/{key}_gib"] for key in ("allocated", "reserved")}
        figures["allocated between steps"] = torch.cuda.memory_allocated() / GIB
    figures["host RSS"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    return (
        f"rank {group.rank} on {device_name(device)}, GiB: "
        f"{', '.join(f'{name} {gib:.2f}' for name, gib in figures.items())}; "
        f"{memory.get('memory/driver_allocations', 0)} driver allocations after step 1; "
        f"parity {verdict}; evaluation loss {loss:.3f}"
    )


def launch() -> int:
    """Run this command as two ranks, and end both as soon as either fails."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_IB_DISABLE": "1"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, *sys.argv],
            env=os.environ | shared | {"RANK": rank, "NCCL_HOSTID": f"host{rank}"},
        )
        for rank in "01"
    ]
    try:
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
        return int(any(statuses))
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--layers", type=int)
    args = parser.parse_intermixed_args()
    request_expandable_segments()
    if "RANK" not in os.environ:
        sys.exit(launch())
    with console_log():
        result = measure(args.shape, args.layers, args.overrides)
    print(result, flush=True)
