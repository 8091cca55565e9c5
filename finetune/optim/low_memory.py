"""AdamW for matrices in bf16, and for moments in bf16, in 8 bits or in host memory."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from finetune.config.schema import TrainConfig
from finetune.distributed import local
from finetune.ops.kernels.adamw import block_size, update
from finetune.utils.host_memory import HostArena

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALES = tuple(f"{key}_scales" for key in MOMENTS)
MOMENT_DTYPES = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "8bit": (torch.int8, torch.uint8),
}
# Weights updated at once. Uncompiled, each has a dozen fp32 temporaries.
COMPILED_CHUNK, GPU_CHUNK, CPU_CHUNK = 2**24, 2**22, 2**17
OFFLOADED_CHUNK = 2**22


class LowMemoryAdamW(torch.optim.Optimizer):
    """Biases and norms are few, and keep fp32 moments on the device."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: TrainConfig,
        moments: str,
        offload: bool,
        compiled: bool,
    ) -> None:
        super().__init__(groups, {"lr": config.lr})
        self._config, self._moments = config, moments
        self._device = device = groups[0]["params"][0].device
        self._host = HostArena(device) if offload else None
        self._compiled = compiled
        self._update: Callable[..., None] = update
        self._chunk = GPU_CHUNK if device.type == "cuda" else CPU_CHUNK
        if compiled:
            self._update = torch.compile(update, fullgraph=True, dynamic=False)
            self._chunk = OFFLOADED_CHUNK if offload else COMPILED_CHUNK
        # While one chunk's moments go back to the host, the next one's come from it.
        overlaps = offload and device.type == "cuda"
        self._streams = [torch.cuda.Stream(device) for _ in range(2 * overlaps)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for number, group in enumerate(self.param_groups):
            weights = [weight for weight in group["params"] if weight.grad is not None]
            self._allocate([weight for weight in weights if not self.state[weight]])
            for weight in weights:
                self.state[weight]["step"] += 1
            if vectors := [weight for weight in weights if weight.ndim <= 1]:
                self._fused(
                    [[local(w), local(w.grad), *self._held(w)] for w in vectors],
                    [int(self.state[w]["step"]) for w in vectors],
                    group,
                )
            self._step_matrices([w for w in weights if w.ndim > 1], group, number)

    def _held(self, weight: Tensor) -> list[Tensor]:
        state = self.state[weight]
        return [state[key] for key in (*MOMENTS, *SCALES) if key in state]

    def _allocate(self, weights: list[Tensor]) -> None:
        hosted = []
        for weight in weights:
            state, shape = self.state[weight], local(weight).shape
            kind = self._moments if weight.ndim > 1 else "fp32"
            forms = {k: (shape, t) for k, t in zip(MOMENTS, MOMENT_DTYPES[kind], strict=True)}
            if kind == "8bit":
                blocks = torch.Size([*shape[:-1], shape[-1] // block_size(shape[-1])])
                forms |= dict.fromkeys(SCALES, (blocks, torch.float32))
            state["step"] = torch.zeros(())
            for key, (size, dtype) in forms.items():
                if self._host and weight.ndim > 1:
                    hosted.append((state, key, torch.empty(size, dtype=dtype, device="meta")))
                else:
                    state[key] = torch.zeros(size, dtype=dtype, device=self._device)
        if self._host and hosted:
            made = self._host.zeros_like([form for _, _, form in hosted], "memory.offload")
            for (state, key, _), zeros in zip(hosted, made, strict=True):
                state[key] = zeros

    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any], number: int) -> None:
        counts = [int(self.state[weight]["step"]) for weight in weights]
        factors = {count: self._factors(count, group) for count in set(counts)}
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(self._device))
        streams: Iterator[Any] = cycle(self._streams or [None])
        for index, (weight, count) in enumerate(zip(weights, counts, strict=True)):
            seeds = np.random.SeedSequence([self._config.seed, count, number, index])
            key = int(seeds.generate_state(1)[0])
            for start, (values, grad, *stored) in self._chunks(weight):
                with torch.cuda.StreamContext(next(streams)):
                    moments = [
                        part.to(self._device, non_blocking=True, copy=bool(self._host))
                        for part in stored
                    ]
                    if values.dtype == moments[0].dtype == torch.float32:
                        self._fused([[values, grad, *moments]], [count], group)
                    else:
                        self._rounded([values, grad, *moments], factors[count], key + start)
                    for part, fresh in zip(stored, moments if self._host else (), strict=False):
                        part.copy_(fresh, non_blocking=True)
                    del moments
        for stream in self._streams:
            torch.cuda.current_stream(self._device).wait_stream(stream)

    def _chunks(self, weight: Any) -> Iterator[tuple[int, list[Tensor]]]:
        """The index of each one's first weight, and its weights, gradients and moments."""
        block = block_size(weight.shape[-1])
        count, each = local(weight).numel() // block, max(self._chunk // block, 1)
        parts = [local(weight), local(weight.grad), *self._held(weight)]
        for first in range(0, count, each):
            yield first * block, [p.view(count, -1)[first : first + each].detach() for p in parts]

    def _factors(self, count: int, group: dict[str, Any]) -> Tensor:
        rate, (first, second) = group["lr"], self._config.betas
        left = 1 - rate * group["weight_decay"]
        values = [left, rate / (1 - first**count), math.sqrt(1 - second**count)]
        return torch.tensor(values, device=self._device)

    def _rounded(self, parts: list[Tensor], factors: Tensor, key: int) -> None:
        if self._compiled:
            for part in parts:
                torch._dynamo.maybe_mark_dynamic(part, 0)
        wrapped = torch.full((), key % 2**32 - 2**31, dtype=torch.int32, device=self._device)
        config = self._config
        self._update(parts[0], parts[1], parts[2:], factors, wrapped, config.betas, config.eps)

    def _fused(self, parts: list[list[Tensor]], counts: list[int], group: dict[str, Any]) -> None:
        """torch's own update, so that offloading alone changes no bit."""
        weights, grads, firsts, seconds = map(list, zip(*parts, strict=True))
        earlier = [torch.full((), count - 1.0, device=self._device) for count in counts]
        adamw(
            *(weights, grads, firsts, seconds, [], earlier),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            eps=self._config.eps,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
        )
