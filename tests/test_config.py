import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from finetune.attention import BACKENDS
from finetune.config import load_config
from finetune.config.schema import BackendName, dotted_keys
from finetune.errors import InputError
from tests.support import ROOT

MINIMAL = "model:\n  name: m\ndata:\n  train: d.jsonl\n"


def load(text, *overrides, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml", overrides)


def test_only_the_model_and_the_data_are_required():
    config = load(MINIMAL)
    assert (config.data.train, config.data.max_length) == (["d.jsonl"], 2048)
    assert config.output == "runs/c"


def test_scalars_are_read_by_the_type_of_their_key():
    config = load(MINIMAL + "  packing: no\n  columns: {prompt: no, text: 007}\ntrain: {lr: 1e-5}")
    assert config.train.lr == 1e-5
    assert config.data.packing is False
    assert (config.data.columns.prompt, config.data.columns.text) == ("no", "007")


def test_overrides_win_and_take_lists_and_null():
    config = load(
        MINIMAL + "train: {steps: 5, lr: 1}",
        "train.lr=2e-5",
        "train.steps=null",
        "attention.backend=[flex, sdpa]",
        "output=a=b: #c",
    )
    assert (config.train.lr, config.train.steps) == (2e-5, None)
    assert config.attention.backend == ["flex", "sdpa"]
    assert config.output == "a=b: #c"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_config_saved_on_windows_reads_the_same(encoding):
    assert load(MINIMAL.replace("\n", "\r\n"), encoding=encoding) == load(MINIMAL)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (MINIMAL + "train:\n  step: 3\n", None, "c.yaml:6: unknown key train.step.*train.steps"),
        (MINIMAL + "lr: 3\n", None, "c.yaml:5: unknown key lr.*train.lr"),
        (MINIMAL + "train:\n  lr: fast\n", None, "c.yaml:6: train.lr cannot be 'fast'.*number"),
        (MINIMAL + "data:\n  train: e\n", None, "c.yaml:6: data.train is set twice"),
        (MINIMAL + "\ttrain: 1\n", None, "c.yaml:5: not valid YAML"),
        (MINIMAL + "  eval: &a [*a]\n", None, "c.yaml:5: data.eval takes a value or a flat list"),
        ("model: m\n", None, "c.yaml:1: model holds.*model.name"),
        ("", None, "model.name is required(.|\n)*data.train is required"),
        (MINIMAL, "train.lr", "not KEY=VALUE"),
        (MINIMAL, "train=3", "train is a section"),
        (MINIMAL, "train.lr=nan", "train.lr cannot be 'nan'"),
        (MINIMAL, "train.micro_batch_size=0", "'auto', or greater than or equal to 1"),
        (MINIMAL, "attention.backend=[flex,fast]", "attention.backend cannot be.*'xformers'"),
        (MINIMAL, "version=2", "version cannot be"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, override, message):
    with pytest.raises(InputError, match=message):
        load(text, *filter(None, [override]))


def test_a_path_comes_before_configs_which_comes_before_the_shipped_ones():
    assert load_config("neox.yaml").model.name == "EleutherAI/pythia-14m"
    Path("configs").mkdir()
    Path("configs/neox.yaml").write_text(MINIMAL.replace(": m", ": folder"))
    assert load_config("neox.yaml").model.name == "folder"
    Path("neox.yaml").write_text(MINIMAL)
    assert load_config("neox.yaml").model.name == "m"


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_a_shipped_config_finds_its_data_from_any_folder(name):
    assert Path(load_config(name).data.train[0]).is_file()


def test_a_typo_is_answered_before_torch_is_imported():
    code = (
        "import sys; from finetune.cli import main; "
        "print(main(['train', '--config', 'neox.yaml', 'train.lrr=1']), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 False\n"


def test_the_schema_names_every_backend():
    assert set(get_args(BackendName)) == set(BACKENDS)


def test_the_docs_list_exactly_the_keys_of_the_schema():
    page = (ROOT / "docs" / "config.md").read_text()
    assert re.findall(r"^\| `([a-z_.]+)` \|", page, re.MULTILINE) == dotted_keys()
