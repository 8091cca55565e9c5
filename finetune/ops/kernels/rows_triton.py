"""`rows.copy_rows` in Triton. PyTorch takes a pass for each step, and is slow on mixed dtypes."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def copy_rows_kernel(  # type: ignore[no-untyped-def]
    source, out, gather, scatter, offset, factors,
    SOURCE_ROW: tl.constexpr, SOURCE_COLUMN: tl.constexpr, OUT_ROW: tl.constexpr,
    OUT_COLUMN: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy one row. The first four constants are the tensors' strides."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    from_row = row if gather is None else tl.load(gather + row)
    to_row = row if scatter is None else tl.load(scatter + row)
    values = tl.load(source + from_row * SOURCE_ROW + columns * SOURCE_COLUMN, columns < N)
    values = values.to(tl.float32)
    if offset is not None:
        values -= tl.load(offset + columns, columns < N).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + row)
    tl.store(out + to_row * OUT_ROW + columns * OUT_COLUMN, values, columns < N)


def copy_rows(
    source: Tensor,
    out: Tensor,
    gather: Tensor | None,
    scatter: Tensor | None,
    offset: Tensor | None,
    factors: Tensor | None,
) -> None:
    rows, columns = len(source if gather is None else gather), source.shape[1]
    copy_rows_kernel[(rows,)](
        source, out, gather, scatter, offset, factors,
        *source.stride(), *out.stride(), columns, triton.next_power_of_2(columns),
    )  # fmt: skip
