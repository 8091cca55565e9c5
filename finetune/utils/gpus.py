"""Find the machine's GPUs with nvidia-smi, and diagnose a driver that torch cannot use."""

import logging
import os
import re
import shutil
import subprocess
from itertools import takewhile
from typing import NamedTuple

log = logging.getLogger(__name__)

_QUERY = ("nvidia-smi", "--query-gpu=driver_version,memory.total,name", "--format=csv,noheader")
QUERY_TIMEOUT_S = 60
SHARED_MEMORY = "/dev/shm"
MIN_SHARED_BYTES = 2**29
MIN_DRIVERS = {"12": 525, "13": 580}  # by the major version of torch's CUDA
INSTALL_CUDA_12 = (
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
    fix: str


def _query_driver() -> tuple[bool, str]:
    """Return whether nvidia-smi succeeded, and what it printed."""
    try:
        result = subprocess.run(_QUERY, capture_output=True, timeout=QUERY_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return False, ""
    output = result.stdout + result.stderr if result.returncode else result.stdout
    return not result.returncode, output.decode(errors="replace")


def list_gpus() -> list[Gpu]:
    """Return the GPUs that the driver lists, whether or not torch can use them."""
    succeeded, output = _query_driver()
    lines = (line.split(", ", 2) for line in output.splitlines() if succeeded)
    return [Gpu(*fields) for fields in lines if len(fields) == len(Gpu._fields)]


def diagnose_no_cuda(torch_cuda: str | None) -> Fault | None:
    """Explain why torch sees no GPU, given `torch.version.cuda`. Return None if there is none."""
    restart = "Restart the container or the machine."
    if not (gpus := list_gpus()):
        broken = _BROKEN_DRIVER.search(_query_driver()[1])
        return Fault(f"nvidia-smi says {broken[0]!r}", restart) if broken else None
    major = gpus[0].driver.partition(".")[0]
    driver = int(major) if major.isdecimal() else max(MIN_DRIVERS.values())
    if driver < MIN_DRIVERS["12"]:
        install = f"Use a machine with driver {MIN_DRIVERS['12']} or later."
    elif driver < MIN_DRIVERS["13"]:
        install = INSTALL_CUDA_12
    else:
        install = "Run `make install DEVICE=gpu`, or: pip install --force-reinstall torch"
    if not torch_cuda:
        return Fault("torch is built for a CPU", install)
    if driver < (minimum := MIN_DRIVERS.get(torch_cuda.partition(".")[0], 0)):
        needs = f"torch's CUDA {torch_cuda} needs driver {minimum}"
        return Fault(f"{needs}, and this machine has {gpus[0].driver}", install)
    if not count_visible_gpus():
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        return Fault(f"CUDA_VISIBLE_DEVICES is {visible!r}", "Unset it, or name a GPU.")
    return Fault("CUDA does not start", restart)


def gpus_are_hidden() -> bool:
    """Return True if CUDA_VISIBLE_DEVICES names no GPU, as "" and "-1" do."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return False
    first = visible.partition(",")[0].strip()
    if first.isdecimal():
        return 0 < len(list_gpus()) <= int(first)
    return not first.startswith(("GPU-", "MIG-"))


def count_visible_gpus() -> int:
    """Count GPUs as CUDA does: it reads CUDA_VISIBLE_DEVICES up to the first invalid entry."""
    count = len(list_gpus())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count

    def exists(entry: str) -> bool:
        return int(entry) < count if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    return min(len(list(takewhile(exists, map(str.strip, visible.split(","))))), count)


def lacks_shared_memory() -> bool:
    """Return True if /dev/shm is too small for NCCL without peer-to-peer, as Docker's 64 MB is."""
    try:
        return shutil.disk_usage(SHARED_MEMORY).free < MIN_SHARED_BYTES
    except OSError:
        return True


def disable_nccl_shm_if_small() -> None:
    """Set NCCL_SHM_DISABLE if /dev/shm is small, unless it is set. Call it before NCCL starts."""
    if "NCCL_SHM_DISABLE" not in os.environ and lacks_shared_memory():
        os.environ["NCCL_SHM_DISABLE"] = "1"
        log.warning(
            "%s is small, so GPUs without a direct link exchange through sockets. For their full "
            "speed, pass --shm-size 1g to docker run",
            SHARED_MEMORY,
        )
