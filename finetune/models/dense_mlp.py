"""The MLP of a fused block that has no experts, on the fastest kernels that can run it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.models.causal_lm import KernelConfig
from finetune.models.hf_compat import activation_name
from finetune.models.linear import MatmulConfig, Projection
from finetune.ops.kernels.epilogues import fastest_library
from finetune.ops.kernels.matmul import TMA_ALIGNMENT
from finetune.ops.kernels.mlp import GELU_FITS, FusedMLP
from finetune.utils.device import has_triton, is_hopper


class DenseMLP:
    """Runs the `mlp_up`, `activation` and `mlp_down` of a block's `parts`."""

    def __init__(self, parts: Any, gated: bool, matmul: MatmulConfig, kernels: KernelConfig):
        self.up, self.down = Projection(parts.mlp_up, matmul), Projection([parts.mlp_down], matmul)
        self.activation, self.gated, self.compiled = parts.activation, gated, kernels.compiled
        is_swiglu = gated and activation_name(self.activation) == "silu"
        self.swiglu = None
        if is_swiglu and kernels.compiled and has_triton(kernels.device):
            from finetune.ops.kernels.swiglu_triton import swiglu

            self.swiglu = swiglu
        self.fused = self._select_fused(kernels.device)

    def describe(self) -> list[str]:
        """Name the fused kernel, if there is one, for the log."""
        return ["fused SwiGLU"] if self.swiglu else ["fused GELU"] if self.fused else []

    def __call__(self, normed: Tensor, mean: Tensor | None) -> Tensor:
        """Map [batch, seq_len, hidden_size] to that shape. `Projection.bias` explains `mean`."""
        if self.fused:
            return self._run_fused(self.fused, normed.flatten(0, 1), mean).view(normed.shape)
        up = self.up(normed, mean)
        if self.swiglu:
            lora_a = self.down.stacked_lora_A()
            activated, *low_rank = self.swiglu(up, lora_a)
            if lora_a is None:
                return self.down(activated)
            return self.down.call_with_xA(activated, lora_a, *low_rank)
        if self.compiled and not self.down.is_trained:
            # Only LoRA's small A matrix needs the activations again, so they are recomputed.
            return checkpoint(self._activate_and_project, up, use_reentrant=False)
        return self._activate_and_project(up)

    def _activate_and_project(self, up: Tensor) -> Tensor:
        if not self.gated:
            return self.down(self.activation(up))
        gate, gated = up.chunk(2, -1)
        return self.down(self.activation(gate) * gated)

    def _run_fused(self, mlp: FusedMLP, normed: Tensor, mean: Tensor | None) -> Tensor:
        up, down = self.up, self.down
        inputs, up_bias, down_bias = up.rounded(normed, mean), up.bias(mean), down.bias()
        if up.matmul.fp8 and mlp.gelu_fit:
            from finetune.ops.kernels.fp8 import fp8_gelu_mlp

            layers = up.as_fp8_layer(up_bias), down.as_fp8_layer(down_bias)
            return fp8_gelu_mlp(inputs, *layers, mlp.gelu_fit)
        slopes, activated = mlp.up(inputs, up.matrix(), up_bias)
        slopes = up.with_gradients(slopes, inputs)
        outputs = mlp.down(slopes, activated, up_bias, down.matrix(), down_bias)
        return down.with_gradients(outputs, activated)

    def _select_fused(self, device: torch.device) -> FusedMLP | None:
        """Return the kernels that have the activation in their matmuls, if any can run this MLP."""
        up, matmul = self.up, self.up.matmul
        has_kernel = has_triton(device) if matmul.fp8 else is_hopper(device)
        if not (has_kernel and self.compiled and up.is_trained and self.down.is_trained):
            return None
        if any(size % TMA_ALIGNMENT for size in self.down.bases[0].weight.shape):
            return None
        has_bias = up.bases[0].bias is not None
        library = "Triton" if matmul.fp8 else fastest_library()  # fp8 has kernels of its own.
        if self.gated:
            # An fp16 projection has a bias, which stands for its mean input.
            is_plain = matmul.dtype == torch.bfloat16 and not (matmul.fp8 or has_bias)
            return FusedMLP(None, library) if self.swiglu and is_plain else None
        fit = GELU_FITS.get(activation_name(self.activation) or "")
        is_half = matmul.dtype != torch.float32
        return FusedMLP(fit, library) if fit and has_bias and is_half else None
