"""The examples' borders in the forms that kernels take, made without waiting for the GPU."""

import torch
from torch import Tensor


def first_visible(positions: Tensor, window: int | None) -> Tensor:
    """[rows, length]: for each token, the index in its row of the first token that it sees."""
    back = positions if window is None else positions.clamp(max=window - 1)
    return torch.arange(positions.shape[1], device=positions.device) - back


def segment_offsets(positions: Tensor, segments: int) -> Tensor:
    """int32 [segments + 1]: where each segment starts in the flattened batch, then the end.

    Segments that this batch does not need are empty, which keeps the shape fixed.
    """
    numbers = (positions.flatten() == 0).cumsum(0)
    wanted = torch.arange(1, segments + 2, device=positions.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)


def visible(positions: Tensor, window: int | None) -> Tensor:
    """bool [rows, 1, queries, keys]: whether a query may attend to a key."""
    index = torch.arange(positions.shape[1], device=positions.device)
    first = first_visible(positions, window)
    return (index <= index.unsqueeze(1)) & (index >= first[:, None, :, None])
