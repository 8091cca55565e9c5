"""Find the devices on which a sweep can run at the same time."""

import logging
import os
import re
import subprocess
from typing import NamedTuple

from finetune.utils.gpus import QUERY_TIMEOUT_S, count_visible_gpus

log = logging.getLogger(__name__)

MAX_USED_MIB = 1024  # A GPU with more memory in use is taken to be running something else.
_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits")


class Device(NamedTuple):
    name: str
    environment: dict[str, str]  # makes a process use it


def find_devices() -> list[Device]:
    """Return each visible GPU that is free, or the CPU if there is no GPU."""
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes", "on")
    if on_cpu or not (count := count_visible_gpus()):
        return [Device("the CPU", {})]
    order = {}
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        names = list(dict.fromkeys(name.strip() for name in visible.split(",")[:count]))
    else:
        # This makes CUDA number the GPUs as nvidia-smi does.
        names, order = list(map(str, range(count))), {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    used = _used_mib(names)
    if not (free := [name for name in names if used[name] <= MAX_USED_MIB]):
        free = [min(names, key=lambda name: used[name])]
        log.warning("sweep: no GPU is free, so the runs share GPU %s with other work", free[0])
    for name in (name for name in names if name not in free):
        log.info("sweep: leaving GPU %s alone, as %s MiB of it are in use", name, f"{used[name]:,}")
    return [Device(f"GPU {name}", order | {"CUDA_VISIBLE_DEVICES": name}) for name in free]


def _used_mib(names: list[str]) -> dict[str, int]:
    """Return the memory in use on each GPU, by its index or UUID. It is 0 where it is unknown."""
    try:
        done = subprocess.run(_QUERY, capture_output=True, timeout=QUERY_TIMEOUT_S)
        rows = re.findall(r"(?m)^(\d+), (\S+), (\d+)$", done.stdout.decode(errors="replace"))
    except (OSError, subprocess.SubprocessError):
        rows = []
    return {
        name: sum(int(mib) for index, uuid, mib in rows if name == index or uuid.startswith(name))
        for name in names
    }
