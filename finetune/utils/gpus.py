"""What the driver says of the machine's GPUs, and what they need of the machine."""

import logging
import os
import re
import shutil
import subprocess
from itertools import takewhile
from typing import NamedTuple

log = logging.getLogger(__name__)

PATIENCE_S = 60
SHARED_MEMORY = "/dev/shm"
ENOUGH_SHARED_BYTES = 2**29
OLDEST_DRIVERS = {"12": 525, "13": 580}  # by the major version of torch's CUDA
CUDA_12_CURE = (
    "Install the CUDA 12 build of torch: `make install DEVICE=cuda12` in a clone, "
    "`--build-arg CUDA=12` for the image, or see docs/install.md for pip."
)
# What nvidia-smi says if the driver was upgraded while loaded, or if a container has lost its GPU.
_BROKEN_DRIVER = re.compile(r"Failed to initialize NVML: (.*version mismatch|Unknown Error)")


class Gpu(NamedTuple):
    driver: str
    memory: str
    name: str


class Fault(NamedTuple):
    reason: str
    cure: str


def _query_driver() -> tuple[bool, str]:
    """Return whether nvidia-smi succeeded, and what it printed."""
    command = [
        "nvidia-smi",
        "--query-gpu=driver_version,memory.total,name",
        "--format=csv,noheader",
    ]
    try:
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE_S)
    except (OSError, subprocess.SubprocessError):
        return False, ""
    output = done.stdout + done.stderr if done.returncode else done.stdout
    return not done.returncode, output.decode(errors="replace")


def list_gpus() -> list[Gpu]:
    """Return the GPUs that the driver lists, whether or not torch can use them."""
    succeeded, output = _query_driver()
    lines = (line.split(", ", 2) for line in output.splitlines() if succeeded)
    return [Gpu(*fields) for fields in lines if len(fields) == len(Gpu._fields)]


def why_unused(built_for: str | None) -> Fault | None:
    """Explain why torch sees no GPU, or return None if the machine has none.

    `built_for` is `torch.version.cuda`.
    """
    restart = "Restart the container or the machine."
    if not (gpus := list_gpus()):
        broken = _BROKEN_DRIVER.search(_query_driver()[1])
        return Fault(f"nvidia-smi says {broken[0]!r}", restart) if broken else None
    major = gpus[0].driver.partition(".")[0]
    driver = int(major) if major.isdecimal() else max(OLDEST_DRIVERS.values())
    if driver < OLDEST_DRIVERS["12"]:
        install = f"Use a machine with driver {OLDEST_DRIVERS['12']} or later."
    elif driver < OLDEST_DRIVERS["13"]:
        install = CUDA_12_CURE
    else:
        install = "Run `make install DEVICE=gpu`, or: pip install --force-reinstall torch"
    if not built_for:
        return Fault("torch is built for a CPU", install)
    if driver < (oldest := OLDEST_DRIVERS.get(built_for.partition(".")[0], 0)):
        needs = f"torch's CUDA {built_for} needs driver {oldest}"
        return Fault(f"{needs}, and this machine has {gpus[0].driver}", install)
    if not count_visible():
        named = os.environ["CUDA_VISIBLE_DEVICES"]
        return Fault(f"CUDA_VISIBLE_DEVICES is {named!r}", "Unset it, or name a GPU.")
    return Fault("CUDA does not start", restart)


def are_hidden() -> bool:
    """Return True if CUDA_VISIBLE_DEVICES names no GPU, as "" and "-1" do."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return False
    first = named.partition(",")[0].strip()
    if first.isdecimal():
        return 0 < len(list_gpus()) <= int(first)
    return not first.startswith(("GPU-", "MIG-"))


def count_visible() -> int:
    """As CUDA counts them: it reads CUDA_VISIBLE_DEVICES up to the first entry that is no GPU."""
    count = len(list_gpus())
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count

    def exists(entry: str) -> bool:
        return int(entry) < count if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    return min(len(list(takewhile(exists, map(str.strip, named.split(","))))), count)


def lacks_shared_memory() -> bool:
    """Docker gives 64 MB, which NCCL fills between GPUs that cannot reach each other directly."""
    try:
        return shutil.disk_usage(SHARED_MEMORY).free < ENOUGH_SHARED_BYTES
    except OSError:
        return True


def spare_shared_memory() -> None:
    """Call before NCCL starts. The user's own setting wins."""
    if "NCCL_SHM_DISABLE" not in os.environ and lacks_shared_memory():
        os.environ["NCCL_SHM_DISABLE"] = "1"
        log.warning(
            "%s is small, so GPUs without a direct link exchange through sockets. For their full "
            "speed, pass --shm-size 1g to docker run",
            SHARED_MEMORY,
        )
