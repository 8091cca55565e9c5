import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from finetune.distributed import join_group
from finetune.utils.device import gpu_fault
from finetune.utils.errors import RunError
from finetune.utils.gpus import disable_nccl_shm_if_small


@pytest.mark.parametrize(
    ("free_mib", "user_value", "expected"), [(64, None, "1"), (64, "0", "0"), (1024, None, None)]
)
def test_nccl_avoids_a_small_dev_shm_unless_the_user_chose(
    monkeypatch, free_mib, user_value, expected
):
    monkeypatch.setattr("os.environ", {"NCCL_SHM_DISABLE": user_value} if user_value else {})
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    disable_nccl_shm_if_small()
    assert os.environ.get("NCCL_SHM_DISABLE") == expected


@pytest.fixture
def old_driver(driver, monkeypatch):
    driver(1, "570.86.15")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("name", ["train", "parity", "generate"])
def test_an_old_driver_stops_a_command_that_would_use_the_cpu(cli, command, tiny, old_driver, name):
    status, _, err = command(name, tiny, "--prompt=a") if name == "generate" else cli(name)
    assert (status, Path("run").exists()) == (1, False)
    assert "CUDA 13.0 needs driver 580, and this machine has 570.86.15" in err
    assert "DEVICE=cuda12" in err and 'CUDA_VISIBLE_DEVICES=""' in err


@pytest.mark.parametrize(
    ("variable", "value", "stops"),
    [
        *[("CUDA_VISIBLE_DEVICES", hidden, False) for hidden in ("", "-1")],
        *[("CUDA_VISIBLE_DEVICES", named, True) for named in ("0", "GPU-a")],
        ("ACCELERATE_USE_CPU", "true", False),
    ],
)
def test_the_cpu_can_be_chosen_on_purpose(old_driver, monkeypatch, variable, value, stops):
    monkeypatch.setenv(variable, value)
    with pytest.raises(RunError, match="needs driver 580") if stops else nullcontext():
        assert join_group().world_size == 1


def test_work_that_runs_no_model_needs_no_usable_gpu(cli, old_driver):
    assert join_group(needs_device=False).world_size == 1
    assert cli("plan")[0] == 0


@pytest.mark.parametrize(
    ("output", "is_fault"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch", True),
        ("No devices were found", False),
    ],
)
def test_a_broken_driver_is_distinguished_from_a_machine_without_a_gpu(
    old_driver, output, is_fault
):
    Path("bin/nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit 18\n")
    assert (output in str(gpu_fault())) == is_fault


@pytest.mark.parametrize(("capability", "is_fault"), [((7, 0), True), ((8, 9), False)])
def test_a_gpu_that_is_older_than_torchs_kernels_is_named(monkeypatch, capability, is_fault):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert ("needs compute capability 7.5" in str(gpu_fault())) == is_fault
