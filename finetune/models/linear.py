"""Run linear layers in a chosen precision, however they are stored, and with their adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from finetune.models.lora import ADAPTER, features
from finetune.ops.kernels.dither import compiled_dithered, dithered
from finetune.ops.kernels.frozen import Adapter, Frozen, frozen_linear
from finetune.ops.kernels.matmul import linear, with_weight_gradients

RANK_MULTIPLE = 64  # adapters widen a matmul's operands, whose rows should stay aligned


@dataclass(frozen=True)
class Matmul:
    """How a projection runs."""

    dtype: torch.dtype  # of its operands and its result
    recast: bool = False  # round trained matrices again in the backward pass, and keep no copy
    in_place: bool = False  # add to the weights' gradients inside the matmul
    fp8: bool = False  # trained matrices only


class Projection:
    """Linear layers that read one input, as one matmul. Their outputs lie side by side."""

    def __init__(self, layers: Sequence[Any], matmul: Matmul) -> None:
        self.layers = list(layers)
        self.bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.adapters = [layer for layer in layers if hasattr(layer, "base_layer")]
        self.matmul = matmul
        trained = [base.weight.requires_grad for base in self.bases]
        self.is_trained = all(trained)
        # `lora.also_train` may name only some of the layers. Each then has a matmul of its own.
        is_mixed = any(trained) and not self.is_trained
        self._separate = [Projection([layer], matmul) for layer in layers] if is_mixed else []
        self._held: Any = None

    @torch.no_grad()
    def hold(self, compiled: bool) -> None:
        """Round the matrices once, for all calls until `release`. They must not change by then."""
        if self.is_trained:
            self._held = self.matrix(compiled_dithered() if compiled else dithered)

    def release(self) -> None:
        self._held = None

    def __call__(
        self, inputs: Tensor, mean: Tensor | None = None, matters: Tensor | float = 1.0
    ) -> Tensor:
        """See `bias` for `mean` and `matters`."""
        if self._separate:
            return self._one_by_one(inputs, mean, matters)
        rounded, bias = self.rounded(inputs, mean), self.bias(mean, matters)
        if not self.is_trained:
            return frozen_linear(rounded, self._frozen(), bias, self._adapter(inputs, mean))
        if self.matmul.fp8:
            from finetune.ops.kernels.fp8 import fp8_linear

            return fp8_linear(rounded, self.in_fp8(bias))
        return self.with_gradients(linear(rounded, self.matrix(), bias), rounded)

    def adapted(self, inputs: Tensor, down: Tensor, low: Tensor) -> Tensor:
        """As a call, where `low` has been formed already from `down`, the `first_of_adapters`."""
        adapter = Adapter(low, self._ups(), down.detach())
        return frozen_linear(inputs, self._frozen(), self.bias(), adapter)

    def first_of_adapters(self) -> Tensor | None:
        """The adapters' first matrices as one. None if there are none, or dropout parts them."""
        dropout = self.adapters[0].lora_dropout[ADAPTER] if self.adapters else None
        if dropout is None or (dropout.training and getattr(dropout, "p", 0)):
            return None
        stacked = _stacked([_down(layer) for layer in self.adapters])
        return pad(stacked, (0, 0, 0, -len(stacked) % RANK_MULTIPLE)).to(self.matmul.dtype)

    def rounded(self, inputs: Tensor, mean: Tensor | None) -> Tensor:
        return (inputs if mean is None else inputs - mean).to(self.matmul.dtype)

    def bias(self, mean: Tensor | None = None, matters: Tensor | float = 1.0) -> Tensor | None:
        """W h + b = W (h - m) + (W m + b) for any m. With m near the mean of h, the large constant
        is formed here in fp32, and dropped, with its gradient's noise, where `matters` is 0.
        """
        bias = None if self.bases[0].bias is None else _stacked([b.bias for b in self.bases])
        if mean is None:
            return bias
        constant = _stacked([self._exact_product(layer, mean) for layer in self.layers])
        return (constant if bias is None else constant + bias) * matters

    def matrix(self, rounding: Callable[[Tensor, torch.dtype], Tensor] = dithered) -> Any:
        """The trained matrices as the matmul takes them. No gradient flows through it."""
        if self._held is not None:
            return self._held
        weights = [weight.detach() for weight in self._weights()]
        if self.matmul.fp8:
            from finetune.ops.kernels.fp8 import cast

            return cast(_stacked(weights))

        def rounded(*parts: Tensor) -> Tensor:
            return _stacked([rounding(part, self.matmul.dtype) for part in parts])

        if self.matmul.recast:
            return checkpoint(rounded, *weights, use_reentrant=False)
        return rounded(*weights)

    def in_fp8(self, bias: Tensor | None) -> Any:
        from finetune.ops.kernels.fp8 import Layer

        return Layer(_stacked(self._weights()), bias, self.matrix())

    def with_gradients(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """`outputs` were formed from `inputs` and `matrix`. The weights are to learn from that."""
        return with_weight_gradients(outputs, inputs, self._weights(), self.matmul.in_place)

    def _one_by_one(self, inputs: Tensor, mean: Tensor | None, matters: Tensor | float) -> Tensor:
        outputs, start = [], 0
        for part in self._separate:
            end = start + features(part.bases[0])[1]
            own = matters[start:end] if isinstance(matters, Tensor) else matters
            outputs.append(part(inputs, mean, own))
            start = end
        return torch.cat(outputs, -1)

    def _weights(self) -> list[Tensor]:
        return [_matrix(base) for base in self.bases]

    def _frozen(self) -> Frozen:
        return _frozen(self.bases)

    def _exact_product(self, layer: Any, vector: Tensor) -> Tensor:
        base = getattr(layer, "base_layer", layer)
        if self.is_trained:
            product = base.weight.detach().float().mv(vector)[None]
            in_place = self.matmul.in_place
            return with_weight_gradients(product, vector[None], [base.weight], in_place)[0]
        product = frozen_linear(vector[None], _frozen([base]))[0]
        return product if base is layer else product + _up(layer).mv(_down(layer).mv(vector))

    def _adapter(self, inputs: Tensor, mean: Tensor | None) -> Adapter | None:
        """All of them as one, of their summed rank."""
        if not self.adapters:
            return None
        if (down := self.first_of_adapters()) is not None:
            low = linear(self.rounded(inputs, mean).detach(), down)
            return Adapter(low, self._ups(), down.detach())
        lows = [
            linear(self.rounded(layer.lora_dropout[ADAPTER](inputs), mean), _down(layer))
            for layer in self.adapters
        ]
        low = torch.cat(lows, -1)
        return Adapter(pad(low, (0, -low.shape[-1] % RANK_MULTIPLE)), self._ups(), None)

    def _ups(self) -> Tensor:
        """[all outputs, summed rank]. Each layer's outputs take only its own adapter's part."""
        first, dtype = _down(self.adapters[0]), self.matmul.dtype
        rank, total = len(first), len(first) * len(self.adapters)
        total, before, ups = total + -total % RANK_MULTIPLE, 0, []
        for layer, base in zip(self.layers, self.bases, strict=True):
            if layer is base:
                ups.append(first.new_zeros(features(base)[1], total, dtype=dtype))
            else:
                ups.append(pad(_up(layer).to(dtype), (before, total - before - rank)))
                before += rank
        return _stacked(ups)


def _stacked(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _matrix(base: Any) -> Tensor:
    """[outputs, inputs], or its codes."""
    transposed = isinstance(base, Conv1D) and not hasattr(base, "quantized")
    return base.weight.T if transposed else base.weight


def _frozen(bases: list[Any]) -> Frozen:
    scales = [base.scales for base in bases if hasattr(base, "quantized")]
    return Frozen([_matrix(b) for b in bases], scales, [features(b)[1] for b in bases])


def _down(layer: Any) -> Tensor:
    return layer.lora_A[ADAPTER].weight


def _up(layer: Any) -> Tensor:
    return layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]
