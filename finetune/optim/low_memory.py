"""AdamW for bf16 weights, and for moments that are bf16, 8-bit or offloaded to the CPU."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from finetune.config.schema import TrainConfig
from finetune.distributed import local, local_offset
from finetune.ops.kernels.adamw import block_size, update
from finetune.utils.host_memory import PinnedArena

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALES = tuple(f"{key}_scales" for key in MOMENTS)
MOMENT_DTYPES = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "8bit": (torch.int8, torch.uint8),
}
# How many elements are updated at once. Uncompiled, each needs a dozen fp32 temporaries.
# Compiled, only 8-bit moments need any, and small chunks leave the GPU waiting for the host.
COMPILED_CHUNK, COMPILED_8BIT_CHUNK, GPU_CHUNK, CPU_CHUNK = 2**27, 2**24, 2**22, 2**17
OFFLOADED_CHUNK = 2**22


class LowMemoryAdamW(torch.optim.Optimizer):
    """Updates matrices chunk by chunk. Biases and norms are small, and keep fp32 device moments."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: TrainConfig,
        moments: str,
        offload: bool,
        compiled: bool,
    ) -> None:
        super().__init__(groups, {"lr": config.lr})
        self._config, self._moment_format = config, moments
        self._device = device = groups[0]["params"][0].device
        self._host = PinnedArena(device) if offload else None
        self._compiled = compiled
        self.grad_scale = torch.ones((), device=device)  # A step divides the gradients by this.
        self._update: Callable[..., None] = update
        self._chunk_size = GPU_CHUNK if device.type == "cuda" else CPU_CHUNK
        if compiled:
            self._update = torch.compile(update, fullgraph=True, dynamic=False)
            on_device = COMPILED_8BIT_CHUNK if moments == "8bit" else COMPILED_CHUNK
            self._chunk_size = OFFLOADED_CHUNK if offload else on_device
        # While one chunk's moments go back to the host, the next one's come from it.
        overlaps = offload and device.type == "cuda"
        self._streams = [torch.cuda.Stream(device) for _ in range(2 * overlaps)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group_id, group in enumerate(self.param_groups):
            weights = [weight for weight in group["params"] if weight.grad is not None]
            self._allocate([weight for weight in weights if not self.state[weight]])
            for weight in weights:
                self.state[weight]["step"] += 1
            if vectors := [weight for weight in weights if weight.ndim <= 1]:
                self._step_fused(
                    [[local(w), local(w.grad), *self._moments_of(w)] for w in vectors],
                    [int(self.state[w]["step"]) for w in vectors],
                    group,
                )
            self._step_matrices([w for w in weights if w.ndim > 1], group, group_id)

    def _moments_of(self, weight: Tensor) -> list[Tensor]:
        state = self.state[weight]
        return [state[key] for key in (*MOMENTS, *SCALES) if key in state]

    def _allocate(self, weights: list[Tensor]) -> None:
        offloaded = []
        for weight in weights:
            state, shape = self.state[weight], local(weight).shape
            kind = self._moment_format if weight.ndim > 1 else "fp32"
            specs = {k: (shape, t) for k, t in zip(MOMENTS, MOMENT_DTYPES[kind], strict=True)}
            if kind == "8bit":
                blocks = torch.Size([*shape[:-1], shape[-1] // block_size(shape[-1])])
                specs |= dict.fromkeys(SCALES, (blocks, torch.float32))
            state["step"] = torch.zeros(())
            for key, (size, dtype) in specs.items():
                if self._host and weight.ndim > 1:
                    offloaded.append((state, key, torch.empty(size, dtype=dtype, device="meta")))
                else:
                    state[key] = torch.zeros(size, dtype=dtype, device=self._device)
        if self._host and offloaded:
            buffers = self._host.zeros_like([meta for _, _, meta in offloaded], "memory.offload")
            for (state, key, _), zeros in zip(offloaded, buffers, strict=True):
                state[key] = zeros

    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any], group_id: int) -> None:
        steps = [int(self.state[weight]["step"]) for weight in weights]
        factors = {step: self._factors(step, group) for step in set(steps)}
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(self._device))
        streams: Iterator[Any] = cycle(self._streams or [None])
        for index, (weight, step) in enumerate(zip(weights, steps, strict=True)):
            seeds = np.random.SeedSequence([self._config.seed, step, group_id, index])
            # With its offset, a shard is rounded as it would be in the whole matrix.
            seed = int(seeds.generate_state(1)[0]) + local_offset(weight)
            for start, (values, grad, *stored) in self._chunks(weight):
                with torch.cuda.StreamContext(next(streams)):
                    moments = [
                        x.to(self._device, non_blocking=True, copy=bool(self._host)) for x in stored
                    ]
                    if values.dtype == moments[0].dtype == torch.float32:
                        self._step_fused([[values, grad, *moments]], [step], group)
                    else:
                        self._step_rounded([values, grad, *moments], factors[step], seed + start)
                    for x, updated in zip(stored, moments if self._host else (), strict=False):
                        x.copy_(updated, non_blocking=True)
                    del moments
        for stream in self._streams:
            torch.cuda.current_stream(self._device).wait_stream(stream)

    def _chunks(self, weight: Any) -> Iterator[tuple[int, list[Tensor]]]:
        """Yield each chunk's flat offset, and its weight, grad and moments with a block per row."""
        block = block_size(weight.shape[-1])
        blocks, stride = local(weight).numel() // block, max(self._chunk_size // block, 1)
        parts = [local(weight), local(weight.grad), *self._moments_of(weight)]
        for i in range(0, blocks, stride):
            yield i * block, [p.view(blocks, -1)[i : i + stride].detach() for p in parts]

    def _factors(self, step: int, group: dict[str, Any]) -> Tensor:
        lr, (beta1, beta2) = group["lr"], self._config.betas
        decay = 1 - lr * group["weight_decay"]
        values = [decay, lr / (1 - beta1**step), math.sqrt(1 - beta2**step)]
        return torch.tensor(values, device=self._device)

    def _step_rounded(self, chunk: list[Tensor], factors: Tensor, seed: int) -> None:
        if self._compiled:
            for x in chunk:
                torch._dynamo.maybe_mark_dynamic(x, 0)
        seed32 = torch.full((), seed % 2**32 - 2**31, dtype=torch.int32, device=self._device)
        settings = self._config.betas, self._config.eps, self.grad_scale
        self._update(chunk[0], chunk[1], chunk[2:], factors, seed32, *settings)

    def _step_fused(
        self, chunks: list[list[Tensor]], steps: list[int], group: dict[str, Any]
    ) -> None:
        """Run torch's fused AdamW on [weight, grad, *moments], so offloading is bit-exact."""
        weights, grads, exp_avgs, exp_avg_sqs = map(list, zip(*chunks, strict=True))
        torch._foreach_div_(grads, self.grad_scale)
        previous_steps = [torch.full((), step - 1.0, device=self._device) for step in steps]
        adamw(
            *(weights, grads, exp_avgs, exp_avg_sqs, [], previous_steps),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            eps=self._config.eps,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
        )
