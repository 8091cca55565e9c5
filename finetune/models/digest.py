"""What a model is, by the values of its weights."""

from concurrent.futures import ThreadPoolExecutor

from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

DIGESTERS = 8  # each may hold a matrix in fp32


def digest_weights(model: nn.Module) -> str:
    """Whatever dtype they were loaded in. Runs store it, so it must stay as it is."""

    def one(weight: Tensor) -> str:
        return xxh3_128_hexdigest(weight.detach().float().contiguous().numpy().data)

    with ThreadPoolExecutor(DIGESTERS) as pool:
        return xxh3_128_hexdigest("".join(sorted(pool.map(one, model.parameters()))).encode())
