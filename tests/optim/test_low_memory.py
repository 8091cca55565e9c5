import pytest
import torch
from torch import nn

from finetune.ops.kernels.adamw import _decode
from finetune.optim import low_memory
from finetune.optim.adamw import make_adamw
from tests.support import DEVICE, make_config, relative_error

BF16 = {"train.weight_dtype": "bf16"}
EIGHT = {"train.optimizer_state": "8bit"}
OFFLOAD = {"memory.offload": "optimizer"}


def descend(keys, steps=60, columns=256, spread=0):
    """How far a matrix and a vector move on fixed gradients, and the optimizer.

    The gradients' sizes differ by up to 10**spread from column to column.
    """
    usual = {"model.name": "m", "data.train": "d", "train.lr": 1e-3, "train.compile": False}
    config = make_config(usual | {"train.weight_decay": 0.1} | keys)
    random = torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.randn(shape, generator=random).bfloat16().float().to(DEVICE)

    starts = [drawn(40, columns) / 32, drawn(columns)]
    dtype = torch.bfloat16 if config.trains_in_bf16 else torch.float32
    weights = nn.ParameterList([starts[0].to(dtype, copy=True), starts[1].clone()])
    optimizer = make_adamw(weights, config)
    trends = [drawn(*weight.shape) for weight in weights]
    sizes = torch.logspace(0, -spread, columns, device=DEVICE)
    for _ in range(steps):
        for weight, trend in zip(weights, trends, strict=True):
            weight.grad = ((trend + drawn(*weight.shape)) * sizes).bfloat16().to(weight.dtype)
        optimizer.step()
    return [w.detach().float() - start for w, start in zip(weights, starts, strict=True)], optimizer


@pytest.mark.parametrize("columns", [256, 24])
@pytest.mark.parametrize("keys", [BF16, EIGHT, BF16 | EIGHT, {"train.optimizer_state": "bf16"}])
def test_weights_move_as_under_fp32_adamw(keys, columns):
    moved, expected = (descend(k, columns=columns, spread=3)[0] for k in (keys, {}))
    # One 8-bit code is 4.4% of a weight's rate.
    assert relative_error(moved[0], expected[0]) < (0.088 if "8bit" in keys.values() else 0.03)
    assert (moved[0] * expected[0]).sum() / expected[0].square().sum() == pytest.approx(1, abs=0.02)
    assert torch.equal(moved[1], expected[1])


def test_bf16_weights_keep_updates_that_the_nearest_value_would_swallow():
    (moved, _), (expected, _) = (descend(k | {"train.lr": 1e-6}, 300)[0] for k in (BF16, {}))
    assert (moved * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("keys", [BF16, EIGHT])
def test_the_second_moment_decays_by_a_thousandth_a_step(keys):
    (_, _), optimizer = descend(keys, steps=5)
    weight = optimizer.param_groups[0]["params"][0]
    state = optimizer.state[weight]

    def second():
        if "exp_avg_sq_scales" not in state:
            return state["exp_avg_sq"].float().clone()
        return 2 ** (-state["exp_avg_sq"].float() / 8) * state["exp_avg_sq_scales"]

    before = second()
    weight.grad.zero_()
    weight.grad[:, 0] = 10  # holds each block's scale up
    for _ in range(300):
        optimizer.step()
    assert (second() / before)[:, 1:].median().item() == pytest.approx(0.999**300, rel=0.05)


def test_a_gradient_far_under_its_neighbours_never_makes_a_large_step():
    (moved, _), _ = descend(EIGHT | {"train.weight_decay": 0}, spread=12)
    assert moved.abs().max() < 2 * 60 * 1e-3


@pytest.mark.parametrize("keys", [{}, BF16 | EIGHT])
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
@pytest.mark.parametrize("keys", [BF16, BF16 | EIGHT, EIGHT | OFFLOAD])
def test_the_compiled_update_is_the_plain_one(keys):
    compiled, plain = (descend(keys | {"train.compile": c}, spread=3)[0] for c in ("auto", False))
    assert relative_error(compiled[0], plain[0]) < 0.005
