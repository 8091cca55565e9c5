from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.batch import BatchShape, collate
from finetune.ops.attention import BACKENDS, AttentionSpec, blockwise
from finetune.ops.attention.autotune import Autotuner
from finetune.ops.attention.base import BackendSupport, attention_mask, cu_seqlens
from finetune.ops.kernels.rope import QKVLayout
from tests.support import DEVICE, relative_error, rows_of

PACKED = BatchShape(3, 320, 200, 4), rows_of([200, 3, 117], [64, 2, 130, 50])
UNPACKED = BatchShape(3, 320, 320, 1), rows_of([320], [77])


def marks_of(name, needs_gpu=False):
    marks = [pytest.mark.gpu] if needs_gpu or BACKENDS[name].support.min_capability else []
    is_missing = name == "flash4" and not find_spec("flash_attn")
    return [*marks, pytest.mark.skipif(is_missing, reason="needs the flash4 extra")]


def cases():
    for name, backend_class in BACKENDS.items():
        for dtype in backend_class.support.dtypes:
            marks = marks_of(name, needs_gpu=dtype == torch.float16)
            yield pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype}")


@pytest.mark.parametrize(("shape", "rows"), [PACKED, UNPACKED], ids=["packed", "unpacked"])
@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_a_backend_matches_the_examples_run_alone(name, dtype, shape, rows):
    result = Autotuner(AttentionSpec(shape, 3, 64, dtype, DEVICE), rows).run(
        BACKENDS[name], timed=False
    )
    assert result.failure is None


@pytest.mark.parametrize(("gqa_groups", "window"), [(2, None), (1, 70), (4, 3)])
@pytest.mark.parametrize(("shape", "rows"), [PACKED, UNPACKED], ids=["packed", "unpacked"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in BACKENDS])
def test_a_backend_honours_gqa_and_a_sliding_window(name, shape, rows, gqa_groups, window):
    spec = AttentionSpec(shape, 4, 64, torch.bfloat16, DEVICE, gqa_groups=gqa_groups, window=window)
    assert Autotuner(spec, rows).run(BACKENDS[name], timed=False).failure is None


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("heads", [QKVLayout(4, 4, 64, 16, by_head=True), QKVLayout(4, 2, 64, 64)])
@pytest.mark.parametrize(("shape", "rows"), [PACKED, UNPACKED], ids=["packed", "unpacked"])
@pytest.mark.parametrize("name", [pytest.param("flash4", marks=marks_of("flash4"))])
def test_packed_qkv_gives_what_its_views_give(name, shape, rows, heads, compiled):
    groups = heads.num_heads // heads.num_kv_heads
    backend = BACKENDS[name](AttentionSpec(shape, 4, 64, torch.bfloat16, DEVICE, gqa_groups=groups))
    layout = backend.layout(collate(rows, shape, DEVICE).positions)
    torch.manual_seed(0)
    sizes = (3, 320, (4 + 2 * heads.num_kv_heads) * 64), (3, 320, 4, 64)
    qkv, grad = (torch.randn(size, device=DEVICE).bfloat16().requires_grad_() for size in sizes)
    attend = torch.compile(backend.attend_qkvpacked, fullgraph=True, disable=not compiled)
    actual, expected = (
        (output, *torch.autograd.grad(output, qkv, grad))
        for output in (attend(qkv, heads, layout), backend.attend(*heads.views(qkv), layout, 0.0))
    )
    assert max(map(relative_error, actual, expected)) < 2**-10  # Only the order of sums varies.


OPTIONS = {
    "gemma2": {"head_dim": 256, "softcap": 50.0, "softmax_scale": 1 / 12, "window": 70},
    "gemma4": {"head_dim": 512, "softmax_scale": 1.0},
    "gpt-oss": {"sinks": True},
    "gpt-oss-sliding": {"sinks": True, "window": 70},
    "mla": {"head_dim": 192, "value_dim": 128, "gqa_groups": 1},
}
TAKEN_BY = {
    "gemma2": ["flex", "eager"],
    "gemma4": ["flex", "blockwise", "sdpa", "eager"],
    "gpt-oss": ["cudnn", "flash", "flex", "eager"],
    "gpt-oss-sliding": ["cudnn", "flash", "flex", "eager"],
    "mla": list(BACKENDS),
}


def spec_with(options, shape=PACKED[0]):
    return replace(AttentionSpec(shape, 4, 64, torch.bfloat16, DEVICE, gqa_groups=2), **options)


def family_cases():
    for family, names in TAKEN_BY.items():
        for name in names:
            yield pytest.param(name, OPTIONS[family], marks=marks_of(name), id=f"{name}-{family}")


@pytest.mark.parametrize(("name", "options"), list(family_cases()))
def test_a_backend_honours_a_familys_options(name, options):
    assert Autotuner(spec_with(options), PACKED[1]).run(BACKENDS[name], False).failure is None


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "rows"), [PACKED, UNPACKED], ids=["packed", "unpacked"])
@pytest.mark.parametrize("name", TAKEN_BY["gpt-oss"])
def test_sinks_compile_as_one_graph_under_autocast(name, shape, rows):
    class Compiled(BACKENDS[name]):
        def attend(self, *arguments):
            with torch.autocast("cuda", torch.bfloat16):
                return torch.compile(super().attend, fullgraph=True, dynamic=False)(*arguments)

    assert Autotuner(spec_with({"sinks": True}, shape), rows).run(Compiled, False).failure is None


@pytest.mark.parametrize(
    "options",
    [{"softcap": 50.0}, {"softcap": 2.0}, {"softmax_scale": 1 / 9}, {"softmax_scale": 1.0}],
    ids=str,
)
def test_a_backend_that_drops_an_option_fails_the_trial(options):
    class Forgetful(BACKENDS["eager"]):
        def __init__(self, spec):
            super().__init__(spec_with({}))

    assert "wrong" in Autotuner(spec_with(options), PACKED[1]).run(Forgetful, False).failure


@pytest.mark.parametrize(
    ("change", "reason"), [(lambda _: None, "output"), (torch.detach, "sink gradient")]
)
def test_a_backend_that_drops_the_sinks_or_their_gradient_fails_the_trial(change, reason):
    class Forgetful(BACKENDS["eager"]):
        def attend(self, *arguments):
            return super().attend(*arguments[:-1], change(arguments[-1]))

    autotuner = Autotuner(spec_with({"sinks": True}), PACKED[1])
    assert f"wrong {reason}" in autotuner.run(Forgetful, False).failure


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"softcap": 50.0}, "no soft cap"), ({"sinks": True}, "no attention sinks")],
)
def test_a_backend_refuses_an_option_that_it_lacks(options, reason):
    assert reason in BACKENDS["sdpa"].support.refusal(spec_with(options))


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_autocast_does_not_lower_a_backends_precision(name):
    backend = BACKENDS[name](spec_with({"dtype": torch.float32, "gqa_groups": 1}))
    qkv = torch.randn(3, 1, 16, 4, 64, device=DEVICE)
    layout = backend.layout(torch.arange(16, device=DEVICE)[None])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        output = backend.attend(*qkv, layout, 0.0)
    assert relative_error(output, backend.attend(*qkv, layout, 0.0)) < 1e-6


@pytest.mark.parametrize(("lengths", "window"), [([[5, 2, 3], [6]], None), ([[20]], 3)])
def test_blockwise_attention_spans_blocks_and_tiles(lengths, window, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(blockwise, "BLOCK", 7)
    monkeypatch.setattr(blockwise, "KEY_MULTIPLE", 2)
    monkeypatch.setattr("finetune.ops.attention.blockwise_triton.TILE", 8)
    monkeypatch.setattr(blockwise.BlockwiseAttention, "support", BackendSupport())
    shape = BatchShape(len(lengths), sum(lengths[0]), max(map(max, lengths)), 3)
    heads = {"num_heads": 1, "gqa_groups": 1} if window else {}
    spec = spec_with({"dtype": torch.float16, "value_dim": 16, "window": window} | heads, shape)
    assert Autotuner(spec, rows_of(*lengths)).run(BACKENDS["blockwise"], False).failure is None


def test_a_window_that_is_one_token_off_fails_the_trial():
    class Wider(BACKENDS["eager"]):
        def layout(self, positions):
            return ~attention_mask(positions, self.spec.window + 1)

    spec = AttentionSpec(UNPACKED[0], 2, 64, torch.float32, DEVICE, window=70)
    assert "wrong output" in Autotuner(spec, UNPACKED[1]).run(Wider, timed=False).failure


@given(st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=4), min_size=1, max_size=3))
def test_cu_seqlens_have_one_shape_and_cover_the_batch_in_short_segments(lengths):
    shape = BatchShape(3, 36, 9, 4)
    positions = collate(rows_of(*lengths), shape, DEVICE).positions
    starts = cu_seqlens(positions, shape.max_segments)
    assert starts.shape == (shape.max_segments + 1,)
    assert (starts[0], starts[-1]) == (0, 3 * 36)
    assert starts.diff().max() <= 9
    for index, row in enumerate(lengths):
        first = starts.tolist().index(index * 36)
        assert starts.diff()[first : first + len(row)].tolist() == row
