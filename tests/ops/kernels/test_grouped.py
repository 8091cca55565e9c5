import pytest
import torch

from finetune.ops.kernels import grouped
from finetune.ops.kernels.quantization import StoredMatrix, empty_codes, encode_fp8, encode_nf4
from tests.support import DEVICE, relative_error

# Some groups are empty, and the others start and end inside a tile.
SIZES = [0, 150, 1, 0, 37, 0]


def operands(dtype, k, n):
    torch.manual_seed(0)
    shapes = (sum(SIZES), k), (len(SIZES), n, k), (sum(SIZES), n)
    ends = torch.tensor(SIZES, device=DEVICE).cumsum(0).int()
    return *(torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes), ends


def assert_matches_each_group_alone(dtype, k, n, tolerance):
    rows, weights, grad, ends = operands(dtype, k, n)
    inputs, grads = rows.double().split(SIZES), grad.double().split(SIZES)
    expected = torch.cat([x @ w.double().T for x, w in zip(inputs, weights, strict=True)])
    assert relative_error(grouped.grouped_mm(rows, weights.mT, ends), expected) < tolerance
    expected = torch.cat([g @ w.double() for g, w in zip(grads, weights, strict=True)])
    assert relative_error(grouped.grouped_mm(grad, weights, ends), expected) < tolerance
    total = torch.ones(weights.shape, device=DEVICE)
    grouped.add_grouped_products(total, grad, rows, ends)
    expected = torch.stack([1 + g.T @ x for g, x in zip(grads, inputs, strict=True)])
    assert relative_error(total, expected) < tolerance


def test_the_plain_loop_multiplies_each_group_by_its_matrix():
    assert_matches_each_group_alone(torch.float32, 20, 12, 1e-6)


@pytest.fixture
def triton_anywhere(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(grouped, "_has_triton", lambda rows: rows.dtype != torch.float32)


def test_the_triton_kernels_multiply_each_group_by_its_matrix(triton_anywhere):
    assert_matches_each_group_alone(torch.float16, 36, 130, 1e-3)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_a_large_quantized_stack_is_decoded_a_few_experts_at_a_time(
    monkeypatch, triton_anywhere, dtype
):
    rows, weights, grad, _ = operands(dtype, 40, 24)
    stack = StoredMatrix(*encode_nf4(weights), "nf4", list(weights.shape))
    chosen = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES)).to(DEVICE)
    monkeypatch.setattr(grouped, "DECODED_SLICE", 4 * 40 * 24)
    monkeypatch.setattr(grouped, "decode", None)  # This would decode them all.
    dispatch = grouped.sort_by_expert(chosen[:, None], len(SIZES))
    outputs = grouped.grouped_linear(rows.requires_grad_(), stack, dispatch, per_token=True)
    outputs.backward(grad)
    matrices, tolerance = stack.decoded().double()[chosen], 2 * torch.finfo(dtype).eps
    assert relative_error(outputs, (matrices @ rows.double()[..., None])[..., 0]) < tolerance
    assert relative_error(rows.grad, (grad.double()[:, None] @ matrices)[:, 0]) < tolerance


def stored_as(format, weights):
    if format == "mxfp4":
        codes, scales = empty_codes(format, list(weights.shape), DEVICE)
        parts = codes.random_(), scales.random_(125, 129)
    elif format:
        parts = {"nf4": encode_nf4, "fp8": encode_fp8}[format](weights, DEVICE)
    else:
        parts = weights.cpu(), None
    return StoredMatrix(*parts, format, list(weights.shape))


@pytest.mark.parametrize("chosen", [[4, 1, 4], [5, 0, 0, 2, 5, 5, 3, 0]], ids=["few", "many"])
@pytest.mark.parametrize(
    ("format", "k"), [("", 32), ("nf4", 32), ("nf4", 20), ("mxfp4", 32), ("fp8", 32)]
)
def test_stored_matrices_are_converted_a_few_at_a_time(monkeypatch, format, k, chosen):
    rows, weights, *_ = operands(torch.float32, k, 12)
    stack, rows = stored_as(format, weights), rows[: len(chosen)].half()
    sizes, multiply = [], grouped._grouped_mm_into
    monkeypatch.setattr(grouped, "CONVERTED_SLICE", 2 * 12 * k)
    monkeypatch.setattr(
        grouped, "_grouped_mm_into", lambda *args: sizes.append(len(args[2])) or multiply(*args)
    )
    dispatch = grouped.sort_by_expert(torch.tensor(chosen, device=DEVICE)[:, None], len(SIZES))
    matrices = stack.decoded().to(DEVICE).double()[dispatch.experts]
    expected = (matrices @ rows.double()[..., None])[..., 0]
    assert relative_error(grouped.sliced_product(rows, stack, dispatch), expected) < 2e-3
    assert sizes == ([2, 1] if len(chosen) == 3 and k == 32 else [2, 2, 2])


def test_sorting_groups_the_choices_by_expert_and_can_be_undone():
    chosen = torch.tensor([[3, 0], [0, 2], [3, 2]])
    dispatch = grouped.sort_by_expert(chosen, 5)
    assert dispatch.ends.tolist() == [2, 2, 4, 6, 6]
    assert dispatch.tokens.tolist() == [0, 1, 1, 2, 0, 2]
    assert torch.equal(dispatch.experts[dispatch.rows], chosen)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "n"), [(256, 136), (4, 130)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_on_a_gpu_is_right_and_never_waits_for_the_host(dtype, k, n):
    assert_matches_each_group_alone(dtype, k, n, 5e-3)
    rows, weights, grad, ends = operands(dtype, k, n)
    torch.cuda.set_sync_debug_mode("error")
    try:
        grouped.grouped_mm(rows, weights.mT, ends)
        grouped.add_grouped_products(weights, grad, rows, ends)
    finally:
        torch.cuda.set_sync_debug_mode("default")
