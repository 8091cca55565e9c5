import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from finetune.models.load import empty_model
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


QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
REFUSED = {
    "an encoder": {"model_type": "bert", "architectures": ["BertModel"]},
    "an encoder-decoder": {"model_type": "t5"},
    "a classifier": QWEN | {"architectures": ["Qwen3ForSequenceClassification"]},
    "an embedding model": QWEN | {"architectures": ["Qwen3Model"]},
    "needs remote code": {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}},
    "does not know the model_type": {"model_type": "novel"},
    "quantized with gptq": QWEN | {"quantization_config": {"quant_method": "gptq", "bits": 4}},
    "8-bit bitsandbytes": QWEN | {"quantization_config": {"load_in_8bit": True}},
    "Set lora.rank=16": QWEN | {"quantization_config": {"quant_method": "mxfp4"}},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_that_cannot_be_trained_is_refused_by_its_config_alone(cli, reason):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(REFUSED[reason]))
    status, _, err = cli("train", "model.name=model")
    assert status == 2 and reason in err


def test_an_empty_model_allocates_no_experts():
    sizes = {"num_experts": 2**14, "moe_intermediate_size": 2**16, "num_hidden_layers": 1}
    assert empty_model(AutoConfig.for_model("qwen3_moe", **sizes)).num_parameters() > 2**42
