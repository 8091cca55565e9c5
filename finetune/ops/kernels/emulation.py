"""bf16 matmuls on a CPU without bf16, where torch's own are up to 100 times slower than fp32's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_MATMULS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default)


class WidenedMatmuls(TorchDispatchMode):
    """bf16 operands, summed in fp32 and rounded once, are what bf16 hardware computes too."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _MATMULS and all(operand.dtype == torch.bfloat16 for operand in args):
            return func(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def emulate_if_missing(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Put it around both the forward and the backward pass. Compiled code cannot run inside."""
    missing = dtype == torch.bfloat16 and device.type == "cpu" and not _cpu_has_bf16()
    return WidenedMatmuls() if missing else nullcontext()


def _cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
