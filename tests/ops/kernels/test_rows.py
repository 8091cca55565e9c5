from itertools import combinations

import pytest
import torch

from finetune.ops.kernels import rows
from tests.support import DEVICE

OPTIONS = ("gather", "scatter", "offset", "factors")


@pytest.mark.parametrize("triton", [False, True], ids=["pytorch", "triton"])
@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_mix_of_options_rounds_once(triton, device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(rows, "has_triton", lambda _: triton)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    source, offset, factors = (torch.randn(size, device=DEVICE) for size in ((24, 7), 24, 7))
    gather, scatter = torch.randint(7, (7,), device=DEVICE), torch.randperm(9, device=DEVICE)[:7]
    values = dict(zip(OPTIONS, (gather, scatter, offset, factors), strict=True))
    for names in (names for count in range(5) for names in combinations(OPTIONS, count)):
        given = {name: values[name] for name in names}
        expected = torch.ones(9 if "scatter" in given else 7, 24, dtype=dtype, device=DEVICE)
        actual = rows.copy_rows(source.T, expected.clone(), **given)
        shifted = source.T[given.get("gather", ...)] - given.get("offset", 0)
        scaled = shifted * factors[:, None] if "factors" in given else shifted
        expected[given.get("scatter", ...)] = scaled.to(dtype)
        assert torch.equal(actual, expected), names
