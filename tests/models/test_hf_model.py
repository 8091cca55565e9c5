import re

import pytest

from finetune.utils.errors import InputError
from tests.support import assert_matches_stock, make_trainer, save_model, tiny_model

FAMILIES = {
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gemma2": {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
}


@pytest.fixture
def keys_for(base, tokenizer, tmp_path):
    def keys(model_type):
        model = tiny_model(model_type, **FAMILIES.get(model_type, {}))
        folder = save_model(model, tokenizer, tmp_path / "model")
        return base | {"model.name": folder, "attention.backend": ["sdpa", "eager"]}

    return keys


@pytest.mark.parametrize("model_type", FAMILIES)
def test_another_family_trains_through_its_own_forward(keys_for, model_type, caplog):
    with caplog.at_level("INFO"):
        assert assert_matches_stock(keys_for(model_type)).runner.shape.packed
    assert re.search("own forward .* keeps packed examples apart", caplog.text)


def test_a_backend_that_the_model_cannot_use_stops_the_run(keys_for):
    message = "xformers: this gpt2 model runs with its own sdpa or eager"
    with pytest.raises(InputError, match=message):
        make_trainer(keys_for("gpt2") | {"attention.backend": "xformers"})


@pytest.mark.parametrize("model_type", ["bloom", "falcon"])
def test_a_model_that_cannot_keep_examples_apart_is_not_packed(keys_for, model_type, caplog):
    assert not assert_matches_stock(keys_for(model_type)).runner.shape.packed
    assert f"data.packing: turned off, as a {model_type} model" in caplog.text


def test_a_leak_that_only_the_real_weights_show_stops_the_run(keys_for, monkeypatch):
    monkeypatch.setattr("finetune.training.inputs.is_known_to_leak", lambda _: False)
    with pytest.raises(InputError, match=r"Set data\.packing=false"):
        make_trainer(keys_for("bloom"))
