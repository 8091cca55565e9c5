import pytest
import torch

from finetune.config.schema import LoraConfig
from finetune.models.linear import MatmulConfig, Projection
from finetune.models.lora import ADAPTER, add_adapters
from finetune.models.storage import cast_weights
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from tests.support import DEVICE, tiny_model


@pytest.mark.parametrize(
    "compiled", [False, *(pytest.param(value, marks=pytest.mark.gpu) for value in (False, True))]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_lora_update_far_below_one_ulp_of_the_output_still_counts(has_bias, compiled):
    model = tiny_model(attention_bias=has_bias)
    cast_weights(model, torch.bfloat16)
    add_adapters(model, LoraConfig(rank=4), seed=0)
    layer = model.to(DEVICE).gpt_neox.layers[0].attention.query_key_value
    inputs = torch.randn(2, 4096, 64, device=DEVICE)
    project = Projection([layer], MatmulConfig(torch.bfloat16)).__call__
    run = torch.compile(project, fullgraph=True) if compiled else project
    lora_A, lora_B = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    with torch.no_grad(), emulate_cpu_bf16(torch.bfloat16, DEVICE):
        before = run(inputs).float()
        lora_B.normal_(std=1e-4)
        change = run(inputs).float() - before
        exact = inputs @ lora_A.T @ lora_B.T * layer.scaling[ADAPTER]
    assert ((change * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.03)
