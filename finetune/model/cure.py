"""Make a model fit for half precision: centre it, and give its blocks the bits they need."""

import torch
from torch import Tensor

from finetune.errors import InputError, RunError
from finetune.model.family import Family

# Freshly initialised models stay well under this, and every trained Pythia is well over it.
MOST_MISPLACED = 0.005
# An eighth of fp16's largest number, which leaves room for other data and for training.
FP16_SAFE = 8192
PROOF_TOKENS = 256
# Several times the fp32 rounding of a model whose offsets are still in place.
MOST_LOSS_CHANGE = 0.002


@torch.no_grad()
def centre(model: Family, input_ids: Tensor) -> str:
    """The reference shares the centred weights, so centring is checked here, by itself."""
    if not model.fused:
        return model.centre(input_ids)
    proof = input_ids[:, :PROOF_TOKENS]
    before = model.model(proof, labels=proof, use_cache=False).loss.item()
    done = model.centre(input_ids)
    after = model.model(proof, labels=proof, use_cache=False).loss.item()
    if abs(after - before) > MOST_LOSS_CHANGE:
        raise RunError(
            f"centring changed the loss from {before:.4f} to {after:.4f}, and should not. "
            "Set train.fast_path=false to train this model as it is."
        )
    return done


def choose_block_precision(
    model: Family, wanted: str, precision: str, input_ids: Tensor
) -> tuple[str, str]:
    """The blocks' precision and the reason. `wanted` is `train.block_precision`."""
    if wanted == precision or (wanted == "auto" and precision != "bf16"):
        return precision, "as the rest of the model"
    if wanted != "auto":
        if precision != "bf16" or not model.fused:
            raise InputError(
                f"train.block_precision: it can be {wanted} in a {precision} run only if that is "
                "a bf16 run of a NeoX model on the fast path. Use auto."
            )
        return wanted, "as train.block_precision asks"
    rounding = model.measure_rounding(input_ids)
    if not rounding:
        return precision, "as the model runs its own forward"
    found = f"bf16 misplaces {rounding.misplaced:.2%} of the attention in layer {rounding.layer}"
    if rounding.misplaced <= MOST_MISPLACED:
        return precision, f"as {found}, the worst, and {MOST_MISPLACED:.1%} is allowed"
    if rounding.largest > FP16_SAFE:
        return precision, f"although {found}: values of {rounding.largest:,.0f} would overflow fp16"
    return "fp16", f"as {found}, and {MOST_MISPLACED:.1%} is allowed"
