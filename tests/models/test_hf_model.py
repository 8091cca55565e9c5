import re

import pytest
import torch

from finetune.utils.errors import InputError
from tests.support import assert_matches_stock, load_stock, make_trainer, save_model, tiny_model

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


def attends_across_examples(model):
    positions = torch.tensor([[0, 1, 2, 0, 1]], device=model.device)
    one, other = (
        model(torch.tensor([ids], device=model.device), position_ids=positions, use_cache=False)
        for ids in ([7, 8, 9, 5, 6], [10, 11, 12, 5, 6])
    )
    return not torch.allclose(one.logits[0, 3:], other.logits[0, 3:], atol=1e-4)


@pytest.mark.parametrize("model_type", ["bloom", "falcon"])
def test_a_model_that_cannot_keep_examples_apart_is_not_packed(keys_for, model_type, caplog):
    """Falcon keeps them apart in later versions of transformers, and is then packed."""
    keys = keys_for(model_type)
    leaks = model_type == "bloom" or attends_across_examples(load_stock(keys["model.name"]))
    assert assert_matches_stock(keys).runner.shape.packed != leaks
    assert (f"data.packing: turned off, as a {model_type} model" in caplog.text) == leaks


def test_a_leak_that_only_the_real_weights_show_stops_the_run(keys_for, monkeypatch):
    monkeypatch.setattr("finetune.training.inputs.is_known_to_leak", lambda _: False)
    with pytest.raises(InputError, match=r"Set data\.packing=false"):
        make_trainer(keys_for("bloom"))
