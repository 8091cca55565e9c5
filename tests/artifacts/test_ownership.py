"""No command removes or overwrites what it did not make, and each clears its own leftovers."""

import json
import shutil
from pathlib import Path

import pytest

from finetune.artifacts.ownership import is_foreign, require_separate_output
from finetune.utils import durable
from finetune.utils.errors import InputError
from tests.support import ROOT, checkpoints, make_config, snapshot, weights


@pytest.fixture
def base(base):
    return base | {"parity.every": 0, "checkpoint.every": 1, "checkpoint.keep": 1}


def create(*names):
    """Create files that stand for a user's own, and return their paths."""
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return list(map(Path, names))


def test_a_user_s_files_outlive_a_run_its_resume_and_an_export(cli, stopped, command):
    user_files = create("run/model.partial/model.safetensors", "out.partial/a", "run/config.json")
    user_files += create(
        *(f"run/{name}.partial" for name in ("run.json", "report.html", "metrics.jsonl"))
    )
    stopped(2)
    user_files += create(
        "run/checkpoints/step-2/notes.txt", "run/checkpoints/step-2/tokenizer/notes.txt"
    )
    user_files += create(
        "run/checkpoints/step-1/theirs.bin", "run/checkpoints/step-3.partial/theirs.bin"
    )
    user_files += create("run/config.yaml", "run/samples.jsonl", "run/attempt-1/a")
    status, _, err = cli("train")
    assert (status, "config.yaml is yours" in err) == (0, True), err
    assert command("export", "run", "--to=out/model")[0] == 0
    assert command("export", "run", "--to=out", "--dtype=bf16")[0] == 2
    assert weights("out") == weights()
    assert [path.read_text() for path in user_files] == ["mine"] * len(user_files)
    assert not list(Path("run/checkpoints/step-2").rglob("*.json*"))


def test_a_name_that_a_resume_needs_is_refused_if_a_user_has_taken_it(cli, stopped):
    stopped(2, "eval.prompts=a", "eval.max_new_tokens=1")
    files = [path for path in Path("run").glob("[!.]*") if path.is_file()]
    assert (len(files), list(filter(is_foreign, files))) == (5, [])
    for name in ("model/a", "report.html", "metrics.jsonl", "checkpoints/step-3/a", ".stopping"):
        shutil.copytree("run", "copy")
        create(f"copy/{name}")
        before = snapshot("copy")
        status, _, err = cli("train", "output=copy")
        assert (status, "already holds" in err, snapshot("copy")) == (2, True, before), name
        shutil.rmtree("copy")


def test_a_user_s_model_folder_that_appears_mid_run_and_the_weights_both_survive(cli, during):
    during(3, lambda _: create("run/model/a"))
    status, _, err = cli("train")
    assert (status, Path("run/model/a").read_text()) == (1, "mine")
    assert "Its weights are in" in err and Path("run/model-incomplete/finetune.json").exists()


def test_an_earlier_step_exported_as_the_model_is_not_taken_for_the_result(cli, stopped, command):
    stopped(2, "checkpoint.keep=2")
    assert command("export", "run/checkpoints/step-1", "--to=run/model")[0] == 0
    earlier = weights()
    assert cli("train", "train.steps=2")[0] == 0
    assert Path("run/model-step-1/model.safetensors").read_bytes() == earlier != weights()


def test_leftovers_of_a_kill_are_cleared(cli, stopped, command):
    stopped(2)
    folders = ("run/model", "run/checkpoints/step-1", "out")
    create(
        *(f"{folder}{durable.PARTIAL_SUFFIX}/torn" for folder in folders),
        f"run/report.html{durable.PARTIAL_SUFFIX}",
    )
    assert cli("train")[0] == command("export", "run", "--to=out")[0] == 0
    assert not [*Path().rglob("*.partial"), *Path().rglob("torn")]


def test_leftovers_of_a_killed_run_of_format_1_are_cleared(cli):
    shutil.copytree(ROOT / "tests/artifacts/checkpoint/format-1", ".", dirs_exist_ok=True)
    record = json.loads(Path("run/run.json").read_text()) | {"status": "started", "summary": None}
    Path("run/run.json").write_text(json.dumps(record, indent=2))
    shutil.copytree("model", "run/model.partial")
    shutil.copytree("run/checkpoints/step-3", "run/checkpoints/step-4.partial")
    shutil.copy("run/run.json", "run/run.json.partial")
    user_files = create("run/report.html.partial")
    assert cli("train", "--config=config.yaml")[0] == 0
    assert (list(Path().rglob("*.partial")), checkpoints()) == (user_files, ["step-3", "step-6"])


def test_two_commands_do_not_share_a_staging_folder():
    with durable.staging(Path("out")) as folder:
        [written] = create(folder / "a")
        with pytest.raises(InputError, match="another command"), durable.staging(Path("out")):
            pass
        assert written.exists()


@pytest.mark.parametrize("name", ["compare.json", "report.html", "bench.json", "bench.svg"])
def test_compare_and_bench_refuse_to_replace_a_user_s_file(cli, command, name):
    create(f"run/{name}")
    status, _, err = command("bench", "output=run") if "bench" in name else cli("compare")
    assert (status, "holds" in err, snapshot()) == (2, True, {Path("run", name): b"mine"})


@pytest.mark.parametrize(
    ("output", "data", "message"),
    [
        ("runs/a/model", "d.jsonl", "is the folder of model.name"),
        ("link", "d.jsonl", "is the folder of model.name"),
        ("runs/a/model/new", "d.jsonl", "lies inside"),
        ("runs/a", "d.jsonl", "holds"),
        ("set/x/../new", "set", "lies inside"),
        ("set", "set", "is the folder of data.train"),
        ("set", "set/*.jsonl", "glob of data.train"),
        ("new", "**/*.jsonl", "glob of data.train"),
        ("set/new", "s?t/*/*.jsonl", "glob of data.train"),
        ("set/new", "set/**", "glob of data.train"),
        ("runs/b", "d.jsonl", None),
        ("runs/a/model-2", "set", None),
        ("set/new", "set/*.jsonl", None),
        ("set", "set/d.jsonl", None),
        ("new", "**/*.csv", None),
        ("new", "owner/name", None),
    ],
)
def test_an_output_that_overlaps_the_inputs_is_refused(output, data, message):
    create("runs/a/model/config.json", "runs/a/run.json", "set/d.jsonl", "d.jsonl")
    Path("link").symlink_to("runs/a/model")
    config = make_config({"model.name": "runs/a/model", "data.train": data, "output": output})
    if message:
        with pytest.raises(InputError, match=message):
            require_separate_output(config)
    else:
        assert require_separate_output(config) is None


@pytest.mark.parametrize("name", ["train", "compare"])
def test_the_overlap_is_found_before_anything_is_written(cli, tiny, name):
    shutil.copytree(tiny, "base")
    before = sorted(Path("base").iterdir())
    status, _, err = cli(name, "model.name=base", "output=base")
    assert (status, "model.name" in err, sorted(Path("base").iterdir())) == (2, True, before)


def test_an_output_may_hold_inputs_that_it_does_not_write_to():
    create("work/base/config.json", "work/set/d.jsonl")
    config = make_config({"model.name": "work/base", "data.train": "work/set", "output": "work"})
    assert require_separate_output(config) is None
