import pytest
import torch
from torch._inductor.utils import run_and_get_code
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.gptj import modeling_gptj

from finetune.ops.kernels import rope
from finetune.ops.kernels.rope import QKVLayout
from tests.support import DEVICE, relative_error

pytest.importorskip("triton")

from finetune.ops.kernels import rope_triton

LAYOUTS = {
    "pythia-14m": QKVLayout(4, 4, 32, 8, by_head=True),
    "pythia-1.4b": QKVLayout(16, 16, 128, 32, by_head=True),
    "pythia-2.8b": QKVLayout(3, 3, 80, 20, by_head=True),
    "neox-20b": QKVLayout(20, 20, 96, 24, by_head=True),
    "full rotary_dim": QKVLayout(2, 2, 16, 16, by_head=True),
    "smollm2": QKVLayout(9, 3, 64, 64),
    "llama-8b": QKVLayout(32, 8, 128, 128),
    "gpt-j": QKVLayout(2, 2, 256, 64, interleaved=True),
}
SMALL = LAYOUTS["pythia-14m"]
# The tolerance is one rounding of the result. Triton's interpreter has no bf16.
DTYPES = [
    (torch.float32, 1e-6),
    (torch.float16, 2**-11),
    pytest.param(torch.bfloat16, 2**-8, marks=pytest.mark.gpu),
]


def inputs(heads, dtype=torch.float32):
    torch.manual_seed(0)
    pairs = heads.rotary_dim // 2
    positions = torch.tensor([[0, 1, 2, 0, 1], [2043, 2044, 2045, 2046, 2047]], device=DEVICE)
    angles = positions[..., None] / 10000 ** (torch.arange(pairs, device=DEVICE) / pairs)
    qkv = torch.randn(
        2, 5, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim, device=DEVICE
    )
    return qkv.to(dtype), angles.cos(), angles.sin(), heads


def hf_split(qkv, cos, sin, heads):
    if heads.by_head:
        q, k, v = qkv.view(2, 5, -1, 3 * heads.head_dim).chunk(3, -1)
    else:
        sizes = [
            count * heads.head_dim
            for count in (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads)
        ]
        q, k, v = (part.reshape(2, 5, -1, heads.head_dim) for part in qkv.split(sizes, -1))
    if not heads.interleaved:
        cos_sin = (table.repeat(1, 1, 2) for table in (cos, sin))
        return *modeling_gpt_neox.apply_rotary_pos_emb(q, k, *cos_sin, unsqueeze_dim=2), v

    def rotate(part):
        rotated = modeling_gptj.apply_rotary_pos_emb(part[..., : heads.rotary_dim], sin, cos)
        return torch.cat([rotated, part[..., heads.rotary_dim :]], -1)

    return rotate(q), rotate(k), v


def values_and_gradient(split, qkv, *rest):
    qkv = qkv.detach().requires_grad_()
    parts = split(qkv, *rest)
    torch.manual_seed(1)
    # The gradients are transposed, as an attention kernel may return them, and exact in all dtypes.
    grads = [torch.randn(p.transpose(1, 2).shape).bfloat16().to(p).transpose(1, 2) for p in parts]
    return *parts, *torch.autograd.grad(parts, qkv, grads)


SPLITS = {
    "pytorch": rope.split_qkv_rope,
    "triton": rope_triton.split_qkv_rope,
    "packed": lambda *args: args[-1].views(rope_triton.rotate_qkv(*args)),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_gradient_match_transformers(split, layout, dtype, tolerance):
    qkv, *rest = inputs(LAYOUTS[layout], dtype)
    actual = values_and_gradient(SPLITS[split], qkv, *rest)
    expected = values_and_gradient(hf_split, qkv.float(), *rest)
    assert all(part.dtype == dtype for part in actual)
    assert max(map(relative_error, actual, expected)) < tolerance


def test_rope_compiles_into_one_graph_that_rotates_the_projection_without_a_copy():
    def projected(split):
        matrix = torch.randn(3 * 4 * 32, 3 * 4 * 32, generator=torch.manual_seed(2)).to(DEVICE)
        return lambda hidden, *rest: split(hidden @ matrix, *rest)

    arguments = inputs(SMALL)
    compiled = torch.compile(projected(rope_triton.split_qkv_rope), fullgraph=True)
    actual, [forward, *_] = run_and_get_code(values_and_gradient, compiled, *arguments)
    expected = values_and_gradient(projected(hf_split), *arguments)
    assert max(map(relative_error, actual, expected)) < 1e-6
    assert "finetune.rotate_" in forward
    assert "_fused_" not in forward  # the compiler's own kernels have this in their names


def test_half_precision_cos_and_sin_are_refused():
    qkv, cos, sin, heads = inputs(SMALL)
    with pytest.raises(TypeError, match="fp32"):
        rope_triton.split_qkv_rope(qkv, cos.half(), sin.half(), heads)
