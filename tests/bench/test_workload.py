import pytest
import torch

from finetune.bench.options import SHAPES
from finetune.bench.workload import random_model
from finetune.models.storage import storable
from tests.models.small import small_model
from tests.support import DEVICE, make_config


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "gpt_oss"])
def test_a_random_model_has_the_vectors_of_a_new_stock_model(family, base, monkeypatch):
    architecture = small_model(family).config
    stock = dict(type(small_model(family))(architecture).named_parameters())
    monkeypatch.setitem(SHAPES, "small", architecture.to_dict() | {"dtype": "bfloat16"})
    model = random_model("small", make_config(base | {"lora.rank": 2}), DEVICE)
    matrices = storable(model)
    for name, weight in model.named_parameters():
        assert weight.dtype == (torch.bfloat16 if weight in matrices else torch.float32)
        if weight.ndim == 1 and stock[name].std() == 0:
            assert torch.equal(weight, stock[name]), name
        else:
            assert 0 < weight.std() < 2, name
