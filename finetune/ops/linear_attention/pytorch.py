"""The causal convolution and the gated delta rule in plain PyTorch, for any device and dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

CHUNK = 64  # tokens


def causal_conv(inputs: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Convolve each channel in fp32, without looking back past the start of a packed example.

    inputs: [batch, seq_len, channels]. weight: [channels, width]. positions: [batch, seq_len].
    """
    taps = weight.float().T.contiguous()
    inputs = inputs.float()
    outputs = inputs * taps[-1]
    for shift in range(1, len(taps)):
        earlier = pad(inputs, (0, 0, shift, 0))[:, :-shift]
        outputs = outputs + earlier.where(positions.unsqueeze(-1) >= shift, 0) * taps[-1 - shift]
    return outputs


def recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cached_state: Tensor | None = None
) -> Tensor:
    """Apply the rule token by token to fp32 inputs. This is the reference for the kernels.

    The state starts from zero, or from `cached_state`, which is then updated in place.
    """
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2).unsqueeze(-1) for x in (q, k))
    state, outputs = v.new_zeros(()) if cached_state is None else cached_state, []
    for query, key, value, gate, rate in zip(
        *(x.unbind(1) for x in (q, k, v, g, beta)), strict=True
    ):
        state = state * gate.exp()[..., None, None]
        state = state + key * (rate.unsqueeze(-1) * (value - (key * state).sum(-2))).unsqueeze(-2)
        outputs.append((query * state).sum(-2))
    if cached_state is not None:
        cached_state.copy_(state)
    return torch.stack(outputs, 1) * q.shape[-2] ** -0.5


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Apply the rule in fp32 with matmuls over chunks. Only the inputs are kept for backward."""
    with torch.autocast(q.device.type, enabled=False):
        return checkpoint(_chunked, q, k, v, g, beta, use_reentrant=False).to(v.dtype)


def _chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    seq_len, key_dim = q.shape[1], q.shape[-1]
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    # Each becomes [batch, heads, chunks, CHUNK, features].
    q, k, v, g, beta = (
        pad(x.float().transpose(1, 2), (0, 0, 0, -seq_len % CHUNK)).unflatten(2, (-1, CHUNK))
        for x in (q, k, v, g.unsqueeze(-1), beta.unsqueeze(-1))
    )
    # decay[i, j] is what is left at token i of what token j wrote. Its exponent is summed for each
    # pair, since a difference of two running sums would be NaN after a gate of -inf.
    decay = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = g.cumsum(-2).exp(), decay[..., -1:, :]
    # A chunk that starts from the state S writes the values u - w @ S.
    u, w = torch.linalg.solve_triangular(
        (beta * k) @ k.mT * decay,
        beta * torch.cat([v, k * from_start], -1),
        upper=False,
        unitriangular=True,
    ).split([v.shape[-1], key_dim], -1)
    keys = k.mT * to_end
    kept = from_start[..., -1:, :] * torch.eye(key_dim, device=k.device)
    states = _scan(kept - keys @ w, keys @ u)
    outputs = (q * from_start) @ states + (q @ k.mT * decay) @ (u - w @ states)
    return outputs.flatten(2, 3)[:, :, :seq_len].transpose(1, 2) * key_dim**-0.5


@torch.library.custom_op("finetune::linear_scan", mutates_args=())
def _scan(factors: Tensor, terms: Tensor) -> Tensor:
    """Return S, where S[0] = 0 and S[n + 1] = factors[n] @ S[n] + terms[n], along dimension 2.

    This is a custom op so that the compiler does not unroll its loop.
    """
    states = terms.new_zeros(terms.shape)
    with torch.autocast(terms.device.type, enabled=False):
        for n in range(terms.shape[2] - 1):
            states[:, :, n + 1] = factors[:, :, n] @ states[:, :, n] + terms[:, :, n]
    return states


@_scan.register_fake
def _scan_fake(factors: Tensor, terms: Tensor) -> Tensor:
    return terms.new_empty(terms.shape)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _scan_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    factors, states = ctx.saved_tensors
    terms_grad = _scan(factors.mT.flip(2), grad.flip(2)).flip(2)
    return terms_grad @ states.mT, terms_grad


_scan.register_autograd(_scan_backward, setup_context=_setup_context)
