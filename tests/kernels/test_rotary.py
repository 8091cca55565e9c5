import pytest
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from finetune.kernels import rotary
from tests.support import DEVICE, relative_error

rotary_triton = pytest.importorskip("finetune.kernels.rotary_triton")

# Heads, head size and rotated pairs: Pythia's 14m, 1.4B and 2.8B, NeoX-20B, and full rotary.
SHAPES = [(4, 32, 4), (16, 128, 16), (3, 80, 10), (20, 96, 12), (2, 16, 8)]
# One rounding of the result. Triton's interpreter has no bf16.
DTYPES = [
    (torch.float32, 1e-6),
    (torch.float16, 2**-11),
    pytest.param(torch.bfloat16, 2**-8, marks=pytest.mark.gpu),
]


def inputs(heads, head_size, pairs, dtype=torch.float32):
    torch.manual_seed(0)
    positions = torch.tensor([[0, 1, 2, 0, 1], [2043, 2044, 2045, 2046, 2047]], device=DEVICE)
    angles = positions[..., None] / 10000 ** (torch.arange(pairs, device=DEVICE) / pairs)
    qkv = torch.randn(2, 5, heads, 3, head_size, device=DEVICE).to(dtype)
    return qkv, angles.cos(), angles.sin()


def stock_split(qkv, cos, sin):
    query, key, value = qkv.unbind(3)
    tables = (table.repeat(1, 1, 2) for table in (cos, sin))
    return *apply_rotary_pos_emb(query, key, *tables, unsqueeze_dim=2), value


def values_and_gradient(split, qkv, cos, sin):
    qkv = qkv.detach().requires_grad_()
    parts = split(qkv, cos, sin)
    torch.manual_seed(1)
    # Transposed, as an attention kernel may return them, and exact in every dtype.
    grads = [torch.randn(p.transpose(1, 2).shape).bfloat16().to(p).transpose(1, 2) for p in parts]
    return *parts, *torch.autograd.grad(parts, qkv, grads)


@pytest.mark.parametrize("module", [rotary, rotary_triton], ids=["plain", "triton"])
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_gradient_are_those_of_transformers(module, shape, dtype, tolerance):
    qkv, cos, sin = inputs(*shape, dtype)
    actual = values_and_gradient(module.rotary_split, qkv, cos, sin)
    expected = values_and_gradient(stock_split, qkv.float(), cos, sin)
    assert all(part.dtype == dtype for part in actual)
    assert max(map(relative_error, actual, expected)) < tolerance


def test_the_fused_projection_is_read_without_a_copy():
    arguments = inputs(*SHAPES[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rotary_triton.rotary_split(*arguments)
    names = {event.name for event in profile.events()}
    assert "finetune::rotary_split" in names
    assert not names & {"aten::clone", "aten::cat"}


def test_it_compiles_into_one_graph():
    arguments = inputs(*SHAPES[0])
    compiled = torch.compile(
        lambda *parts: rotary_triton.rotary_split(*parts), fullgraph=True, backend="aot_eager"
    )
    actual = values_and_gradient(compiled, *arguments)
    assert max(map(relative_error, actual, values_and_gradient(stock_split, *arguments))) < 1e-6


def test_half_precision_tables_are_refused():
    qkv, cos, sin = inputs(*SHAPES[0])
    with pytest.raises(TypeError, match="fp32"):
        rotary_triton.rotary_split(qkv, cos.half(), sin.half())
