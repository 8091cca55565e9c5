from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from finetune.data.batch import BatchShape, Example, collate
from finetune.ops.attention import (
    BACKENDS,
    AttentionSpec,
    autotune,
    expected_backend,
    quadratic_bytes,
    reference,
)
from finetune.ops.attention.autotune import Autotuner, TrialResult, select_backend
from finetune.ops.attention.pytorch import ChunkedEagerAttention
from tests.memory.test_estimate import peak_bytes
from tests.models.test_upcast import ShapesMade
from tests.support import DEVICE, rows_of

CPU, CUDA, HOPPER = torch.device("cpu"), torch.device("cuda"), (9, 0)
SHAPE, ROWS = BatchShape(2, 700, 520, 3), rows_of([520, 3, 140], [129, 400])


def llama_8b(seq_len, examples=2, **options):
    shape = BatchShape(1, seq_len, seq_len, examples)
    return replace(AttentionSpec(shape, 32, 128, torch.bfloat16, CUDA, gqa_groups=4), **options)


@pytest.mark.parametrize("options", [{}, {"window": 70, "sinks": True}, {"softcap": 5.0}], ids=str)
def test_a_sample_of_queries_is_exact_and_includes_the_end(options, monkeypatch):
    class WrongAtTheEnd(BACKENDS["eager"]):
        def layout(self, positions):
            masked = super().layout(positions)
            masked[1, 0, 528, 500] = True
            return masked

    monkeypatch.setitem(reference.MAX_SCORES, DEVICE.type, 2**17)
    spec = AttentionSpec(SHAPE, 4, 8, torch.float32, DEVICE, gqa_groups=2, **options)
    autotuner = Autotuner(spec, ROWS)
    assert 0 < autotuner.reference.grad.any(-1).float().mean() < 0.1
    assert autotuner.run(BACKENDS["eager"], False).error < 1e-5
    assert "wrong output" in autotuner.run(WrongAtTheEnd, False).failure


@pytest.mark.parametrize("seq_len", [1024, 4096])
def test_the_trial_takes_the_memory_of_a_block(seq_len, monkeypatch):
    monkeypatch.setitem(reference.MAX_SCORES, "cpu", 2**22)
    shape = BatchShape(1, seq_len, seq_len, 1)
    spec = AttentionSpec(shape, 4, 64, torch.bfloat16, CPU, gqa_groups=4)
    assert peak_bytes(lambda: Autotuner(spec, rows_of([seq_len]))) < 9 * seq_len * 256 * 4


@pytest.mark.parametrize("window", [None, 3, 128, 300])
@pytest.mark.parametrize(
    ("shape", "rows"), [(SHAPE, ROWS), (BatchShape(2, 512, 512, 2), rows_of([512], [128, 384]))]
)
def test_the_block_mask_is_the_one_that_a_dense_mask_gives(shape, rows, window):
    backend = BACKENDS["flex"](AttentionSpec(shape, 2, 16, torch.float32, DEVICE, window=window))
    ours = backend.layout(collate(rows, shape, DEVICE).positions)
    theirs = create_block_mask(ours.mask_mod, 2, None, shape.seq_len, shape.seq_len, DEVICE)
    for actual, expected in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(actual, expected, check_stride=True)
        else:
            assert actual == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [("sdpa", {}), ("eager", {}), ("eager", {"softcap": 5.0}), ("eager", {"sinks": True})],
    ids=str,
)
def test_a_backend_states_its_quadratic_memory(name, options):
    spec = AttentionSpec(BatchShape(1, 1024, 1024, 2), 2, 2, torch.float32, CPU, **options)
    backend, qkv = BACKENDS[name](spec), torch.randn(3, 1, 1024, 2, 2, requires_grad=True)
    sinks = torch.zeros(2) if spec.sinks else None

    def three_layers():
        layout = backend.layout(torch.arange(1024)[None])
        sum(backend.attend(*qkv, layout, 0.0, sinks).sum() for _ in range(3)).backward()

    shared, saved, temporary = quadratic_bytes(name, spec)
    assert shared + 3 * saved + temporary == pytest.approx(peak_bytes(three_layers), rel=0.2)


@pytest.mark.parametrize(
    ("requested", "spec", "capability", "expected"),
    [
        ("auto", llama_8b(4096), HOPPER, "cudnn"),
        ("auto", llama_8b(4097), HOPPER, None),
        ("auto", llama_8b(32768, examples=1), HOPPER, None),
        ("auto", llama_8b(32768, softcap=50.0), HOPPER, None),
        ("auto", llama_8b(32768, dropout=0.1), HOPPER, "sdpa"),
        ("auto", llama_8b(32768, softcap=50.0), (7, 5), "eager"),
        ("auto", llama_8b(32768, device=CPU), None, "sdpa"),
        ("auto", llama_8b(2048, device=CPU, sinks=True), None, "eager"),
        ("cudnn", llama_8b(32768), HOPPER, "cudnn"),
        (["flash", "eager"], llama_8b(2048), HOPPER, None),
        (["flash", "eager"], llama_8b(2048), (7, 5), "eager"),
    ],
)
def test_quadratic_memory_is_foreseen_without_a_gpu(requested, spec, capability, expected):
    name = expected_backend(requested, spec, {}, capability)
    assert (name if any(quadratic_bytes(name, spec)) else None) == expected


@pytest.mark.parametrize(
    ("broken", "tried", "says"),
    [
        ([], ["flash4", "flash"], "its memory is quadratic in the length (3.00 GiB)"),
        (["flash4"], ["flash4", "flash", "flex"], "not tried: flash is at least as fast"),
        (list(BACKENDS)[:6], [*list(BACKENDS)[1:6], "cudnn", "sdpa"], "none with less memory"),
    ],
)
def test_auto_tries_only_what_can_win_on_long_rows(broken, tried, says, monkeypatch, caplog):
    names, seen = {kind: name for name, kind in BACKENDS.items()}, []

    class Trial:
        def run(self, kind, timed):
            seen.append(names[kind])
            return (
                TrialResult(failure="no") if seen[-1] in broken else TrialResult(kind, None, 0, 1)
            )

    monkeypatch.setattr(autotune, "Autotuner", lambda *_: Trial())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: HOPPER)
    with caplog.at_level("INFO", "finetune"):
        select_backend("auto", llama_8b(32768), [], {})
    assert seen == tried
    assert says in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[32768], [30000, 2000], [131072]], ids=str)
def test_the_trial_of_a_long_row_takes_the_memory_of_a_block(lengths):
    spec = llama_8b(max(32768, *lengths), len(lengths))
    row = [Example(*np.zeros((2, length), np.int32)) for length in lengths]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trials = select_backend("auto", spec, [row], {}).trials
    assert torch.cuda.max_memory_allocated() - before < 9 * spec.shape.seq_len * 4096 * 4
    assert not [trial for trial in trials if "wrong" in (trial["failure"] or "")]


@pytest.mark.gpu
def test_a_graph_of_the_block_mask_follows_the_positions():
    backend = BACKENDS["flex"](AttentionSpec(SHAPE, 2, 16, torch.bfloat16, DEVICE))
    positions = collate(ROWS, SHAPE, DEVICE).positions
    backend.layout(positions)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = backend.layout(positions)
    positions.copy_(positions.flip(0))
    graph.replay()
    assert torch.equal(captured.to_dense(), backend.layout(positions).to_dense())


@pytest.mark.parametrize("options", [{"window": 70, "sinks": True}, {"softcap": 5.0}], ids=str)
def test_eager_attention_in_chunks_is_exact_and_forms_no_whole_scores(options):
    spec = AttentionSpec(SHAPE, 2, 128, torch.float32, DEVICE, gqa_groups=2, **options)
    autotuner = Autotuner(spec, ROWS)
    with ShapesMade() as made:
        assert autotuner.run(ChunkedEagerAttention, False).error < 1e-5
    assert not any(shape.count(SHAPE.seq_len) == 2 for shape in made.shapes)
