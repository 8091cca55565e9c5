import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune.distributed import Group, ParallelStrategy
from finetune.models import storage, upcast
from finetune.models.hf_compat import expert_matrices, is_experts
from finetune.models.lora.experts import add_expert_adapter
from finetune.parity.reference import Reference
from tests.models.small import small_model
from tests.support import DEVICE, relative_error, rows_of, stock_loss

SLICE_BYTES = 4 * 2 * 3 * 32 * 64  # two experts


class ShapesMade(TorchDispatchMode):
    """Records the shapes of the fp32 tensors that are computed."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = (t for t in tree_leaves(result) if getattr(t, "dtype", None) == torch.float32)
        self.shapes |= {tuple(sorted(t.shape)) for t in tensors if not func.is_view}
        return result


def stored_and_stock(family, stored_as):
    """Return a model with adapters on its experts, and its twin whose weights are all fp32."""
    model = small_model(family).requires_grad_(stored_as == "trained bf16")
    stock = copy.deepcopy(model)
    storage.cast_weights(model, torch.float32 if stored_as == "fp32" else torch.bfloat16)
    if stored_as == "nf4":
        storage.quantize(model, DEVICE, keep_originals=False)
    for path, module in stock.named_modules():
        ours = model.get_submodule(path)
        for name in storage.matrix_names(module):
            matrix = storage.stored_matrix(ours, name).decoded().float()
            getattr(module, name).data = storage.transposed_like(module, matrix).contiguous()
        for name in expert_matrices(module) if is_experts(module) else ():
            count, rows, columns = storage.matrix_shape(ours, name)
            A, B = 0.1 * torch.randn(count, 2, columns), 0.1 * torch.randn(count, rows, 2)
            for experts in (ours, module):
                add_expert_adapter(experts, name, A.clone(), B.clone(), 2.0)
    return model, stock.to(DEVICE)


@pytest.mark.parametrize(
    ("family", "stored_as"),
    [
        *(("qwen3_moe", stored_as) for stored_as in ("nf4", "trained bf16")),
        *(("gpt_oss", stored_as) for stored_as in ("nf4", "bf16", "fp32")),
    ],
)
def test_the_reference_in_slices_is_the_stock_model(family, stored_as, monkeypatch):
    monkeypatch.setattr(upcast, "SLICE_BYTES", SLICE_BYTES)
    model, stock = stored_and_stock(family, stored_as)
    stock.set_attn_implementation("eager")
    model.set_attn_implementation("eager")
    reference, [examples] = Reference(model.to(DEVICE)), rows_of([19])
    reference.share_weights(model, ParallelStrategy(Group(DEVICE)))
    with ShapesMade() as made:
        loss, grads = reference.differentiate(examples)

    expected = stock_loss(stock, [examples])
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    trained = {name: w.grad for name, w in stock.named_parameters() if w.requires_grad}
    assert grads.keys() == trained.keys()
    for name, grad in grads.items():
        assert relative_error(grad, trained[name]) < max(2 * torch.finfo(grad.dtype).eps, 1e-4), (
            name
        )
    large = stock.lm_head.weight, stock.model.layers[0].mlp.experts.gate_up_proj
    assert made.shapes.isdisjoint(tuple(sorted(weight.shape)) for weight in large)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text"])
@torch.no_grad()
def test_a_streamed_model_computes_in_fp32_and_is_left_as_it_was(family, monkeypatch):
    monkeypatch.setattr(upcast, "SLICE_BYTES", SLICE_BYTES)
    model, stock = stored_and_stock(family, "bf16")
    ids = torch.arange(2, 20, device=DEVICE)[None]
    forwards = [vars(module).get("forward") for module in model.modules()]
    with upcast.streamed(model, DEVICE):
        assert relative_error(model(ids).logits, stock(ids).logits) < 1e-5
    assert forwards == [vars(module).get("forward") for module in model.modules()]
    assert model.lm_head.weight.dtype == torch.bfloat16
