"""Measure the memory of one rank of an FSDP run, with a single GPU.

    python benchmarks/shard_memory.py pythia-6.9b [--processes 8] [KEY=VALUE ...]

It runs rank 0, on the shipped config of that name. torch's fake backend allocates what
real collectives would and sends nothing, so the losses mean nothing and no speed is measured.
"""

import argparse
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import PreTrainedModel

from finetune.bench.options import SHAPES
from finetune.bench.workload import architecture, random_corpus
from finetune.config import Config, load_config
from finetune.data.batch import first_rows
from finetune.distributed import Group
from finetune.models.load import filled_model
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.utils.console import console_log
from finetune.utils.device import GIB, device_name
from finetune.utils.process import request_expandable_segments

Value = TypeVar("Value")


@dataclass(frozen=True)
class FakeGroup(Group):
    """A group in which every other rank has the same values as this one."""

    def all_gather(self, value: Value) -> list[Value]:
        return [value] * self.world_size

    def all_reduce_max(self, number: float) -> float:
        return number


def repeated_model(shape: str, config: Config) -> PreTrainedModel:
    """Build a large model quickly, by letting its blocks' matrices of one shape share memory."""
    matrices: dict[torch.Size, torch.Tensor] = {}

    def shared(name: str, size: torch.Size) -> torch.Tensor:
        if size not in matrices or "layers" not in name:
            matrices[size] = torch.empty(size).normal_(std=0.005)
        return matrices[size]

    return filled_model(architecture(shape, config), shared)


def measure(shape: str, processes: int, overrides: list[str]) -> str:
    device = torch.device("cuda", 0)
    dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    config = load_config(shape, ["train.steps=2", *overrides])
    corpus, model = random_corpus("full", config), repeated_model(shape, config)
    setup = prepare(config, corpus, model, FakeGroup(device, 0, processes))
    before_gib = torch.cuda.max_memory_allocated() / GIB
    trainer = Trainer(config, corpus, setup)
    trainer.train_step(1)
    trainer.memory.metrics()
    if setup.checker:
        setup.checker.check(first_rows(trainer.sampler.rows(2), config.parity.tokens, processes))
    trainer.train_step(2)
    trainer.runner.evaluate(corpus.eval)
    return (
        f"{device_name(device)}, {shape} as 1 of {processes}: "
        f"micro-batches of {trainer.runner.shape.batch_size}; "
        f"{before_gib:.1f} GiB allocated before step 1; {trainer.memory.metrics()}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--processes", type=int, default=8)
    args = parser.parse_intermixed_args()
    request_expandable_segments()
    with console_log():
        result = measure(args.shape, args.processes, args.overrides)
    print(result)
