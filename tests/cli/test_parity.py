"""`finetune parity` on real Pythia, with real faults planted in the fast path."""

import json
from pathlib import Path

import pytest
import torch

from finetune.models.decoder import FusedBlock, FusedCausalLM
from finetune.models.lm_head import FullLogitsLMHead
from finetune.ops.attention.pytorch import EagerAttention, SdpaAttention
from finetune.ops.kernels import cross_entropy
from finetune.training.step import StepRunner
from tests.support import PYTHIA, SAMPLE

SHORT = "data.max_length=128", "--tokens=1"  # one short row


@pytest.fixture
def audit(cli):
    def run(*arguments):
        status, out, _ = cli("parity", f"model.name={PYTHIA}", "--tokens=100", "--json", *arguments)
        return status, json.loads(out)

    return run


def flip_gradient(tensor):
    return 2 * tensor.detach() - tensor


def on_apply_kernels(patch, spoil):
    """Plant a fault after attention autotuning, which would otherwise catch it first."""
    apply_kernels = FusedCausalLM.apply_kernels

    def spoil_and_apply(self, kernels):
        spoil(self.model.gpt_neox, kernels.backend)
        return apply_kernels(self, kernels)

    patch.setattr(FusedCausalLM, "apply_kernels", spoil_and_apply)


def leak_between_examples(patch):
    on_apply_kernels(
        patch, lambda *_: patch.setattr(SdpaAttention, "layout", lambda self, positions: None)
    )


def wrong_rope_theta(patch):
    def spoil(decoder, _):
        rope = decoder.rotary_emb
        rope.inv_freq = rope.original_inv_freq.sqrt()  # theta 100, not 10,000

    on_apply_kernels(patch, spoil)


def wrong_attention_backward(patch):
    attend = SdpaAttention.attend

    def wrong(self, query, key, *rest):
        return attend(self, query, flip_gradient(key), *rest)

    on_apply_kernels(patch, lambda *_: patch.setattr(SdpaAttention, "attend", wrong))


def wrong_loss_backward(patch):
    product = cross_entropy.fp32_product
    patch.setattr(cross_entropy, "fp32_product", lambda *operands: product(*operands) / 2)


def no_centring(patch):
    patch.setattr("finetune.training.inspection.centre", lambda *_: "skipped")


def test_the_fast_path_passes_where_stock_half_precision_fails(audit, tmp_path):
    status, report = audit("train.precision=bf16", "--tokens=500")
    assert (status, report["passed"], report["trials"]) == (0, True, [])
    assert report["tokens"] >= 500
    assert report["loss_delta"] == report["loss"] - report["reference_loss"]
    assert abs(report["loss_delta"]) <= 0.005
    assert report["grad_cosine"] >= 0.99 and abs(report["grad_norm_ratio"] - 1) < 0.02
    assert not report["stock"]["passed"]
    assert report["stock"]["grad_cosine"] < 0.9
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("plant", "culprit", "forward_is_right"),
    [
        (leak_between_examples, "packing", False),
        (wrong_rope_theta, "rotary", False),
        (wrong_attention_backward, "attention", True),
        (wrong_loss_backward, "loss", True),
    ],
)
def test_a_planted_fault_is_caught_and_named(
    audit, monkeypatch, plant, culprit, forward_is_right, precision
):
    plant(monkeypatch)
    keys = () if plant is leak_between_examples else SHORT  # A leak needs a row of several.
    status, report = audit(f"train.precision={precision}", *keys)
    assert (status, report["passed"], report["culprits"]) == (3, False, [culprit])
    assert (abs(report["loss_delta"]) <= 0.01) == forward_is_right
    assert [trial["swapped"] for trial in report["trials"] if trial["passed"]] == [[culprit]]


def test_lost_bits_are_attributed_to_precision(audit):
    Path("text.txt").write_text(SAMPLE.read_text()[:900])
    bf16_blocks = "train.precision=bf16", "train.block_precision=bf16"
    status, report = audit("model.name=EleutherAI/pythia-70m", "data.train=text.txt", *bf16_blocks)
    assert (status, report["culprits"]) == (3, ["precision"])


@pytest.mark.usefixtures("no_kernels")
def test_a_fault_in_compiled_code_alone_is_attributed_to_the_compiler(cli, monkeypatch):
    forward = FusedBlock.forward

    def miscompiled(self, hidden, *rest):
        return forward(
            self, flip_gradient(hidden) if torch.compiler.is_compiling() else hidden, *rest
        )

    monkeypatch.setattr(FusedBlock, "forward", miscompiled)
    status, out, _ = cli("parity", "train.compile=true", "--tokens=100")
    assert status == 3
    assert "Culprit: compile. Set train.compile=false." in out


def test_two_faults_at_once_are_both_named(audit, monkeypatch):
    wrong_rope_theta(monkeypatch)
    wrong_loss_backward(monkeypatch)
    assert audit(*SHORT)[1]["culprits"] == ["rotary", "loss"]


def test_a_swap_that_does_not_fit_is_left_out_and_eager_attention_runs_in_chunks(
    audit, monkeypatch
):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    wrong_attention_backward(monkeypatch)
    monkeypatch.setattr("finetune.ops.attention.backends.TINY_BYTES", 0)
    monkeypatch.setattr(EagerAttention, "layout", run_out_of_memory)
    monkeypatch.setattr(FullLogitsLMHead, "cross_entropy", run_out_of_memory)
    report = audit("attention.backend=sdpa", *SHORT)[1]
    assert report["culprits"] == ["attention"]
    assert ["loss"] not in [trial["swapped"] for trial in report["trials"]]


def test_a_fault_in_no_swappable_part_names_its_layer_and_no_culprit(cli, monkeypatch):
    def spoil(decoder, _):
        spoiled.extend(decoder.layers[1].parameters())

    def drop_gradients(self, *arguments):
        loss = accumulate(self, *arguments)
        torch._foreach_zero_([weight.grad for weight in spoiled])
        return loss

    spoiled, accumulate = [], StepRunner._accumulate
    monkeypatch.setattr(StepRunner, "_accumulate", drop_gradients)
    on_apply_kernels(monkeypatch, spoil)
    status, out, _ = cli("parity", "--tokens=100")
    assert status == 3
    assert "Worst layer: gpt_neox.layers.1. No swap clears it" in out


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "plant", "culprit"),
    [
        ("xformers", wrong_rope_theta, "rotary"),
        ("flex", wrong_loss_backward, "loss"),
        ("cudnn", no_centring, "precision"),
    ],
)
def test_the_culprit_is_found_on_the_compiled_gpu_path(audit, monkeypatch, backend, plant, culprit):
    plant(monkeypatch)
    blocks = "bf16" if plant is no_centring else "auto"
    keys = "train.precision=auto", "train.compile=auto", f"train.block_precision={blocks}"
    status, report = audit(f"attention.backend={backend}", *keys)
    assert (status, report["culprits"]) == (3, [culprit])
