"""The processes of a run. Every process must make the same calls, in the same order."""

import atexit
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from finetune.utils import watchdog
from finetune.utils.device import require_usable_gpu
from finetune.utils.errors import InputError, RunError, first_line
from finetune.utils.gpus import spare_shared_memory
from finetune.utils.host_memory import local_world_size

Value = TypeVar("Value")

# The others wait while the main process downloads a model or writes the result.
PATIENCE = timedelta(hours=2)
_OTHER_ENGINES = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron"}
_SWITCHES = (*_OTHER_ENGINES, "ACCELERATE_USE_CPU", "ACCELERATE_USE_FSDP", "ACCELERATE_DEBUG_MODE")


@dataclass(frozen=True)
class Group:
    """Its messages go between the hosts, and so never wait for a GPU's queue."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    channel: dist.ProcessGroup | None = None  # None for one process

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_new_channel(self) -> Self:
        """For another thread, whose messages must not mix with this one's."""
        if self.world_size == 1:
            return self
        return replace(self, channel=dist.new_group(backend="gloo", timeout=PATIENCE))

    def all_gather(self, value: Value) -> list[Value]:
        """Each process's `value`, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.channel)
        return values

    def all_reduce_max(self, number: float) -> float:
        if self.world_size == 1:
            return number
        largest = torch.tensor(number, dtype=torch.float64)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.channel)
        return largest.item()

    def shard(self, items: Sequence[Value]) -> tuple[Sequence[Value], int]:
        """This process's share of `items`, and the size of the largest share."""
        return items[self.rank :: self.world_size], math.ceil(len(items) / self.world_size)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails in one process, all raise its error. It must send no message itself."""
        failure: RunError | OSError | None = None
        # Once all are here, none can be waiting for a peer that is stuck elsewhere. So after a
        # signal the watchdog may let the body, and the wait for the slowest, take any time.
        self.all_reduce_max(0)
        with watchdog.saving():
            try:
                yield
            except (RunError, OSError) as error:
                if self.world_size == 1:
                    raise
                failure = error
            failures = self.all_gather(failure)
        for rank, found in enumerate(failures):
            if found:
                kind = type(found) if isinstance(found, RunError) else RunError
                raise kind(f"process {rank}: {found}" if rank else str(found)).shared() from None

    def on_main(self, work: Callable[[], Value]) -> Value:
        """Only the main process does `work`. All get its result or its error."""
        result: Any = None
        with self.together():
            if self.is_main:
                result = work()
        return self.all_gather(result)[0]

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around a command's work. It explains the loss of another process."""
        try:
            yield
        except BaseException as error:
            if self.world_size > 1 and not getattr(error, "is_shared", False):
                atexit.unregister(_leave)  # it could wait for a process that waits for this one
            lost = isinstance(error, RuntimeError) and "gloo" in str(error)
            if not lost and not isinstance(error, dist.DistError):
                raise
            raise RunError(
                f"process {self.rank} cannot reach the others ({first_line(error)})\n"
                "Run the same command again to resume."
            ) from None


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def join_group(needs_device: bool = True) -> Group:
    """Join the processes that the launcher started, or return the group that was joined before.

    A GPU that torch cannot use is an error, unless the caller runs no model and says so.
    """
    _require_supported_launch()
    if needs_device and not parse_flag_from_env("ACCELERATE_USE_CPU"):
        require_usable_gpu()
    return _join()


def _require_supported_launch() -> None:
    for variable in _SWITCHES:
        try:
            is_on = parse_flag_from_env(variable)
        except ValueError:
            raise InputError(f"{variable} must be true or false. Correct or unset it.") from None
        if is_on and (engine := _OTHER_ENGINES.get(variable)):
            raise InputError(
                f"the launcher asks for {engine}, which finetune does not use. Launch with "
                "--multi_gpu, and set distributed.strategy=fsdp to shard the model."
            )


@functools.cache
def _join() -> Group:
    # With this on, transformers waits for every rank while loading, but only rank 0 loads.
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING") != "false":
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
    local_ranks, gpus = local_world_size(), torch.cuda.device_count()
    if not on_cpu and local_ranks > gpus and not dist.is_initialized():
        raise InputError(
            f"{local_ranks} processes were launched on a machine with {gpus} GPU(s). "
            f"Pass --num_processes {gpus} to accelerate launch."
        )
    if not on_cpu and local_ranks > 1:
        spare_shared_memory()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        watchdog.start()
    try:
        state = PartialState(cpu=on_cpu)
        device = torch.device("cpu") if on_cpu else state.device
        group = Group(device, state.process_index, state.num_processes).with_new_channel()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot join the other processes ({first_line(error)})\nStart them with accelerate "
            "launch. On several machines, set GLOO_SOCKET_IFNAME to the network that links them."
        ) from None
    if (announced := os.environ.get("WORLD_SIZE", str(group.world_size))) != str(group.world_size):
        raise InputError(
            f"WORLD_SIZE is {announced}, but no launcher has started this process. Start it with "
            "accelerate launch --multi_gpu, or unset WORLD_SIZE."
        )
    atexit.register(_leave)
    return group


def require_backend(device: torch.device) -> None:
    """DDP and FSDP need one, even in a process that no launcher has started."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
