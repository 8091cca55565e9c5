"""Profile a real training step on a GPU, to check that the named backend is the one that ran."""

import re

import pytest
import torch
from torch.autograd import DeviceType

from tests.support import make_trainer, series

pytestmark = pytest.mark.gpu

# Forward and backward kernels, as the GPU names them.
KERNELS = {
    "cudnn": ("cudnn.*sdpa.*fprop", "cudnn.*sdpa.*bprop"),
    "flash": ("flash_fwd_kernel", "flash_bwd_dq_dk_dv"),
    "flex": (
        "triton_tem_fused.*flex_attention(?!_backward)",
        "triton_tem_fused.*flex_attention_backward",
    ),
    "cutlass": ("fmha_cutlassF", "fmha_cutlassB"),
}
LAYERS = 2


def profile_step(trainer, step):
    with torch.profiler.profile() as profile:
        trainer.train_step(step)
    on_gpu = [event.name for event in profile.events() if event.device_type == DeviceType.CUDA]
    return on_gpu, {event.name for event in profile.events()}


def kernel_families(kernels):
    return {
        family
        for family, patterns in KERNELS.items()
        if all(any(re.search(pattern, kernel) for kernel in kernels) for pattern in patterns)
    }


@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "unpacked"])
@pytest.mark.parametrize("name", ["cudnn", "flash", "flex", "xformers", "sdpa", "eager"])
def test_the_named_kernel_runs_and_nothing_recompiles(base, name, packing, compiled):
    keys = {"attention.backend": name, "data.packing": packing, "train.compile": compiled}
    trainer = make_trainer(base | keys | {"train.precision": "bf16"})
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
        kernels, _ = profile_step(trainer, 1)
        trainer.runner.drop_graphs()  # A replay calls no operator on the host.
        _, events = profile_step(trainer, 1)
    assert min(series(trainer.history.records, "parity/grad_cosine")) > 0.999
    assert trainer.history.failed_checks == 0
    assert kernels.count("rotary_kernel") == 2 * LAYERS
    if name == "sdpa":  # PyTorch's own choice among its fused kernels
        assert len(kernel_families(kernels) - {"flex"}) == 1
    else:
        # xFormers dispatches to FlashAttention in half precision; its operators tell them apart.
        assert kernel_families(kernels) == {"xformers": {"flash"}, "eager": set()}.get(name, {name})
    assert ({"xformers_flash::flash_fwd", "xformers_flash::flash_bwd"} <= events) == (
        name == "xformers"
    )
    assert any("layer_norm" in k and k.startswith("triton") for k in kernels) == compiled


def test_a_warm_compile_cache_does_not_serve_another_backend(base):
    for name in ("cudnn", "flash", "cudnn"):
        keys = {"attention.backend": name, "train.compile": True, "train.precision": "bf16"}
        assert kernel_families(profile_step(make_trainer(base | keys), 1)[0]) == {name}
