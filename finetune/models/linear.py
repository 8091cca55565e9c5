"""Run linear layers in a chosen precision, whether trained, frozen, quantized or with LoRA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from finetune.models.lora import ADAPTER, features
from finetune.models.storage import stored_matrix
from finetune.ops.kernels.dither import compiled_dithered, dithered
from finetune.ops.kernels.frozen import Frozen, LoraArgs, frozen_linear
from finetune.ops.kernels.frozen_fp8 import frozen_fp8_linear, runs_in_fp8
from finetune.ops.kernels.matmul import linear, with_weight_gradients

RANK_MULTIPLE = 64  # LoRA's rank is appended to in_features, and padded to keep it aligned


@dataclass(frozen=True)
class MatmulConfig:
    """The precision and the memory options of a projection's matmul."""

    dtype: torch.dtype  # the operands and the result have this dtype
    recast: bool = False  # cast trained weights again in the backward pass, and save no copy
    in_place: bool = False  # accumulate into the weights' `.grad` inside the backward matmul
    fp8: bool = False  # applies to trained weights only


class Projection:
    """Linear layers that share an input, such as q, k and v, fused into one matmul.

    Their outputs are concatenated, so out_features below is the sum over the layers.
    """

    def __init__(self, layers: Sequence[Any], matmul: MatmulConfig) -> None:
        self.layers = list(layers)
        self.bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.adapters = [layer for layer in layers if hasattr(layer, "base_layer")]
        self.matmul = matmul
        trained = [base.weight.requires_grad for base in self.bases]
        self.is_trained = all(trained)
        # `lora.also_train` may name only some of the layers. Each then has a matmul of its own.
        is_mixed = any(trained) and not self.is_trained
        self._separate = [Projection([layer], matmul) for layer in layers] if is_mixed else []
        self._cached: Any = None

    @torch.no_grad()
    def cache_weights(self, compiled: bool) -> None:
        """Cast the weights once and cache them. They must not change until `clear_cache`."""
        if self.is_trained:
            self._cached = self.matrix(compiled_dithered() if compiled else dithered)

    def clear_cache(self) -> None:
        self._cached = None

    def __call__(
        self, inputs: Tensor, mean: Tensor | None = None, offset_mask: Tensor | float = 1.0
    ) -> Tensor:
        """Map [..., in_features] to [..., out_features]. `bias` explains the other arguments."""
        if self._separate:
            return self._unfused(inputs, mean, offset_mask)
        rounded, bias = self.rounded(inputs, mean), self.bias(mean, offset_mask)
        if not self.is_trained:
            return self._frozen_product(rounded, bias, self._lora_args(inputs, mean))
        if self.matmul.fp8:
            from finetune.ops.kernels.fp8 import fp8_linear

            return fp8_linear(rounded, self.as_fp8_layer(bias))
        return self.with_gradients(linear(rounded, self.matrix(), bias), rounded)

    def call_with_xA(self, inputs: Tensor, lora_A: Tensor, xA: Tensor) -> Tensor:
        """Project [..., in_features], given `xA`, [..., rank], already computed from `lora_A`."""
        adapter = self._with_B(xA, lora_A.detach())
        return self._frozen_product(inputs, self.bias(), adapter)

    def stacked_lora_A(self) -> Tensor | None:
        """Stack all lora_A as [rank, in_features], or return None if absent or under dropout."""
        dropout = self.adapters[0].lora_dropout[ADAPTER] if self.adapters else None
        if dropout is None or (dropout.training and getattr(dropout, "p", 0)):
            return None
        stacked = _stacked([_lora_A(layer) for layer in self.adapters])
        return pad(stacked, (0, 0, 0, -len(stacked) % RANK_MULTIPLE)).to(self.matmul.dtype)

    def rounded(self, inputs: Tensor, mean: Tensor | None) -> Tensor:
        return (inputs if mean is None else inputs - mean).to(self.matmul.dtype)

    def bias(self, mean: Tensor | None = None, offset_mask: Tensor | float = 1.0) -> Tensor | None:
        """Return the bias, [out_features], for inputs that had `mean`, [in_features], subtracted.

        W x + b = W (x - mean) + (W mean + b). The large second term is computed here in fp32. It is
        dropped, with the noise in its gradient, where `offset_mask`, [out_features], is 0.
        """
        bias = None if self.bases[0].bias is None else _stacked([b.bias for b in self.bases])
        if mean is None:
            return bias
        offset = _stacked([self._fp32_product(layer, mean) for layer in self.layers])
        return (offset if bias is None else offset + bias) * offset_mask

    def matrix(self, rounding: Callable[[Tensor, torch.dtype], Tensor] = dithered) -> Any:
        """Return the trained weights, [out_features, in_features], detached and cast."""
        if self._cached is not None:
            return self._cached
        weights = [weight.detach() for weight in self._weights()]
        if self.matmul.fp8:
            from finetune.ops.kernels.fp8 import cast

            return cast(_stacked(weights))

        def rounded(*parts: Tensor) -> Tensor:
            return _stacked([rounding(part, self.matmul.dtype) for part in parts])

        if self.matmul.recast:
            return checkpoint(rounded, *weights, use_reentrant=False)
        return rounded(*weights)

    def as_fp8_layer(self, bias: Tensor | None) -> Any:
        from finetune.ops.kernels.fp8 import Layer

        return Layer(_stacked(self._weights()), bias, self.matrix())

    def with_gradients(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """Make `outputs`, computed from `inputs` and the detached `matrix`, train the weights."""
        return with_weight_gradients(outputs, inputs, self._weights(), self.matmul.in_place)

    def _frozen_product(
        self, inputs: Tensor, bias: Tensor | None, adapter: LoraArgs | None
    ) -> Tensor:
        frozen = _frozen(self.bases)
        product = frozen_fp8_linear if runs_in_fp8(frozen, inputs) else frozen_linear
        return product(inputs, frozen, bias, adapter)

    def _unfused(self, inputs: Tensor, mean: Tensor | None, offset_mask: Tensor | float) -> Tensor:
        outputs, start = [], 0
        for part in self._separate:
            end = start + features(part.bases[0])[1]
            mask = offset_mask[start:end] if isinstance(offset_mask, Tensor) else offset_mask
            outputs.append(part(inputs, mean, mask))
            start = end
        return torch.cat(outputs, -1)

    def _weights(self) -> list[Tensor]:
        return [stored_matrix(base, "weight").values for base in self.bases]

    def _fp32_product(self, layer: Any, mean: Tensor) -> Tensor:
        base = getattr(layer, "base_layer", layer)
        if self.is_trained:
            product = base.weight.detach().float().mv(mean)[None]
            in_place = self.matmul.in_place
            return with_weight_gradients(product, mean[None], [base.weight], in_place)[0]
        product = frozen_linear(mean[None], _frozen([base]))[0]
        return product if base is layer else product + _scaled_B(layer).mv(_lora_A(layer).mv(mean))

    def _lora_args(self, inputs: Tensor, mean: Tensor | None) -> LoraArgs | None:
        """Combine the layers' adapters into one, whose rank is the sum of theirs."""
        if not self.adapters:
            return None
        if (lora_A := self.stacked_lora_A()) is not None:
            xA = linear(self.rounded(inputs, mean).detach(), lora_A)
            return self._with_B(xA, lora_A.detach())
        parts = [
            linear(self.rounded(layer.lora_dropout[ADAPTER](inputs), mean), _lora_A(layer))
            for layer in self.adapters
        ]
        xA = torch.cat(parts, -1)
        return self._with_B(pad(xA, (0, -xA.shape[-1] % RANK_MULTIPLE)), None)

    def _with_B(self, xA: Tensor, lora_A: Tensor | None) -> LoraArgs:
        rank = len(_lora_A(self.adapters[0])) * len(self.adapters)
        return LoraArgs(xA, self._stacked_B(), lora_A, rank)

    def _stacked_B(self) -> Tensor:
        """Return all scaled lora_B as one block-diagonal matrix, [out_features, summed rank]."""
        lora_A, dtype = _lora_A(self.adapters[0]), self.matmul.dtype
        rank, total = len(lora_A), len(lora_A) * len(self.adapters)
        total, start, blocks = total + -total % RANK_MULTIPLE, 0, []
        for layer, base in zip(self.layers, self.bases, strict=True):
            if layer is base:
                blocks.append(lora_A.new_zeros(features(base)[1], total, dtype=dtype))
            else:
                blocks.append(pad(_scaled_B(layer).to(dtype), (start, total - start - rank)))
                start += rank
        return _stacked(blocks)


def _stacked(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _frozen(bases: list[Any]) -> Frozen:
    matrices = [stored_matrix(base, "weight") for base in bases]
    return Frozen(
        [matrix.values for matrix in matrices],
        [matrix.scales for matrix in matrices if matrix.scales is not None],
        [matrix.shape[0] for matrix in matrices],
        ",".join([matrix.format for matrix in matrices]),
    )


def _lora_A(layer: Any) -> Tensor:
    return layer.lora_A[ADAPTER].weight


def _scaled_B(layer: Any) -> Tensor:
    return layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]
