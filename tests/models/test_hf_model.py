"""The plain path of `train.fast_path=false`."""

import pytest

from finetune.utils.errors import InputError
from tests.models.families import family_model
from tests.support import assert_matches_stock, make_trainer, save_model, series, tiny_model

PLAIN = {"train.fast_path": False, "attention.backend": ["sdpa", "eager"]}


def test_a_model_trains_through_its_own_forward(base, tokenizer):
    folder = save_model(family_model("gemma2"), tokenizer, "model")
    plan = assert_matches_stock(base | PLAIN | {"model.name": folder}).plan
    assert plan.kernels.endswith(
        "own forward with its eager attention, which keeps packed examples apart"
    )
    assert plan.fast_path is False


def test_a_backend_that_the_model_cannot_use_stops_the_run(base, tokenizer):
    folder = save_model(tiny_model("gpt2"), tokenizer, "model")
    with pytest.raises(
        InputError, match="xformers: this gpt2 model runs with its own sdpa or eager"
    ):
        make_trainer(base | PLAIN | {"model.name": folder, "attention.backend": "xformers"})


@pytest.mark.parametrize("keys", [{}, {"lora.rank": 2, "model.quantization": "nf4"}])
def test_experts_keep_parity_with_their_load_balancing_loss(base, tokenizer, keys):
    folder = save_model(family_model("qwen3-moe"), tokenizer, "model")
    trainer = make_trainer(base | PLAIN | {"model.name": folder, "train.steps": 1} | keys)
    trainer.train()
    assert max(series(trainer.history.records, "parity/worst_layer_error")) < 1e-4
    assert series(trainer.history.records, "train/aux_loss")
