"""The bytes that each rank sends in a training step, on paper."""


def bytes_sent_per_step(
    strategy: str,
    world_size: int,
    micro_batches: int,
    block_bytes: float,
    other_bytes: float,
    gradient_bytes: float,
) -> float:
    """Return what one rank sends with ring collectives. It receives as much.

    `micro_batches` counts one rank's. The sizes are of the unsharded model, in the dtypes that are
    exchanged: its blocks' weights, its other weights, and the gradients of the trained ones.
    """
    share = (world_size - 1) / world_size
    if strategy != "fsdp":
        return 2 * share * gradient_bytes  # An all-reduce is a reduce-scatter and an all-gather.
    # Each block is gathered again for the backward pass. Recomputing it needs no third gather.
    return micro_batches * share * (2 * block_bytes + other_bytes + gradient_bytes)
