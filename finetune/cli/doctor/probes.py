"""The checks of `finetune doctor` that need torch: the GPU, each kernel, folders and logins."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import constants, get_token

from finetune.artifacts.tracking import resolve_mode
from finetune.cli.doctor import Finding, attempt
from finetune.data.batch import BatchShape, Example
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner
from finetune.ops.kernels.quantization import decode, encode_nf4
from finetune.ops.linear_attention import fla
from finetune.utils import device as devices
from finetune.utils.files import CACHE_VARIABLE, cache_folder
from finetune.utils.gpus import SHARED_MEMORY, Gpu, lacks_shared_memory

EXAMPLE_LENGTHS = (300, 150, 50)  # these are packed into one row
MAX_NF4_ERROR, MAX_FP8_ERROR = 0.15, 0.1  # relative; rounding alone gives about half of each


def probe_gpu(gpus: list[Gpu]) -> Finding:
    names = ", ".join(dict.fromkeys(f"{gpu.name}, {gpu.memory}" for gpu in gpus))
    listed = f"{len(gpus)} x {names}; driver {gpus[0].driver}" if gpus else "no driver answers"
    if fault := devices.gpu_fault():
        return Finding("GPU", False, f"{listed}; but {fault.reason}", fault.fix, needed=True)
    if not torch.cuda.is_available():
        fix = "Install NVIDIA's driver. In Docker, pass --gpus all."
        return Finding("GPU", False, f"{listed}, so runs use the CPU", fix)

    def compute() -> str:
        torch.ones(1, device="cuda").add(1).item()
        return f"{listed}; torch uses {torch.cuda.device_count()}, with CUDA {torch.version.cuda}"

    return attempt("GPU", compute, "Install a build of torch that has this GPU.", needed=True)


def probe_kernels() -> Iterator[Finding]:
    """Run each kernel and optional library on the device that a run would use."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        bf16 = devices.has_bf16(device)
        detail = "the default" if bf16 else "this GPU lacks it, so runs use fp16"
        yield Finding("bf16", bf16, detail)
        fix = "Install gcc and Python's headers, as with: apt-get install gcc python3-dev"
        yield attempt("compiler", partial(_check_compiler, device), fix, needed=True)
    try:
        yield from _check_attention(device)
    except RuntimeError:  # the GPU cannot compute at all, and probe_gpu reports why
        yield Finding("attention", False, "no kernel runs", "Fix the GPU.", needed=True)
    fix = f"Run: {fla.INSTALL}" if device.type == "cuda" else "Rent a GPU."
    yield attempt("linear attention", partial(_check_fla, device), fix)
    fix = "Run: pip install --force-reinstall --no-deps bitsandbytes"
    yield attempt("4-bit weights", partial(_check_nf4, device), fix)
    if missing := devices.missing_for_fp8(device):
        yield Finding("fp8", False, *missing)
    else:
        yield attempt("fp8", partial(_check_fp8, device), devices.INSTALL_TORCHAO)


def probe_environment(gpus: list[Gpu]) -> Iterator[Finding]:
    if not Path(cache_from_source(torch.__file__)).exists():
        fix = "Set PYTHONPYCACHEPREFIX to a folder of yours."
        fix = "Unset PYTHONDONTWRITEBYTECODE." if sys.dont_write_bytecode else fix
        yield Finding("bytecode", False, "torch has none, which slows every start", fix)
    for name, path, setting in (
        ("model cache", Path(constants.HF_HUB_CACHE), "HF_HOME"),
        ("token cache", cache_folder(), CACHE_VARIABLE),
        ("runs", Path("runs").absolute(), "output"),
    ):
        fix = f"Set {setting} to another folder."
        yield attempt(name, partial(_check_writable, path), fix, needed=True)
    if len(gpus) > 1 and lacks_shared_memory():
        detail = "small, which slows GPUs that have no direct link"
        yield Finding(SHARED_MEMORY, False, detail, "Pass --shm-size 1g to docker run.")
    mode = resolve_mode("auto")
    fix = "" if mode == "online" else "For live curves, set WANDB_API_KEY and no WANDB_MODE."
    yield Finding("W&B", mode == "online", f"runs are {mode}", fix)
    fix = "" if get_token() else "For private models and --push, set HF_TOKEN."
    yield Finding("Hub token", not fix, "none is set" if fix else "one is set", fix)


def _check_writable(path: Path) -> str:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    tempfile.TemporaryFile(dir=existing).close()
    return f"{path}, {shutil.disk_usage(existing).free / 2**30:,.0f} GiB free"


def _check_compiler(device: torch.device) -> str:
    values = torch.arange(8.0, device=device)
    _require_close(torch.compile(torch.sin, fullgraph=True)(values), values.sin(), 1e-4)
    return "torch.compile builds Triton kernels"


def _check_attention(device: torch.device) -> Iterator[Finding]:
    precision = devices.resolve_precision("auto", device)
    shape = BatchShape(1, 512, max(EXAMPLE_LENGTHS), len(EXAMPLE_LENGTHS))
    spec = AttentionSpec(shape, 4, 64, devices.dtype_of(precision), device)
    row = [Example(*np.zeros((2, length), np.int32)) for length in EXAMPLE_LENGTHS]
    autotuner = Autotuner(spec, [row])
    for name, backend in BACKENDS.items():
        failure = autotuner.run(backend, timed=False).failure
        fix = "Rent such a GPU." if backend.support.refusal(spec) else backend.fix
        detail = failure or f"values and gradients are right in {precision}"
        yield Finding(f"{name} attention", not failure, detail, fix if failure else "")


def _check_fla(device: torch.device) -> str:
    """Look for fla without running it, as its kernels are slow to compile."""
    if not (devices.has_triton(device) and find_spec("fla")):
        lack = "is not installed" if device.type == "cuda" else "needs a CUDA GPU"
        raise RuntimeError(f"fla {lack}, so Qwen 3.5 runs on slower PyTorch code")
    return "fla is installed; a Qwen 3.5 run checks its kernels before step 1"


def _check_nf4(device: torch.device) -> str:
    weight = torch.randn(64, 64, device=device)
    decoded = decode(*encode_nf4(weight), "nf4", [64, 64], torch.float32)
    _require_close(decoded, weight, MAX_NF4_ERROR)
    return "model.quantization=nf4 works"


def _check_fp8(device: torch.device) -> str:
    from finetune.ops.kernels.fp8 import Layer, cast, fp8_linear

    inputs, weight = torch.randn(2, 128, 128, device=device).bfloat16()
    outputs = fp8_linear(inputs, Layer(weight, None, cast(weight)))
    _require_close(outputs, inputs @ weight.T, MAX_FP8_ERROR)
    return "train.precision=fp8 works"


def _require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    if not (error := ((actual - expected).norm() / expected.norm()).item()) <= limit:
        raise ValueError(f"wrong values: relative error {error:.2g}")
