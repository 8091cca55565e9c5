"""Run Gated DeltaNet layers (Qwen 3.5, Qwen3-Next) on packed examples, or from a cached state."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from torch.utils.checkpoint import checkpoint

from finetune.data.batch import BatchShape
from finetune.models.blocks import replace_forward
from finetune.ops.linear_attention.fla import skip_autotuning
from finetune.ops.linear_attention.pytorch import causal_conv
from finetune.ops.linear_attention.recurrent import advance_delta_rule
from finetune.ops.linear_attention.select import (
    KERNELS,
    PLAIN,
    DeltaRule,
    DeltaRuleSpec,
    select_kernel,
)
from finetune.utils.device import has_triton

LAYER_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
KERNEL_PACKAGES = ("fla", "causal_conv1d")
L2_NORM_EPS = 1e-6


@dataclass
class _Shared:
    """What the layers read besides their arguments. One object serves them all."""

    delta_rule: DeltaRule = KERNELS[PLAIN]
    dtype: torch.dtype = torch.float32
    positions: Tensor | None = None  # [batch, seq_len]


def delta_net_layers(hf_model: nn.Module) -> list[Any]:
    return [
        layer
        for layer in hf_model.modules()
        if type(layer).__name__ in LAYER_CLASSES and layer.activation in ("silu", "swish")
    ]


class LinearAttention:
    """Restarts the convolution and state of a model's Gated DeltaNet layers at each example."""

    def __init__(self, hf_model: nn.Module) -> None:
        self.layers = delta_net_layers(hf_model)
        self._shared = _Shared()
        self._replaced: dict[nn.Module, Callable[..., Any] | None] = {}

    def fuse(self) -> None:
        for layer in self.layers:
            self._replaced.setdefault(layer, vars(layer).get("forward"))
            layer.shared = self._shared
            replace_forward(layer, _forward)

    def unfuse(self) -> None:
        while self._replaced:
            layer, forward = self._replaced.popitem()
            del layer.shared, layer.forward
            if forward:
                layer.forward = forward

    def apply_kernels(
        self, shape: BatchShape, dtype: torch.dtype, device: torch.device, plain: bool
    ) -> str:
        """Check and select the delta rule's kernel, and describe it. `plain` selects PyTorch's.

        The description is empty if the model has no such layers.
        """
        if not self.layers:
            return ""
        first = self.layers[0]
        heads = first.num_k_heads, first.num_v_heads, first.head_k_dim, first.head_v_dim
        spec = DeltaRuleSpec(shape.batch_size, shape.seq_len, *heads, dtype, device)
        name = select_kernel(spec, plain)
        self._shared.delta_rule, self._shared.dtype = KERNELS[name], dtype
        return f"{name} delta rule"

    def start(self, positions: Tensor) -> None:
        """Set the micro-batch's position ids, [batch, seq_len], until after its backward pass."""
        self._shared.positions = positions


def _forward(layer: Any, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """Map [batch, seq_len, hidden_size] to the same shape, as the stock layer does each example."""
    shared = layer.shared
    assert kwargs.get("cache", kwargs.get("cache_params")) is None, "unfuse() before generating"
    qkv, z, b, a = _project(layer, hidden_states)
    # Recomputing this keeps half-precision inputs for the backward pass, and no fp32 activations.
    q, k, v = checkpoint(_convolve, layer, shared.positions, *qkv, use_reentrant=False)
    g = _log_decay(layer, a).masked_fill(shared.positions.unsqueeze(-1) == 0, -torch.inf)
    return _gated_output(layer, shared.delta_rule(q, k, v, g, b.float().sigmoid()), z)


def state_shapes(layer: Any) -> list[tuple[int, ...]]:
    """Return the shapes of one sequence's convolution state and of its recurrent state."""
    conv_shape = layer.conv_kernel_size - 1, layer.conv_dim
    return [conv_shape, (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)]


def advance_layer(
    layer: Any, hidden: Tensor, attention_mask: Tensor, conv_state: Tensor, recurrent_state: Tensor
) -> Tensor:
    """Run the layer on the next tokens of each row, [batch, seq_len, hidden_size], to generate.

    Both states are fp32 tensors of the `state_shapes`, which start as zeros and change in place.
    `attention_mask`, [batch, seq_len], is False for left padding, which leaves them zero.
    """
    qkv, z, b, a = _project(layer, hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        inputs = torch.cat([conv_state, torch.cat(qkv, -1).where(attention_mask[..., None], 0)], 1)
        conv_state.copy_(inputs[:, hidden.shape[1] :])
        windows = inputs.unfold(1, layer.conv_kernel_size, 1)
        convolved = silu((windows * layer.conv1d.weight.squeeze(1)).sum(-1))
        q, k, v = _split_heads(layer, *convolved.split([x.shape[-1] for x in qkv], -1))
        g, beta = _log_decay(layer, a), b.float().sigmoid()
        output = advance_delta_rule(q, k, v, g, beta, recurrent_state)
    return _gated_output(layer, output, z)


def _log_decay(layer: Any, a: Tensor) -> Tensor:
    return -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias.float())


def _gated_output(layer: Any, output: Tensor, z: Tensor) -> Tensor:
    return layer.out_proj(layer.norm(output, z.reshape(output.shape)).flatten(2))


def _project(layer: Any, hidden: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """Return [q, k, v] before the convolution, the output's gate, and the logits of beta and g."""
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next has two matrices, which are ordered by key head
        *qkv, z, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
        )
        return [x.flatten(2) for x in qkv], z, b, a
    qkv = layer.in_proj_qkv(hidden).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    return list(qkv), layer.in_proj_z(hidden), layer.in_proj_b(hidden), layer.in_proj_a(hidden)


def _convolve(layer: Any, positions: Tensor, *qkv: Tensor) -> tuple[Tensor, ...]:
    """Map q, k and v, [batch, seq_len, features], to the heads that the delta rule takes."""
    weights = layer.conv1d.weight.squeeze(1).split([x.shape[-1] for x in qkv])
    q, k, v = (silu(causal_conv(x, w, positions)) for x, w in zip(qkv, weights, strict=True))
    return tuple(x.to(layer.shared.dtype) for x in _split_heads(layer, q, k, v))


def _split_heads(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split the features into heads, and give those of q and k unit length."""
    q, k = (x.unflatten(-1, (-1, layer.head_k_dim)) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS) for x in (q, k))
    return q, k, v.unflatten(-1, (-1, layer.head_v_dim))


def use_torch_kernels(hf_model: nn.Module) -> None:
    """Make this model's stock layers run transformers' PyTorch code, whatever is installed.

    transformers binds the kernels of fla and causal-conv1d on import. They need a GPU, and would
    leave the parity reference with the very kernels that it is to check.
    """
    for module in hf_model.modules():
        forward = _without_kernels(inspect.unwrap(type(module).forward))
        if forward and "forward" not in vars(module):
            replace_forward(module, forward)


def use_fla_kernel(hf_model: nn.Module, device: torch.device) -> bool:
    """Undo `use_torch_kernels` if the model's stock layers can run on fla, and return True then."""
    layers = delta_net_layers(hf_model)
    if not (layers and has_triton(device) and find_spec("fla")):
        return False
    skip_autotuning(device, layers[0].head_k_dim, layers[0].head_v_dim)
    for layer in layers:
        vars(layer).pop("forward", None)
    return True


@cache
def _without_kernels(function: Any) -> FunctionType | None:
    """Return a copy of a transformers function that calls none of KERNEL_PACKAGES' kernels.

    Return None if it calls none anyway. The copy has globals of its own. This reads the closures of
    transformers' and the kernels package's decorators, which are private.
    """
    if isinstance(function, nn.Module):  # the kernels package turns functions into modules
        function = _closure(type(function).forward).get("func")
    if not isinstance(function, FunctionType) or not function.__module__.startswith(
        "transformers."
    ):
        return None
    if (closure := _closure(function)).get("package") in KERNEL_PACKAGES:
        return closure["torch_function"]
    scope, replaced = function.__globals__, {}
    for name in function.__code__.co_names:
        callee = scope.get(name)
        is_local = isinstance(callee, FunctionType) and callee.__module__ == function.__module__
        if (is_local or isinstance(callee, nn.Module)) and callee is not function:
            replaced[name] = _without_kernels(callee)
    if not any(replaced.values()):
        return None
    scope = scope | {name: callee for name, callee in replaced.items() if callee}
    del scope["__name__"]  # or the compiler would read the globals of the module of that name
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)
