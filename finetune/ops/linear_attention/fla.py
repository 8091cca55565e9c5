"""The gated delta rule on the Triton kernels of flash-linear-attention (the fla-core package).

The library's own entry points break a compiled graph. The custom ops here call the same forward and
backward functions as those do.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.utils.device import is_hopper

INSTALL = "pip install fla-core==0.6.2"
CHUNK = 64  # the kernels' default, which is the last dimension of the matrices that they save
# The kernels subtract running sums of g, so this stands for -inf. It leaves 1e-13 of the state, and
# is small enough for those fp32 sums to keep their precision.
MIN_GATE = -30.0
HOPPER_CONFIGS = Path(__file__).with_name("fla_hopper")  # a file for each kernel, in fla's format

# This lets fla read config files. It looks at the variable once, when transformers imports it.
os.environ.setdefault("FLA_CACHE_MODE", "default")


def skip_autotuning(device: torch.device, key_dim: int, value_dim: int) -> None:
    """On Hopper, have fla compile one config of each kernel, instead of about 100 in all."""
    if is_hopper(device) and key_dim == value_dim == 128:
        os.environ.setdefault("FLA_CONFIG_DIR", str(HOPPER_CONFIGS))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Run `chunk_gated_delta_rule`."""
    return _forward([q, k, v, g.clamp(min=MIN_GATE), beta.to(v.dtype)], False)[0]


def kda_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Run `chunk_kda`, which has a gate for each key dimension, with all of those gates equal."""
    return _forward([q, k, v, g.clamp(min=MIN_GATE), beta.to(v.dtype)], True)[0]


def _for_each_key_dim(g: Tensor, k: Tensor) -> Tensor:
    return g.unsqueeze(-1).expand(*g.shape, k.shape[-1]).contiguous()


@torch.library.custom_op("finetune::fla_forward", mutates_args=())
def _forward(inputs: list[Tensor], kda: bool) -> list[Tensor]:
    """Map [q, k, v, g, beta] to the output, the running sums of g, and the chunks' matrices."""
    q, k, v, g, beta = (x.contiguous() for x in inputs)
    options = {"scale": k.shape[-1] ** -0.5, "initial_state": None, "output_final_state": False}
    if kda:
        from fla.ops.kda.chunk_fwd import chunk_kda_fwd

        g = _for_each_key_dim(g, k)
        output, _, sums, qk, kk, *_ = chunk_kda_fwd(q=q, k=k, v=v, g=g, beta=beta, **options)
        return [output, sums[..., 0].contiguous(), qk, kk]
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    sums, output, kk, *_ = chunk_gated_delta_rule_fwd(q=q, k=k, v=v, g=g, beta=beta, **options)
    return [output, sums, kk]


@_forward.register_fake
def _forward_fake(inputs: list[Tensor], kda: bool) -> list[Tensor]:
    _, k, v, g, _ = inputs
    matrices = [k.new_empty((*g.shape, CHUNK)) for _ in range(2 if kda else 1)]
    return [v.new_empty(v.shape), g.new_empty(g.shape), *matrices]


@torch.library.custom_op("finetune::fla_backward", mutates_args=())
def _backward(tensors: list[Tensor], kda: bool) -> list[Tensor]:
    """Map [q, k, v, sums of g, beta, grad_output, *matrices] to the five inputs' gradients."""
    q, k, v, sums, beta, grad, *matrices = (x.contiguous() for x in tensors)
    arguments = {"q": q, "k": k, "v": v, "beta": beta, "do": grad, "scale": k.shape[-1] ** -0.5}
    arguments |= {"initial_state": None, "dht": None}
    if kda:
        from fla.ops.kda.chunk_bwd import chunk_kda_bwd

        dq, dk, dv, dbeta, dg, *_ = chunk_kda_bwd(
            g=_for_each_key_dim(sums, k), Aqk=matrices[0], Akk=matrices[1], **arguments
        )
        dg = dg.sum(-1)
    else:
        from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

        dq, dk, dv, dbeta, dg, *_ = chunk_gated_delta_rule_bwd(g=sums, A=matrices[0], **arguments)
    pairs = zip((dq, dk, dv, dg, dbeta), tensors, strict=False)
    return [result.to(like.dtype).contiguous() for result, like in pairs]


@_backward.register_fake
def _backward_fake(tensors: list[Tensor], kda: bool) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors[:5]]


def _setup_context(ctx: Any, inputs: tuple[list[Tensor], bool], output: list[Tensor]) -> None:
    (q, k, v, _, beta), ctx.kda = inputs
    ctx.save_for_backward(q, k, v, output[1], beta, *output[2:])


def _autograd_backward(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor], None]:
    saved = ctx.saved_tensors
    return _backward([*saved[:5], grads[0], *saved[5:]], ctx.kda), None


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
