"""What a device supports: precisions, kernels and peak FLOP/s; and its random state."""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

import numpy as np
import torch

from finetune.utils.errors import InputError, RunError
from finetune.utils.gpus import Fault, diagnose_no_cuda, gpus_are_hidden

GIB = 2**30
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
INSTALL_TORCHAO = "Install torchao 0.18 with pip."

# Dense half-precision TFLOP/s from the datasheets. The first match in the GPU's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def gpu_fault() -> Fault | None:
    """Return why torch cannot use this machine's GPU, or None if it can or there is none."""
    if not torch.cuda.is_available():
        return diagnose_no_cuda(torch.version.cuda)
    archs = [int(sm) for sm in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < min(archs, default=0):
        return Fault(
            f"this build of torch needs compute capability {min(archs) / 10}, and the GPU has "
            f"{major}.{minor}",
            "Use a newer GPU, or install torch's build for CUDA 12.6.",
        )
    return None


def require_usable_gpu() -> None:
    """Refuse to fall back to the CPU on a machine with a GPU, unless the user has hidden it."""
    if (fault := gpu_fault()) and not gpus_are_hidden():
        raise RunError(
            f"this machine has a GPU that torch cannot use: {fault.reason}. {fault.fix}\n"
            'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
        )


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def dtype_of(precision: str) -> torch.dtype:
    """Return the activations' dtype. In fp8 that is bf16, as only the matmuls are in 8 bits."""
    return DTYPES["bf16" if precision == "fp8" else precision]


def missing_fp8_hardware(device: torch.device) -> str | None:
    """Return why the device has no fp8 matmuls, or None if it has."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        return None
    name = device_name(device) if device.type == "cuda" else "a CPU"
    return f"needs an Ada or Hopper GPU, or a later one, and this is {name}"


def missing_for_fp8(device: torch.device) -> tuple[str, str] | None:
    """Return what `train.precision=fp8` lacks on this device and how to fix that, or None."""
    if reason := missing_fp8_hardware(device):
        return reason, "Rent such a GPU."
    return None if find_spec("torchao") else ("needs torchao", INSTALL_TORCHAO)


def resolve_precision(wanted: str, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    if wanted == "auto":
        return "fp32" if not on_gpu else "bf16" if has_bf16(device) else "fp16"
    if wanted == "fp16" and not on_gpu:
        raise InputError("train.precision: fp16 needs a GPU. On a CPU use fp32 or bf16.")
    if wanted == "bf16" and not has_bf16(device):
        raise InputError(f"train.precision: {device_name(device)} has no bf16. Use fp16.")
    if wanted == "fp8" and (lack := missing_for_fp8(device)):
        raise InputError("train.precision: fp8 {}. {} Or use auto.".format(*lack))
    return wanted


def half_precision(wanted: str, device: torch.device) -> str:
    """Return `wanted` if it is bf16 or fp16, and else the device's default half precision."""
    default = "auto" if device.type == "cuda" else "bf16"
    return resolve_precision(wanted if wanted in ("bf16", "fp16") else default, device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float | None:
    name = device_name(device) if dtype != torch.float32 else ""
    return next((rate * 1e12 for model, rate in PEAK_TFLOPS.items() if model in name), None)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Check for NaN and infinity without allocating a full-size mask."""
    checked = [t for t in tensors if t.is_floating_point() and t.numel()]
    return bool(torch.nn.utils.get_total_norm(checked, torch.inf).isfinite())


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TF32, which some Docker images enable and which has only fp16's ten bits."""
    if (before := torch.get_float32_matmul_precision()) == "highest":
        yield  # Setting even the same value would make torch 2.16 recompile the blocks.
        return
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def seed_step(device: torch.device, seed: int, step: int, rank: int) -> None:
    """Seed dropout from the step and the rank, so that a resumed run draws the same masks."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index or 0]
    generator.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))
