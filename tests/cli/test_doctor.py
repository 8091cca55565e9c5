import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from finetune.ops.attention import BACKENDS
from finetune.ops.attention.pytorch import SdpaAttention


@pytest.fixture
def doctor(command):
    def run():
        status, out, _ = command("doctor", "--json")
        return status, {finding["name"]: finding for finding in json.loads(out)["findings"]}

    return run


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_cpu_is_ready_and_all_that_it_lacks_has_a_fix(doctor, command, driver, no_cuda):
    driver(0)
    status, findings = doctor()
    working = {name for name in BACKENDS if findings[f"{name} attention"]["works"]}
    assert (status, working, findings["GPU"]["works"]) == (0, {"sdpa", "eager"}, False)
    assert "fla needs a CUDA GPU" in findings["linear attention"]["detail"]
    assert all(bool(finding["cure"]) != finding["works"] for finding in findings.values())
    assert f"torch {torch.__version__.partition('+')[0]}" in command("doctor")[1]


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_are_tried(doctor):
    status, findings = doctor()
    tried = ["GPU", "compiler", "4-bit weights", *(f"{name} attention" for name in BACKENDS)]
    tried.append("linear attention")
    if not find_spec("flash_attn"):
        tried.remove("flash4 attention")
    assert (status, [findings[name] for name in tried if not findings[name]["works"]]) == (0, [])


@pytest.mark.parametrize(
    ("cuda", "version", "visible", "fault"),
    [
        (None, "580.1", None, "torch is built for a CPU"),
        ("13.0", "570.1", None, "CUDA 13.0 needs driver 580"),
        ("12.8", "570.1", "", "CUDA_VISIBLE_DEVICES is ''"),
        ("13.0", "580.1", None, "CUDA does not start"),
    ],
)
def test_a_gpu_that_torch_cannot_use_fails_with_the_reason(
    doctor, driver, no_cuda, monkeypatch, cuda, version, visible, fault
):
    driver(2, version)
    monkeypatch.setattr("finetune.cli.doctor.probes.probe_kernels", list)
    monkeypatch.setattr("finetune.cli.doctor.probes.lacks_shared_memory", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    status, findings = doctor()
    assert (status, fault in findings["GPU"]["detail"]) == (1, True)
    assert f"2 x Mock GPU, 24564 MiB; driver {version}" in findings["GPU"]["detail"]
    assert "--shm-size" in findings["/dev/shm"]["cure"]


def test_wrong_values_and_a_cache_that_cannot_be_written_are_found(doctor, monkeypatch, no_cuda):
    monkeypatch.setattr(
        SdpaAttention, "attend", lambda _, query, key, value, *__: query + key + value
    )
    Path("file").touch()
    monkeypatch.setenv("FINETUNE_CACHE", "file/cache")
    status, findings = doctor()
    assert "wrong output" in findings["sdpa attention"]["detail"]
    assert (status, "FINETUNE_CACHE" in findings["token cache"]["cure"]) == (1, True)


def test_a_torch_that_does_not_import_is_reported():
    script = "import sys; sys.modules['torch'] = None; from finetune.cli import main; exit(main())"
    line = [sys.executable, "-c", script, "doctor", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    finding = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, finding["name"], finding["works"]) == (1, "torch", False)
    assert list(finding) == ["name", "works", "detail", "cure", "needed"]


def test_a_package_that_does_not_import_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    status, out, _ = command("doctor")
    assert (status, "--force-reinstall wandb" in out, "NOT ready" in out) == (1, True, True)


def test_a_package_outside_its_range_is_named(doctor, monkeypatch, no_cuda):
    declared = ["numpy<1", "pyyaml>=1", "absent; extra == 'gpu'"]
    monkeypatch.setattr("finetune.cli.doctor.probes.probe_kernels", list)
    monkeypatch.setattr("importlib.metadata.requires", lambda _: declared)
    monkeypatch.setattr("finetune.cli.doctor._version", lambda _: "2.0")
    status, findings = doctor()
    assert (status, findings["numpy"]["cure"]) == (1, "Run: pip install 'numpy<1'")
    assert not {"pyyaml", "absent"} & findings.keys()
