"""The list of attention backends, and what is known about choosing one before any of them runs."""

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec

from finetune.ops.attention import blockwise, flash4, flex, pytorch, xformers
from finetune.ops.attention.base import AttentionBackend, AttentionSpec, QuadraticBytes

# The config schema lists these names too.
BACKENDS: dict[str, type[AttentionBackend]] = {
    "cudnn": pytorch.CudnnAttention,
    "flash4": flash4.Flash4Attention,
    "flash": pytorch.FlashAttention,
    "flex": flex.FlexAttention,
    "xformers": xformers.XformersAttention,
    "blockwise": blockwise.BlockwiseAttention,
    "sdpa": pytorch.SdpaAttention,
    "eager": pytorch.EagerAttention,
}
OPTIONAL_PACKAGES = {"xformers": "xformers", "flash4": "flash_attn"}

# Quadratic memory is small if it is a dense mask of rows up to this length, or if it is tiny.
MAX_DENSE_MASK_SEQ_LEN = 4096
MAX_MASK_BYTES_PER_PAIR = 8  # Attention scores take more, even for a single head.
TINY_BYTES = 2**24
MAX_FUSED_HEAD_DIM = 256


def quadratic_bytes(name: str, spec: AttentionSpec) -> QuadraticBytes:
    """Return the backend's memory that is quadratic in seq_len, for one micro-batch."""
    return BACKENDS[name].quadratic_bytes(spec)


def is_last_resort(name: str, spec: AttentionSpec) -> bool:
    """Return True if the backend's quadratic memory is too large for `auto` to prefer it."""
    has_short_rows = spec.shape.seq_len <= MAX_DENSE_MASK_SEQ_LEN
    mask_bytes = MAX_MASK_BYTES_PER_PAIR * spec.num_pairs * has_short_rows
    return sum(quadratic_bytes(name, spec)) > max(mask_bytes, TINY_BYTES)


def auto_order(spec: AttentionSpec) -> list[str]:
    """Return the order in which `auto` tries backends on a GPU: last resorts last, by memory."""
    return sorted(BACKENDS, key=lambda n: is_last_resort(n, spec) * sum(quadratic_bytes(n, spec)))


def reason_to_skip(name: str, spec: AttentionSpec, working: Collection[str]) -> str | None:
    """Return why `auto` on a GPU does not try a backend, given those that work so far, or None."""
    if working and is_last_resort(name, spec):
        size_gib = sum(quadratic_bytes(name, spec)) / 2**30
        return f"not tried: its memory is quadratic in the length ({size_gib:.2f} GiB)"
    fused = ["cudnn", "flash4", "flash"]
    # docs/measurements.md has the times behind this table.
    faster = {
        "flex": ["flash4"] if spec.needs_mask else ["cudnn", "flash4"],
        "xformers": ["flash"],  # It runs the same kernel, with a copy of k and v for each head.
        "blockwise": [*fused, "flex"] if spec.head_dim <= MAX_FUSED_HEAD_DIM else [],
        "sdpa": fused if spec.needs_mask else ["cudnn"],
    }
    rival = next((other for other in faster.get(name, ()) if other in working), None)
    return f"not tried: {rival} is at least as fast" if rival else None


def expected_backend(
    requested: str | Sequence[str],
    spec: AttentionSpec,
    refusals: Mapping[str, str],
    capability: tuple[int, int] | None,
) -> str:
    """Return the backend with the most quadratic memory that the selection may end on.

    This touches no GPU: `capability` is its compute capability, or None for a CPU. It assumes that
    an installed backend passes the trial wherever it is supported.
    """
    is_timed = requested == "auto" and capability is not None
    names = [requested] if isinstance(requested, str) else list(requested)
    if requested == "auto":
        names = auto_order(spec) if is_timed else list(BACKENDS)
    working: list[str] = []
    for name in names:
        is_missing = name in OPTIONAL_PACKAGES and not find_spec(OPTIONAL_PACKAGES[name])
        if is_missing or name in refusals or BACKENDS[name].support.refusal_on(spec, capability):
            continue
        if not (reason_to_skip(name, spec, working) if is_timed else working):
            working.append(name)
    return max(working or names[-1:], key=lambda name: sum(quadratic_bytes(name, spec)))
