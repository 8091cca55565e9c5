import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.batch import BatchShape, collate
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner
from finetune.ops.attention.base import attention_mask, cu_seqlens
from tests.support import DEVICE, rows_of

PACKED = BatchShape(3, 320, 200, 4), rows_of([200, 3, 117], [64, 2, 130, 50])
UNPACKED = BatchShape(3, 320, 320, 1), rows_of([320], [77])


def cases():
    for name, backend_class in BACKENDS.items():
        for dtype in backend_class.support.dtypes:
            needs_gpu = backend_class.support.min_capability or dtype == torch.float16
            yield pytest.param(
                name, dtype, marks=[pytest.mark.gpu] if needs_gpu else [], id=f"{name}-{dtype}"
            )


@pytest.mark.parametrize(("shape", "rows"), [PACKED, UNPACKED], ids=["packed", "unpacked"])
@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_a_backend_matches_the_examples_run_alone(name, dtype, shape, rows):
    result = Autotuner(AttentionSpec(shape, 3, 64, dtype, DEVICE), rows).run(
        BACKENDS[name], timed=False
    )
    assert result.failure is None


@pytest.mark.parametrize(("gqa_groups", "window"), [(2, None), (1, 70), (4, 3)])
@pytest.mark.parametrize(("shape", "rows"), [PACKED, UNPACKED], ids=["packed", "unpacked"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.gpu] if backend_class.support.min_capability else [])
        for name, backend_class in BACKENDS.items()
    ],
)
def test_a_backend_honours_gqa_and_a_sliding_window(name, shape, rows, gqa_groups, window):
    spec = AttentionSpec(shape, 4, 64, torch.bfloat16, DEVICE, gqa_groups=gqa_groups, window=window)
    assert Autotuner(spec, rows).run(BACKENDS[name], timed=False).failure is None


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
