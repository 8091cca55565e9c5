"""AdamW on one fp32 tensor, with unscaling, clipping and zeroing the gradient in the same pass.

The reference is `torch.optim.AdamW`, whose fused kernel writes the unscaled gradient back.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def adamw_kernel(  # type: ignore[no-untyped-def]
    weights, grads, exp_avg, exp_avg_sq, factors, grad_scale, skip, size,
    ONE_MINUS_BETA1: tl.constexpr, ONE_MINUS_BETA2: tl.constexpr,
    EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Update one block of elements."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < tl.where(tl.load(skip) == 0, size, 0)
    grad = tl.load(grads + index, mask, 0) / tl.load(grad_scale)
    m, v = tl.load(exp_avg + index, mask, 0), tl.load(exp_avg_sq + index, mask, 0)
    weight = tl.load(weights + index, mask, 0)
    m += ONE_MINUS_BETA1 * (grad - m)
    v += ONE_MINUS_BETA2 * (grad * grad - v)
    change = tl.load(factors + 1) * m / (tl.sqrt_rn(v) / tl.load(factors + 2) + EPS)
    tl.store(weights + index, weight - tl.load(factors) * weight - change, mask)
    tl.store(exp_avg + index, m, mask)
    tl.store(exp_avg_sq + index, v, mask)
    tl.store(grads + index, 0.0, index < size)


def update_and_zero(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, Tensor],
    factors: Tensor,
    betas: tuple[float, float],
    eps: float,
    grad_scale: Tensor,
    skip: Tensor,
) -> None:
    """Step on `grad` divided by `grad_scale`, unless `skip`, and zero it. All are contiguous.

    factors: fp32 [3], which are lr * weight_decay, lr / (1 - beta1**t) and sqrt(1 - beta2**t).
    """
    adamw_kernel[(triton.cdiv(weight.numel(), BLOCK),)](
        weight, grad, *moments, factors, grad_scale, skip, weight.numel(),
        1 - betas[0], 1 - betas[1], eps, BLOCK,
    )  # fmt: skip
