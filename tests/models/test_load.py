import pytest
import torch

from tests.support import save_model, tiny_model


@pytest.mark.parametrize(
    ("name", "value", "keys"),
    [
        ("train", torch.nan, []),
        ("train", torch.inf, ["lora.rank=4", "model.quantization=nf4"]),
        ("parity", -torch.inf, []),
    ],
)
def test_base_weights_that_are_not_finite_are_named(cli, tokenizer, name, value, keys):
    model = tiny_model().half()
    model.gpt_neox.layers[1].mlp.dense_h_to_4h.weight.data[3, 5] = value
    status, _, err = cli(name, f"model.name={save_model(model, tokenizer, 'broken')}", *keys)
    assert status == 2
    assert "hold NaN or infinity, in gpt_neox.layers.1.mlp.dense_h_to_4h.weight." in err
    assert "train.lr" not in err
