import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.batch import BatchShape, collate
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner
from finetune.ops.attention.base import cu_seqlens, visible
from tests.support import DEVICE, rows_of

PACKED = BatchShape(3, 320, 200, 4), rows_of([200, 3, 117], [64, 2, 130, 50])
SINGLE = BatchShape(3, 320, 320, 1), rows_of([320], [77])


def cases():
    for name, kind in BACKENDS.items():
        for dtype in kind.support.dtypes:
            needs_gpu = kind.support.min_capability or dtype == torch.float16
            yield pytest.param(
                name, dtype, marks=[pytest.mark.gpu] if needs_gpu else [], id=f"{name}-{dtype}"
            )


@pytest.mark.parametrize(("shape", "rows"), [PACKED, SINGLE], ids=["packed", "single"])
@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_a_backend_matches_the_examples_run_alone(name, dtype, shape, rows):
    outcome = Autotuner(AttentionSpec(shape, 3, 64, dtype, DEVICE), rows).run(
        BACKENDS[name], timed=False
    )
    assert outcome.failure is None


@pytest.mark.parametrize(("group", "window"), [(2, None), (1, 70), (4, 3)])
@pytest.mark.parametrize(("shape", "rows"), [PACKED, SINGLE], ids=["packed", "single"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.gpu] if kind.support.min_capability else [])
        for name, kind in BACKENDS.items()
    ],
)
def test_a_backend_honours_shared_heads_and_a_window(name, shape, rows, group, window):
    spec = AttentionSpec(shape, 4, 64, torch.bfloat16, DEVICE, gqa_groups=group, window=window)
    assert Autotuner(spec, rows).run(BACKENDS[name], timed=False).failure is None


def test_a_window_that_is_one_token_off_fails_the_trial():
    class Wider(BACKENDS["eager"]):
        def layout(self, positions):
            return ~visible(positions, self.spec.window + 1)

    spec = AttentionSpec(SINGLE[0], 2, 64, torch.float32, DEVICE, window=70)
    assert "wrong output" in Autotuner(spec, SINGLE[1]).run(Wider, timed=False).failure


@given(st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=4), min_size=1, max_size=3))
def test_offsets_have_one_shape_and_cover_the_batch_in_short_segments(lengths):
    shape = BatchShape(3, 36, 9, 4)
    positions = collate(rows_of(*lengths), shape, DEVICE).positions
    offsets = cu_seqlens(positions, shape.max_segments)
    assert offsets.shape == (shape.max_segments + 1,)
    assert (offsets[0], offsets[-1]) == (0, 3 * 36)
    assert offsets.diff().max() <= 9
    for index, row in enumerate(lengths):
        first = offsets.tolist().index(index * 36)
        assert offsets.diff()[first : first + len(row)].tolist() == row
