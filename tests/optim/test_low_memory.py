import pytest
import torch
from torch import nn

from finetune.ops.kernels.adamw import _decode
from finetune.optim import low_memory
from finetune.optim.adamw import make_adamw
from tests.support import DEVICE, make_config, relative_error

BF16 = {"train.weight_dtype": "bf16"}
EIGHT_BIT = {"train.optimizer_state": "8bit"}
OFFLOAD = {"memory.offload": "optimizer"}


def descend(keys, steps=60, columns=256, decades=0):
    """Return how far a matrix and a vector move under seeded gradients, and the optimizer.

    The gradients' magnitudes differ by a factor of up to 10**decades from column to column.
    """
    required = {"model.name": "m", "data.train": "d", "train.lr": 1e-3, "train.compile": False}
    config = make_config(required | {"train.weight_decay": 0.1} | keys)
    random = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=random).bfloat16().float().to(DEVICE)

    starts = [randn(40, columns) / 32, randn(columns)]
    dtype = torch.bfloat16 if config.trains_in_bf16 else torch.float32
    weights = nn.ParameterList([starts[0].to(dtype, copy=True), starts[1].clone()])
    optimizer = make_adamw(weights, config)
    means = [randn(*weight.shape) for weight in weights]
    magnitudes = torch.logspace(0, -decades, columns, device=DEVICE)
    for _ in range(steps):
        for weight, mean in zip(weights, means, strict=True):
            weight.grad = ((mean + randn(*weight.shape)) * magnitudes).bfloat16().to(weight.dtype)
        optimizer.step()
    return [w.detach().float() - start for w, start in zip(weights, starts, strict=True)], optimizer


@pytest.mark.parametrize("columns", [256, 24])
@pytest.mark.parametrize(
    "keys", [BF16, EIGHT_BIT, BF16 | EIGHT_BIT, {"train.optimizer_state": "bf16"}]
)
def test_weights_move_as_under_fp32_adamw(keys, columns):
    moved, expected = (descend(k, columns=columns, decades=3)[0] for k in (keys, {}))
    # One step of the 8-bit second moment changes a weight's update by 4.4%.
    assert relative_error(moved[0], expected[0]) < (0.088 if "8bit" in keys.values() else 0.03)
    assert (moved[0] * expected[0]).sum() / expected[0].square().sum() == pytest.approx(1, abs=0.02)
    assert torch.equal(moved[1], expected[1])


def test_bf16_weights_keep_updates_that_rounding_to_nearest_would_lose():
    (moved, _), (expected, _) = (descend(k | {"train.lr": 1e-6}, 300)[0] for k in (BF16, {}))
    assert (moved * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("keys", [BF16, EIGHT_BIT])
def test_the_second_moment_decays_by_a_thousandth_a_step(keys):
    (_, _), optimizer = descend(keys, steps=5)
    weight = optimizer.param_groups[0]["params"][0]
    state = optimizer.state[weight]

    def second_moment():
        if "exp_avg_sq_scales" not in state:
            return state["exp_avg_sq"].float().clone()
        return 2 ** (-state["exp_avg_sq"].float() / 8) * state["exp_avg_sq_scales"]

    before = second_moment()
    weight.grad.zero_()
    weight.grad[:, 0] = 10  # This keeps each block's scale from decaying.
    for _ in range(300):
        optimizer.step()
    assert (second_moment() / before)[:, 1:].median().item() == pytest.approx(0.999**300, rel=0.05)


def test_a_gradient_far_under_its_neighbours_never_makes_a_large_step():
    (moved, _), _ = descend(EIGHT_BIT | {"train.weight_decay": 0}, decades=12)
    assert moved.abs().max() < 2 * 60 * 1e-3


@pytest.mark.parametrize("keys", [{}, BF16 | EIGHT_BIT])
def test_offloading_and_the_size_of_a_chunk_change_no_bit(keys, monkeypatch):
    expected, _ = descend(keys, steps=5)
    for name in ("CPU_CHUNK", "GPU_CHUNK"):
        monkeypatch.setattr(low_memory, name, 3 * 256)
    moved, optimizer = descend(keys | OFFLOAD, steps=5)
    assert all(map(torch.equal, moved, expected))
    moment = optimizer.state[optimizer.param_groups[0]["params"][0]]["exp_avg"]
    assert (moment.device.type, moment.is_pinned()) == ("cpu", DEVICE.type == "cuda")


def test_the_codes_in_stored_checkpoints_keep_their_meaning():
    codes = torch.tensor([[-127, 0, 64]], dtype=torch.int8), torch.tensor([[0, 8, 255]]).byte()
    first, second = _decode([*codes, torch.tensor([[2.0]]), torch.tensor([[4.0]])])
    assert first[0].tolist() == pytest.approx([-2, 0, 0.255953], rel=1e-5)
    assert second[0].tolist() == pytest.approx([4, 2, 1.015615e-9], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [BF16, BF16 | EIGHT_BIT, EIGHT_BIT | OFFLOAD])
def test_the_compiled_update_matches_the_eager_one(keys):
    compiled, eager = (descend(keys | {"train.compile": c}, decades=3)[0] for c in ("auto", False))
    assert relative_error(compiled[0], eager[0]) < 0.005
