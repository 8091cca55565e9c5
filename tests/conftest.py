import gc
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

pytest.register_assert_rewrite("tests.support")

from tests import support  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# These test the report's charts, or make runs whose curves are empty or hold NaN.
DRAW_CHARTS = (
    *("tests/artifacts/report/", "tests/cli/test_compare.py", "tests/optim/test_loss_scale.py"),
    *("tests/training/test_job.py", "tests/training/test_loop.py"),
)
# These make many runs and test no result of parity, whose checks are a third of a small run.
CHECK_ONE_ROW = (
    *("tests/artifacts/test_tracking.py", "tests/cli/test_export.py", "tests/cli/test_generate.py"),
    "tests/training/test_resume.py",
)


def pytest_report_header():
    return f"torch {torch.__version__}, transformers {transformers.__version__}"


def pytest_collection_finish():
    gc.freeze()  # no later collection need scan what the imports made
    gc.set_threshold(20_000)  # Tracing and compiling make many objects, and few of them in cycles.


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the user's W&B account or token cache, or writes into the checkout."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    if torch.cuda.is_initialized():
        torch.cuda.set_per_process_memory_fraction(1.0)  # an earlier test's memory.limit_gib


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Leave a report's charts blank, as drawing them takes a third of a small run's time."""
    if not request.node.nodeid.startswith(DRAW_CHARTS):
        monkeypatch.setattr("finetune.artifacts.report.charts._draw", lambda *_: "<svg></svg>")


@pytest.fixture
def no_kernels():
    """Have `torch.compile` trace and partition as Inductor does, and run the graphs as they are."""
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return support.train_tokenizer()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tokenizer):
    """A folder with a small random NeoX model and its tokenizer."""
    return support.save_model(support.tiny_model(), tokenizer, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def orders(tmp_path_factory):
    """The first 24 examples of the sample data."""
    path = tmp_path_factory.mktemp("data") / "orders.jsonl"
    path.write_text("".join(support.SAMPLE.read_text().splitlines(keepends=True)[:24]))
    return path


@pytest.fixture
def base(request, tiny, orders):
    """The keys of a quick fp32 run."""
    one_row = request.node.nodeid.startswith(CHECK_ONE_ROW) and "gpu" not in request.keywords
    return ({"parity.tokens": 1} if one_row else {}) | {
        "model.name": tiny,
        "data.train": orders,
        "data.max_length": 256,
        "data.eval_fraction": 0.2,
        "train.steps": 3,
        "train.batch_size": 3,
        "train.lr": 1e-3,
        "train.precision": "fp32",
        "train.compile": False,
        "attention.backend": "sdpa",
        "wandb.mode": "disabled",
        "output": "run",
    }


@pytest.fixture
def command(capsys):
    """Run a command in this process: (status, stdout, stderr)."""
    from finetune.cli import main

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def cli(base, command):
    """Run a command in this process, on the `base` config with overrides."""

    def run(name, *arguments):
        Path("base.yaml").write_text("".join(f"{key}: {value}\n" for key, value in base.items()))
        return command(name, "--config", "base.yaml", *arguments)

    return run


@pytest.fixture
def forked_workers(monkeypatch):
    """Have `in_new_process` fork its workers, which then need not import anything."""
    from tests.forks import ForkContext

    if not torch.cuda.is_available():
        pool = "finetune.utils.process.ProcessPoolExecutor"
        monkeypatch.setattr(pool, lambda count, _: ProcessPoolExecutor(count, ForkContext()))


@pytest.fixture
def during(monkeypatch):
    """`during(step, action)` has the next run call `action(trainer)` in that step."""
    from finetune.training.loop import Trainer

    actions, train_step = {}, Trainer.train_step

    def hooked(trainer, step):
        actions.pop(step, bool)(trainer)
        return train_step(trainer, step)

    monkeypatch.setattr(Trainer, "train_step", hooked)
    return actions.__setitem__


@pytest.fixture
def stopped(cli, during):
    """Train, and send SIGTERM during a step. Gives the log."""

    def run(step, *arguments):
        during(step, lambda _: signal.raise_signal(signal.SIGTERM))
        status, _, err = cli("train", *arguments)
        assert status == 143, err
        return err

    return run


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """`driver(count)` puts an nvidia-smi on the path that lists so many GPUs."""

    def install(count, version="580.95.05"):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\n" + f"echo '{version}, 24564 MiB, Mock GPU'\n" * count)
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)

    return install
