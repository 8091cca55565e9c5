"""The blocks' backend avoids the kernels in which Inductor loads what it has just stored."""

import re

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering

from finetune.models.compiler import inductor
from finetune.ops.kernels import rope
from tests.support import DEVICE, relative_error

LAYOUT = rope.QKVLayout(4, 1, 256, 256, False, False)  # Gemma 3's


def gradient(backend, tokens):
    """Return the gradient of the queries' norm and RoPE, compiled if there is a backend."""

    def function(query, weight, cos, sin):
        normed = torch.rms_norm(query.float(), weight.shape, 1 + weight)
        return rope.rotate(normed, cos, sin, LAYOUT).to(query.dtype)

    torch.manual_seed(0)
    query = LAYOUT.views(torch.randn(1, tokens, 1536, device=DEVICE).bfloat16())[0]
    grad = torch.randn(query.shape, device=DEVICE).bfloat16()
    weight, angles = torch.randn(256, device=DEVICE), torch.randn(1, tokens, 128, device=DEVICE)
    if backend:
        function = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    output = function(query.requires_grad_(), weight, angles.cos(), angles.sin())
    return torch.autograd.grad(output, query, grad)[0]


def reloading_kernels(source):
    """Return the names of the Triton kernels that load from a pointer after storing to it."""
    kernels = re.findall(r"^def (triton_\w+)\((.*?)^''', device_str", source, re.S | re.M)
    assert kernels
    return [name for name, body in kernels if re.search(r"store\((\w+) .*load\(\1 ", body, re.S)]


@pytest.fixture
def triton_sources(monkeypatch):
    """Collect the Triton source of each graph, which then runs uncompiled. That needs no GPU."""
    pytest.importorskip("triton")
    sources, compile_pass = [], compile_fx.compile_fx_inner

    class Generated(BaseException):
        pass

    def only_generate(lowering):
        sources.append(lowering.codegen()[0].value)
        raise Generated

    def run_uncompiled(graph, *args, **kwargs):
        with pytest.raises(Generated):
            compile_pass(graph, *args, **kwargs)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(GraphLowering, "compile_to_module", only_generate)
    monkeypatch.setattr(compile_fx, "compile_fx_inner", run_uncompiled)
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "")
    options = {"cpu_backend": "triton", "compile_threads": 1, "force_disable_caches": True}
    with torch._inductor.config.patch(options | {"force_pointwise_cat": True}):  # as on a GPU
        yield sources


@pytest.mark.pinned_only
def test_the_backward_pass_of_qk_norms_loads_nothing_that_it_stored(triton_sources):
    def plain(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, inner_compile=compile_fx.compile_fx_inner)

    gradient(plain, 2048)
    assert reloading_kernels(triton_sources[-1]), "this PyTorch may need no backend of ours"
    gradient(inductor, 2048)
    assert len(triton_sources) == 4
    assert not reloading_kernels(triton_sources[-1])


@pytest.mark.gpu
def test_the_compiled_gradient_of_qk_norms_is_right_on_a_long_row():
    expected = gradient(None, 36416)
    for _ in range(3):
        assert relative_error(gradient(inductor, 36416), expected) < torch.finfo(torch.bfloat16).eps
