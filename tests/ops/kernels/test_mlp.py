import pytest
import torch
from torch.nn.functional import gelu, linear, silu

from finetune.ops.kernels import mlp
from finetune.ops.kernels.epilogues import QUACK_VERSION, fastest_library
from finetune.ops.kernels.matmul import with_weight_gradients
from finetune.ops.kernels.mlp import GELU_FITS, FusedMLP
from finetune.utils.device import is_hopper
from tests.support import DEVICE, relative_error

ACTIVATIONS = {
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "swiglu": lambda x: silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}
GPU_SIZES = [(5, 8, 24), (2500, 200, 2056), (20000, 72, 136)]  # tokens, hidden, intermediate


@pytest.mark.parametrize(
    ("name", "value", "slope"), [("gelu", 3e-5, 1e-4), ("gelu_tanh", 1e-7, 1e-7)]
)
def test_the_polynomial_fit_is_within_its_stated_error(name, value, slope):
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64, requires_grad=True)
    (a, b, c), square = GELU_FITS[name], x.square().clamp(max=49)
    error = x * (x * (a + b * square + c * square**2)).sigmoid() - ACTIVATIONS[name](x)
    assert error.abs().max() < value
    assert torch.autograd.grad(error.sum(), x)[0].abs().max() < slope


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("library", "dtype", "sizes"),
    [
        ("Triton", torch.float16, [(130, 72, 136)]),
        *(
            pytest.param(library, dtype, GPU_SIZES, marks=pytest.mark.gpu)
            for library in mlp.LIBRARIES
            for dtype in (torch.bfloat16, torch.float16)
        ),
    ],
)
def test_values_and_gradients_match_an_unfused_mlp(library, dtype, sizes, activation):
    pytest.importorskip(library.lower())
    if DEVICE.type == "cuda" and not is_hopper(DEVICE):
        pytest.skip("the kernels run on Hopper")
    kernels, is_gated = FusedMLP(GELU_FITS.get(activation), library), activation == "swiglu"

    def fused(inputs, up, down, bias, up_bias=None):
        slopes, activated = kernels.up(inputs, up.detach().to(dtype), up_bias)
        slopes = with_weight_gradients(slopes, inputs, [up], in_place=False)
        outputs = kernels.down(slopes, activated, up_bias, down.detach().to(dtype), bias)
        return with_weight_gradients(outputs, activated, [down], in_place=False)

    def reference(inputs, up, down, bias, up_bias=None):
        return linear(ACTIVATIONS[activation](linear(inputs, up, up_bias)), down, bias)

    def results(function, grad, inputs, *weights):
        leaves = [inputs.clone().requires_grad_(), *(w.float().requires_grad_() for w in weights)]
        outputs = function(*leaves)
        return outputs, *torch.autograd.grad(outputs, leaves, grad.to(outputs))

    torch.manual_seed(0)
    for tokens, hidden, inner in sizes:
        shapes = [(tokens, hidden)] * 2 + [(inner * (1 + is_gated), hidden), (hidden, inner)]
        shapes += [(hidden,)] + [(inner,)] * (not is_gated)
        grad, inputs, up, down, *biases = (torch.randn(s, device=DEVICE).to(dtype) for s in shapes)
        weights = up * 2 / hidden**0.5, down / inner**0.5, *biases
        actual = results(fused, grad, inputs, *weights)
        expected = results(reference, grad, inputs.float(), *weights)
        assert max(map(relative_error, actual, expected)) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("version", "library"), [(QUACK_VERSION, "quack"), ("9.0", "Triton")])
def test_only_the_pinned_quack_is_used(version, library, tmp_path, monkeypatch, caplog):
    (folder := tmp_path / f"quack_kernels-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: quack-kernels\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with caplog.at_level("INFO", "finetune"):
        assert fastest_library.__wrapped__() == library
    assert f"fused matmuls: {library}" in caplog.text
