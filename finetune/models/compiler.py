"""The `torch.compile` backend for blocks: Inductor, with a workaround for a race in a kernel.

A looped reduction may store an intermediate result and load it again in its second loop, with no
barrier between them (pytorch/pytorch#190519). If the reduced dimension is small, one warp can load
an element before another has stored it. The backward pass of a QK norm before RoPE is such a
kernel, and whether it goes wrong depends on the block sizes that autotuning picks. A persistent
reduction keeps the intermediate result in registers, and loads nothing again.

Import this module only to compile, as Inductor takes a second to load.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import compile_fx
from torch._inductor.choices import InductorChoices
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V

# A larger dimension is either summed across warps, which takes a barrier, or in many iterations.
MAX_PERSISTENT_SIZE = 512


class _PersistentSmallReductions(InductorChoices):
    def triton_kernel_kwargs(
        self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        hints = {features.reduction_hint(node) for node in features.reduction_nodes()}
        final_hint = features.get_reduction_hint(kernel_kwargs.get("tiling_scores"))
        is_inner = hints == {ReductionHint.INNER} or final_hint == ReductionHint.INNER
        size = features.reduction_numel
        if is_inner and size.is_Integer and size <= MAX_PERSISTENT_SIZE:
            return {"override_persistent_reduction": True} | kernel_kwargs
        return kernel_kwargs


def inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Compile a block's graph. The tag keeps out kernels that plain Inductor has cached."""
    compiler_config: Any = torch.compiler.config
    tag = f"{compiler_config.cache_key_tag} persistent reductions up to {MAX_PERSISTENT_SIZE}"

    # The backward pass is compiled later, and on a GPU in another thread.
    def compile_pass(*args: Any, **kwargs: Any) -> Any:
        with (
            compiler_config.patch(cache_key_tag=tag),
            V.set_choices_handler(_PersistentSmallReductions()),
        ):
            return compile_fx.compile_fx_inner(*args, **kwargs)

    with compiler_config.patch(cache_key_tag=tag):
        return compile_fx.compile_fx(graph, inputs, inner_compile=compile_pass)
