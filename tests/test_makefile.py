"""The build of torch that `make` and the Dockerfile install."""

import subprocess

import pytest

from tests.support import ROOT

CUDA_12 = "--index-url https://download.pytorch.org/whl/cu128"


@pytest.fixture
def make(monkeypatch):
    for name in ("DEVICE", "MAKEFLAGS"):  # which `make test` passes on
        monkeypatch.delenv(name, raising=False)

    def dry_run(*options):
        line = ["make", "--dry-run", "--always-make", "install", *options]
        return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)

    return dry_run


@pytest.mark.parametrize(
    ("gpus", "version", "options", "expected"),
    [
        (0, "", [], "cpu"),
        (2, "580.65.06", [], "gpu"),
        (2, "575.57.08", [], "cuda12"),
        (1, "535.54", ["DEVICE=gpu"], "gpu"),
        (0, "", ["DEVICE=cuda12"], "cuda12"),
    ],
)
def test_make_chooses_by_the_driver_unless_told(make, driver, gpus, version, options, expected):
    driver(gpus, version)
    commands = make(*options).stdout
    assert f"-c constraints/{expected}.txt -e '.[dev" in commands
    assert (f"{CUDA_12} 'torch==2.11.0+cu128'" in commands) == (expected == "cuda12")


def test_an_unknown_device_is_refused(make):
    assert "Use gpu, cuda12 or cpu" in make("DEVICE=cuda").stderr


def test_both_cudas_get_the_same_versions():
    def pins(name):
        lines = (ROOT / "constraints" / name).read_text().splitlines()
        return {line.partition("+")[0] for line in lines if not line.startswith(("#", "nvidia"))}

    assert pins("cuda12.txt") == pins("gpu.txt")
    assert CUDA_12 in (ROOT / "Dockerfile").read_text()
