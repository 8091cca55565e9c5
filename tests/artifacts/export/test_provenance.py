import json
import shutil
from pathlib import Path

import pytest

from finetune.artifacts.export.provenance import read_provenance
from finetune.artifacts.export.save import write_provenance_and_card
from finetune.artifacts.history import History
from tests.support import save_model, tiny_model


def stored(version):
    return Path(__file__).with_name(f"format-{version}.json")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_finetune_json_of_each_format_loads_every_field(version):
    shutil.copy(stored(version), "finetune.json")
    provenance = read_provenance(Path())
    assert (provenance.prompt_format, provenance.base.name) == ("chat", "EleutherAI/pythia-14m")
    assert (
        json.loads(stored(version).read_text()).items()
        <= provenance.model_dump(mode="json", exclude_unset=True).items()
    )


def test_a_finetune_json_with_very_many_evaluations_loads():
    shutil.copy(stored(2), "finetune.json")
    history = History([{"step": step, "eval/loss": 1 / (step + 3)} for step in range(50_000)])
    write_provenance_and_card(read_provenance(Path()).at(history), Path())
    assert Path("finetune.json").stat().st_size > 2**20
    assert read_provenance(Path()).eval_loss == history.eval_losses()


def test_the_card_says_that_the_run_turned_packing_off(cli, monkeypatch, tokenizer):
    save_model(tiny_model("gpt2"), tokenizer, "base")
    keys = "model.name=base", "data.max_length=512", "train.steps=1", "parity.every=0"
    assert cli("train", *keys, "output=packed")[0] == 0
    monkeypatch.setattr("finetune.training.inputs.packs", lambda *_: False)
    assert "data.packing: turned off" in cli("train", *keys)[2]
    assert "data.packing: true" in Path("packed/model/README.md").read_text()
    assert "data.packing: false" in Path("run/model/README.md").read_text()
