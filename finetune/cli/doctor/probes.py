"""Try each kernel and library on the device that a run would get."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from finetune.cli.doctor.finding import Finding, attempt
from finetune.data.batch import BatchShape, Example
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner
from finetune.ops.kernels.frozen import decode_nf4, encode_nf4
from finetune.utils.device import (
    INSTALL_TORCHAO,
    dtype_of,
    has_bf16,
    lack_for_fp8,
    resolve_precision,
)

LENGTHS = (300, 150, 50)  # of the examples in a packed row
NF4_ERROR, FP8_ERROR = 0.15, 0.1  # relative; rounding gives about half of each


def probe() -> Iterator[Finding]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        bf16 = has_bf16(device)
        yield Finding(
            "bf16", bf16, "the default" if bf16 else "this GPU lacks it, so runs use fp16"
        )
        cure = "Install gcc and Python's headers, as with: apt-get install gcc python3-dev"
        yield attempt("compiler", partial(_compile, device), cure, needed=True)
    try:
        yield from _backends(device)
    except RuntimeError:  # the GPU computes nothing, as its own line says
        yield Finding("attention", False, "no kernel runs", "Mend the GPU.", needed=True)
    cure = "Run: pip install --force-reinstall --no-deps bitsandbytes"
    yield attempt("4-bit weights", partial(_quantize, device), cure)
    if lack := lack_for_fp8(device):
        yield Finding("fp8", False, *lack)
    else:
        yield attempt("fp8", partial(_fp8, device), INSTALL_TORCHAO)


def _compile(device: torch.device) -> str:
    values = torch.arange(8.0, device=device)
    _require_near(torch.compile(torch.sin, fullgraph=True)(values), values.sin(), 1e-4)
    return "torch.compile builds Triton kernels"


def _backends(device: torch.device) -> Iterator[Finding]:
    precision = resolve_precision("auto", device)
    shape = BatchShape(1, 512, max(LENGTHS), len(LENGTHS))
    spec = AttentionSpec(shape, 4, 64, dtype_of(precision), device)
    row = [Example(*np.zeros((2, length), np.int32)) for length in LENGTHS]
    trial = Autotuner(spec, [row])
    for name, kind in BACKENDS.items():
        failure = trial.run(kind, timed=False).failure
        cure = "Rent such a GPU." if kind.support.refusal(spec) else kind.cure
        detail = failure or f"values and gradients are right in {precision}"
        yield Finding(f"{name} attention", not failure, detail, cure if failure else "")


def _quantize(device: torch.device) -> str:
    matrix = torch.randn(64, 64, device=device)
    _require_near(decode_nf4(*encode_nf4(matrix), [64, 64], torch.float32), matrix, NF4_ERROR)
    return "model.quantization=nf4 works"


def _fp8(device: torch.device) -> str:
    from finetune.ops.kernels.fp8 import Layer, cast, fp8_linear

    inputs, matrix = torch.randn(2, 128, 128, device=device).bfloat16()
    outputs = fp8_linear(inputs, Layer(matrix, None, cast(matrix)))
    _require_near(outputs, inputs @ matrix.T, FP8_ERROR)
    return "train.precision=fp8 works"


def _require_near(found: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    if not (error := ((found - expected).norm() / expected.norm()).item()) <= limit:
        raise ValueError(f"wrong values: relative error {error:.2g}")
