"""The device that a run has: its precision, its clock and its peak rate."""

import os
from contextlib import AbstractContextManager

import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin

from finetune.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Dense half-precision TFLOP/s from the datasheets. The first match in the GPU's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def make_accelerator() -> Accelerator:
    """Precision, compilation and accumulation are the trainer's, whatever the launcher says."""
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if processes > 1:
        raise InputError(
            f"{processes} processes were launched, but training runs on one device. "
            "Use: accelerate launch --num_processes 1 train.py ..."
        )
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision="no",
        dynamo_backend="no",
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
    )


def resolve_precision(wanted: str, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "auto":
        return "fp32" if not on_gpu else "bf16" if has_bf16 else "fp16"
    if wanted == "fp16" and not on_gpu:
        raise InputError("train.precision: fp16 needs a GPU. On a CPU use fp32 or bf16.")
    if wanted == "bf16" and not has_bf16:
        raise InputError(f"train.precision: {device_name(device)} has no bf16. Use fp16.")
    return wanted


def half_precision(wanted: str, device: torch.device) -> str:
    """The half precision that `wanted` names, or else the device's usual one."""
    usual = "auto" if device.type == "cuda" else "bf16"
    return resolve_precision(wanted if wanted in ("bf16", "fp16") else usual, device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device) -> float | None:
    name = device_name(device)
    return next((rate * 1e12 for model, rate in PEAK_TFLOPS.items() if model in name), None)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def keep_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
