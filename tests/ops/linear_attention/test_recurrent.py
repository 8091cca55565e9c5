import pytest
import torch
from torch.nn.functional import normalize

from finetune.ops.linear_attention import pytorch, recurrent
from tests.support import DEVICE, relative_error


@pytest.mark.parametrize("triton", [False, True], ids=["pytorch", "triton"])
def test_tokens_that_come_in_pieces_get_the_outputs_of_the_chunked_rule(monkeypatch, triton):
    if triton:
        pytest.importorskip("triton")
    monkeypatch.setattr(recurrent, "has_triton", lambda _: triton)
    torch.manual_seed(0)
    q, k = normalize(torch.randn(2, 2, 7, 2, 12, device=DEVICE), dim=-1)
    v, (g, beta) = torch.randn(2, 7, 4, 40, device=DEVICE), torch.rand(2, 2, 7, 4, device=DEVICE)
    inputs, state = (q, k, v, -g / 4, beta), torch.zeros(2, 4, 12, 40, device=DEVICE)
    pieces = zip(*(x.split([4, 1, 2], 1) for x in inputs), strict=True)
    outputs = [recurrent.advance_delta_rule(*piece, state) for piece in pieces]
    assert relative_error(torch.cat(outputs, 1), pytorch.delta_rule(*inputs)) < 1e-5
