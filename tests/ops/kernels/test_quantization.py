import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from finetune.ops.kernels import quantization
from finetune.ops.kernels.quantization import decode, decode_rows, encode_nf4
from tests.support import DEVICE


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("kernel", ["reference", "triton"])
def test_mxfp4_decodes_as_transformers_does(kernel, dtype):
    decoder = quantization
    if kernel == "triton":
        pytest.importorskip("triton")
        from finetune.ops.kernels import quantization_triton as decoder
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 25, 2, 16), dtype=torch.uint8)
    scales = torch.randint(2, 252, (3, 25, 2), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype).cpu().mT
    codes, scales = blocks.view(-1, 1).to(DEVICE), scales.flatten().to(DEVICE)
    assert torch.equal(decoder.decode_mxfp4(codes, scales, dtype).view(3, 25, 64).cpu(), expected)


@pytest.mark.parametrize("shape", [[7, 6, 20], [5, 4, 32]])
def test_nf4_in_parts_is_nf4_of_the_whole(shape, monkeypatch):
    monkeypatch.setattr(quantization, "ENCODED_AT_ONCE", 1)
    torch.manual_seed(0)
    matrix = torch.randn(3 * shape[0], *shape[:0:-1]).mT
    expected, state = quantize_4bit(matrix.to(DEVICE).contiguous(), blocksize=64, quant_type="nf4")
    codes, scales = encode_nf4(matrix, DEVICE)
    assert torch.equal(codes, expected) and torch.equal(scales, state.absmax)

    stored = codes, scales, "nf4", list(matrix.shape), torch.float32
    whole = decode(*stored)
    levels = state.code[torch.cat([codes >> 4, codes & 15], 1).flatten().long()]
    exact = levels * scales.repeat_interleave(64)[: len(levels)]
    torch.testing.assert_close(whole.flatten(), exact, rtol=1e-6, atol=0)
    for rows in (range(1, 4), range(5, len(matrix))):
        assert torch.equal(decode_rows(*stored, rows), whole[rows.start : rows.stop])


HALVES = [pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16)]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("rows, columns, rank", [(35, 128, 8), (35, 128, 0), (7, 21, 3)])
def test_the_4_bit_kernel_fills_only_its_columns_as_bitsandbytes(
    rows, columns, rank, format, dtype
):
    pytest.importorskip("triton")
    from finetune.ops.kernels.quantization_triton import decode_4bit

    torch.manual_seed(0)
    weights = torch.randn(1, rows * columns, device=DEVICE).to(dtype)
    codes, state = quantize_4bit(weights, blocksize=64, quant_type=format)
    if DEVICE.type == "cuda":
        expected = dequantize_4bit(codes, state)
    else:  # bitsandbytes' CPU kernels round the levels.
        levels = state.code[torch.cat([codes >> 4, codes & 15], 1).flatten().long()]
        expected = (levels * state.absmax.repeat_interleave(64)[: len(levels)])[: rows * columns]
    out = weights.new_full((rows + 1, columns + rank), 9)
    decode_4bit(codes, state.absmax, format, out[:rows, :columns])
    assert torch.equal(out[:rows, :columns], expected.view(rows, columns))
    assert (out[rows] == 9).all() and (out[:, columns:] == 9).all()


@pytest.mark.gpu
def test_nf4_decodes_more_weights_than_an_int32_counts():
    torch.manual_seed(0)
    codes, scales = encode_nf4(torch.randn(1024, 1024, device=DEVICE))
    expected = decode(codes, scales, "nf4", [1024, 1024], torch.bfloat16)
    stored = codes.repeat(2049, 1), scales.repeat(2049), "nf4"
    assert torch.equal(decode(*stored, [2049, 1024, 1024], torch.bfloat16)[-1], expected)
