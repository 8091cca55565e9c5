"""Check the delta rule's kernels against the fp32 recurrence, and select the first right one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import normalize

from finetune.ops.attention.autotune import TOLERANCE
from finetune.ops.linear_attention import fla, pytorch
from finetune.utils.device import has_triton
from finetune.utils.errors import RunError, first_line
from finetune.utils.text import table

log = logging.getLogger(__name__)

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

PLAIN = "PyTorch"
KERNELS: dict[str, DeltaRule] = {  # the fastest is first
    "fla": fla.delta_rule,
    "fla KDA": fla.kda_delta_rule,
    PLAIN: pytorch.delta_rule,
}
RESULT_NAMES = ("output", *(f"{x} gradient" for x in ("query", "key", "value", "gate", "beta")))
# The recurrence keeps a state for each token, so only this much of the last row is compared.
CHECKED_TOKENS, CHECKED_KEY_HEADS = 224, 2
EXAMPLE_STARTS = [0, 5, 6, 64, 200]  # both within chunks and at the edge of one


@dataclass(frozen=True)
class DeltaRuleSpec:
    """The shapes of the delta rule's call."""

    batch_size: int
    seq_len: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device


def select_kernel(spec: DeltaRuleSpec, plain: bool = False) -> str:
    """Return the name of the first of KERNELS that is right. With `plain`, fla's are not tried."""
    lines = []
    for name in [PLAIN] if plain else KERNELS:
        failure = check_kernel(name, spec)
        lines.append((name, failure or "chosen, as its values and gradients are right"))
        if not failure:
            is_slow = name == PLAIN and spec.device.type == "cuda" and not plain
            level, note = (logging.WARNING, ", which is slow") if is_slow else (logging.INFO, "")
            log.log(level, "linear attention: the %s delta rule%s\n%s", name, note, table(lines))
            return name
    reasons = "; ".join(f"{name}: {failure}" for name, failure in lines)
    raise RunError(f"linear attention: cannot run {reasons}. Set train.fast_path=false.")


def check_kernel(name: str, spec: DeltaRuleSpec) -> str | None:
    """Run a kernel on random packed inputs. Return why it cannot be used, or None if it can."""
    if name != PLAIN:
        if not has_triton(spec.device):
            return "needs a CUDA GPU"
        if spec.dtype == torch.float32:
            return "does not run in float32"
        if not find_spec("fla"):
            return f"is not installed; run: {fla.INSTALL}"
        fla.skip_autotuning(spec.device, spec.key_dim, spec.value_dim)
        log.info("linear attention: checking %s, whose first compilation can take minutes", name)
    try:
        with torch.enable_grad():
            errors = _errors(KERNELS[name], spec)
    except Exception as error:  # any error from a kernel only rules that kernel out
        if name == PLAIN:
            raise
        return f"{type(error).__name__}: {first_line(error)}"
    for result, size in zip(RESULT_NAMES, errors, strict=True):
        if not size <= TOLERANCE[spec.dtype]:  # a NaN fails too
            return f"wrong {result}: relative error {size:.2g}"
    return None


def _errors(kernel: DeltaRule, spec: DeltaRuleSpec) -> list[float]:
    """Return the relative errors of the output and the gradients, in the order of RESULT_NAMES."""
    tensors = _random_inputs(spec)
    tensors[0][:, CHECKED_TOKENS:] = 0  # the tokens after the checked ones send no gradient back

    def checked(x: Tensor) -> Tensor:
        heads = CHECKED_KEY_HEADS * x.shape[2] // spec.num_key_heads
        return x[-1:, :CHECKED_TOKENS, -heads:].float()

    def run(function: DeltaRule, grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, grad)

    actual, expected = (
        run(kernel, *tensors),
        run(pytorch.recurrent_delta_rule, *map(checked, tensors)),
    )
    return [
        ((checked(result) - reference).norm() / reference.norm()).item()
        for result, reference in zip(actual, expected, strict=True)
    ]


def _random_inputs(spec: DeltaRuleSpec) -> list[Tensor]:
    """Return the output's gradient, q, k, v, g and beta."""
    device, tokens = spec.device, (spec.batch_size, max(spec.seq_len, CHECKED_TOKENS))
    generator = torch.Generator(device).manual_seed(0)
    key, value = (spec.num_key_heads, spec.key_dim), (spec.num_value_heads, spec.value_dim)
    grad, q, k, v = (
        torch.randn(*tokens, *heads, generator=generator, device=device, dtype=spec.dtype)
        for heads in (value, key, key, value)
    )
    g, beta = torch.rand(2, *tokens, spec.num_value_heads, generator=generator, device=device)
    g = -(g**4) / 4  # the state lasts long enough to show a leak between examples
    g[:, EXAMPLE_STARTS] = -torch.inf
    return [grad, normalize(q, dim=-1), normalize(k, dim=-1), v, g, beta]
