"""The process group of a run. Every rank must make the same calls, in the same order."""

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
from finetune.utils.gpus import disable_nccl_shm_if_small
from finetune.utils.host_memory import local_world_size

Value = TypeVar("Value")

# This is long because the other ranks wait while rank 0 downloads or saves a model.
TIMEOUT = timedelta(hours=2)
_OTHER_ENGINES = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron"}
_SWITCHES = (*_OTHER_ENGINES, "ACCELERATE_USE_CPU", "ACCELERATE_USE_FSDP", "ACCELERATE_DEBUG_MODE")


@dataclass(frozen=True)
class Group:
    """The ranks of a run. Its collectives use Gloo on the CPU, so they never wait for a GPU."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    channel: dist.ProcessGroup | None = None  # None for one process

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_new_process_group(self) -> Self:
        """Return a copy with its own Gloo group, so that two threads' collectives cannot mix."""
        if self.world_size == 1:
            return self
        return replace(self, channel=dist.new_group(backend="gloo", timeout=TIMEOUT))

    def all_gather(self, value: Value) -> list[Value]:
        """Return every rank's `value`, in the order of the ranks."""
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
        """Return this rank's shard of `items`, and the size of the largest shard."""
        return items[self.rank :: self.world_size], math.ceil(len(items) / self.world_size)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise on every rank if the body fails on any. The body must not call a collective."""
        failure: RunError | OSError | None = None
        # After this barrier no rank is stuck elsewhere, so the watchdog can be paused.
        self.all_reduce_max(0)
        with watchdog.saving():
            try:
                yield
            except (RunError, OSError) as error:
                if self.world_size == 1:
                    raise
                failure = error
            failures = self.all_gather(failure)
        for rank, cause in enumerate(failures):
            if cause:
                kind = type(cause) if isinstance(cause, RunError) else RunError
                raise kind(f"process {rank}: {cause}" if rank else str(cause)).shared() from None

    def on_main(self, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0, and return its result or raise its error on every rank."""
        result: Any = None
        with self.sharing_errors():
            if self.is_main:
                result = work()
        return self.all_gather(result)[0]

    @contextmanager
    def reporting_lost_ranks(self) -> Iterator[None]:
        """Turn a failed collective in the body, as after a rank has died, into a `RunError`."""
        try:
            yield
        except BaseException as error:
            if self.world_size > 1 and not getattr(error, "is_shared", False):
                atexit.unregister(_destroy_group)  # it could deadlock with a waiting rank
            from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
            if not from_gloo and not isinstance(error, dist.DistError):
                raise
            raise RunError(
                f"process {self.rank} cannot reach the others ({first_line(error)})\n"
                "Run the same command again to resume."
            ) from None


def _destroy_group() -> None:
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
        disable_nccl_shm_if_small()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        watchdog.start()
    try:
        state = PartialState(cpu=on_cpu)
        device = torch.device("cpu") if on_cpu else state.device
        group = Group(device, state.process_index, state.num_processes).with_new_process_group()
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
    atexit.register(_destroy_group)
    return group


def ensure_process_group(device: torch.device) -> None:
    """Create a default process group of one rank if there is none, as DDP and FSDP need one."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
