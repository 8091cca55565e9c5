"""The fast path of models that have no spec."""

import pytest
import torch
from transformers.models.cohere.modeling_cohere import CohereForCausalLM
from transformers.models.olmo2 import modeling_olmo2

from finetune.models.generic import GenericCausalLM
from finetune.models.survey import survey_architecture
from finetune.ops.kernels.cross_entropy import LogitTransform
from finetune.utils.errors import InputError, RunError
from tests.support import assert_matches_stock, load_stock, make_trainer, save_model, tiny_model

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},  # absolute positions
    "olmo2": GROUPED,
    "phi": GROUPED,  # an lm_head with a bias
    "granite": GROUPED | {"logits_scaling": 3.0, "attention_multiplier": 0.3},
    "cohere2": GROUPED  # a window that only its mask shows
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "vaultgemma": GROUPED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "deepseek_v3": LATENT
    | EXPERTS
    | {"num_key_value_heads": 2, "v_head_dim": 8, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 16},
    "llama4_text": GROUPED  # experts of its own kind, and a linear layer's output changed in place
    | {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32, "pad_token_id": None},
}


@pytest.fixture
def keys_for(base, tokenizer, tmp_path):
    def keys(model_type, **changes):
        model = tiny_model(model_type, **FAMILIES.get(model_type, {}) | changes)
        folder = save_model(model, tokenizer, tmp_path / "model")
        return base | {"model.name": folder, "attention.backend": ["sdpa", "eager"]}

    return keys


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_without_a_spec_gets_the_fast_path(keys_for, model_type):
    keys = {"memory.checkpointing": 1, "parity.tokens": 1}
    trainer = assert_matches_stock(keys_for(model_type) | keys)
    assert trainer.runner.shape.packed and trainer.plan.fast_path and not trainer.plan.left_out
    assert trainer.plan.kernels.startswith("the model's own blocks")


@pytest.mark.parametrize(
    "model_type",
    [
        "falcon",  # a subclass of nn.Linear
        "gpt_neox_japanese",  # blocks without transformers' base class
        "mamba",  # a matrix that is used without its layer, and one that PEFT refuses
    ],
)
def test_an_unusual_family_gets_qlora_and_recomputing(keys_for, model_type):
    keys = {"lora.rank": 2, "model.quantization": "nf4", "memory.checkpointing": 2}
    trainer = make_trainer(keys_for(model_type) | keys | {"parity.tokens": 1})
    assert trainer.checker.reference.is_quantized
    assert trainer.checker.check(trainer.sampler.rows(1)[:1]).worst_layer_error < 1e-4


def test_near_ties_between_groups_of_experts_are_followed(keys_for):
    keys = keys_for("deepseek_v3", n_routed_experts=32, n_group=8, topk_group=2)
    trainer = make_trainer(keys | {"train.precision": "bf16", "parity.tokens": 1})
    parity = trainer.checker.check(trainer.sampler.rows(1))
    assert parity.routing_errors == 0 and not parity.faults(trainer.config.limits)


def test_the_survey_of_a_large_model_needs_no_weights():
    config = tiny_model("granite", logits_scaling=8.0).config
    config.update({"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 8})
    config.update({"num_attention_heads": 64, "num_key_value_heads": 8})
    found = survey_architecture(config, fast_path=True)
    assert found.packs and found.logit_transform == LogitTransform(scale=0.125)
    assert [layer[:3] for layer in found.attention.values()] == 8 * [(64, 8, 128)]


def test_a_head_that_is_no_scale_or_cap_keeps_its_whole_logits(keys_for, monkeypatch, caplog):
    def forward(self, input_ids, labels=None, position_ids=None, use_cache=False):
        output = self.model(input_ids, position_ids=position_ids, use_cache=False)
        output.logits = torch.asinh(self.lm_head(output.last_hidden_state))
        if labels is not None:
            output.loss = self.loss_function(output.logits, labels, self.vocab_size)
        return output

    monkeypatch.setattr(CohereForCausalLM, "forward", forward)
    plan = assert_matches_stock(keys_for("cohere")).plan
    assert (plan.fast_path, list(plan.left_out)) == (False, ["chunked loss"])
    assert "runs without chunked loss: its logits are" in caplog.text


def test_attention_that_computes_something_else_is_left_to_the_model(keys_for, monkeypatch):
    eager = modeling_olmo2.eager_attention_forward

    def sharper(module, query, *args, **kwargs):
        return eager(module, 2 * query, *args, **kwargs)

    monkeypatch.setattr(modeling_olmo2, "eager_attention_forward", sharper)
    plan = assert_matches_stock(keys_for("olmo2") | {"attention.backend": "eager"}).plan
    assert not plan.fast_path and "move its logits" in plan.left_out["attention backends"]


def test_attention_in_chunks_is_left_to_the_model_if_an_example_is_longer(keys_for):
    keys = keys_for("llama4_text", attention_chunk_size=16) | {"data.packing": False}
    assert "chunks of 16" in assert_matches_stock(keys).plan.left_out["attention backends"]


def attends_across_examples(model):
    positions = torch.tensor([[0, 1, 2, 0, 1]], device=model.device)
    one, other = (
        model(torch.tensor([ids], device=model.device), position_ids=positions, use_cache=False)
        for ids in ([7, 8, 9, 5, 6], [10, 11, 12, 5, 6])
    )
    return not torch.allclose(one.logits[0, 3:], other.logits[0, 3:], atol=1e-4)


@pytest.mark.parametrize("model_type", ["bloom", "falcon"])
def test_a_model_that_cannot_keep_examples_apart_is_not_packed(keys_for, model_type, caplog):
    """Falcon keeps them apart in later versions of transformers, and is then packed."""
    keys = keys_for(model_type)
    leaks = model_type == "bloom" or attends_across_examples(load_stock(keys["model.name"]))
    trainer = assert_matches_stock(keys)
    assert trainer.runner.shape.packed == (trainer.plan.fast_path or not leaks)
    turned_off = f"data.packing: turned off, as a {model_type} model" in caplog.text
    assert turned_off != trainer.runner.shape.packed
    assert trainer.plan.kernels.endswith("chunked loss")


def test_a_leak_that_only_the_real_weights_show_stops_the_run(keys_for, monkeypatch):
    monkeypatch.setattr("finetune.training.inputs.packs", lambda *_: True)
    with pytest.raises(InputError, match=r"Set data\.packing=false"):
        make_trainer(keys_for("bloom"))


def test_a_model_that_sees_later_tokens_is_refused_before_its_weights_load(keys_for, cli):
    folder = keys_for("gemma3_text", head_dim=16, **GROUPED, use_bidirectional_attention=True)
    (folder["model.name"] / "model.safetensors").unlink()
    status, _, err = cli("train", f"model.name={folder['model.name']}")
    assert status == 2 and "causal" in err


def spoil(monkeypatch, action):
    """Pass the hidden states of every micro-batch through `action(kernels, hidden)`."""
    hidden_states = GenericCausalLM.hidden_states
    monkeypatch.setattr(
        GenericCausalLM,
        "hidden_states",
        lambda model, batch: action(model.kernels, hidden_states(model, batch)),
    )


def raise_if_compiled(kernels, hidden):
    if kernels.compiled:
        raise NotImplementedError("no such kernel")
    return hidden


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Have `auto` choose bf16 and compiling, and let the compiler do nothing."""
    compiled = property(lambda planner: planner.config.train.compile is not False)
    monkeypatch.setattr("finetune.memory.planner.Planner.compiled", compiled)
    monkeypatch.setattr("finetune.memory.fit.resolve_precision", lambda *_: "bf16")
    with torch.compiler.set_stance("force_eager"):
        yield {"train.compile": "auto", "train.precision": "auto", "parity.tokens": 1}


@pytest.mark.pinned_only
def test_compiling_is_left_out_if_it_fails(keys_for, monkeypatch, as_on_a_gpu, caplog):
    spoil(monkeypatch, raise_if_compiled)
    plan = make_trainer(keys_for("olmo2") | as_on_a_gpu).plan
    assert (plan.compiled, plan.precision, plan.fast_path) == (False, "bf16", True)
    assert "runs without compiling: NotImplementedError: no such kernel" in caplog.text


@pytest.mark.parametrize("keys", [{}, {"distributed.strategy": "ddp"}])
@pytest.mark.pinned_only
def test_half_precision_is_left_out_if_it_misses_parity(keys_for, monkeypatch, as_on_a_gpu, keys):
    spoil(monkeypatch, lambda kernels, hidden: hidden * (1 + (kernels.dtype != torch.float32)))
    plan = make_trainer(keys_for("olmo2") | as_on_a_gpu | keys).plan
    assert (plan.compiled, plan.precision, plan.block_precision) == (True, "fp32", "fp32")
    assert "the loss is off" in plan.left_out["half precision"]


@pytest.mark.pinned_only
def test_what_the_user_named_is_never_left_out(keys_for, monkeypatch, as_on_a_gpu):
    spoil(monkeypatch, raise_if_compiled)
    with pytest.raises(RunError, match=r"no such kernel.*train\.compile"):
        make_trainer(keys_for("olmo2") | as_on_a_gpu | {"train.compile": True})


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gpt2", "deepseek_v3"])
def test_the_blocks_compile_on_a_gpu(keys_for, model_type):
    fast = {"train.precision": "bf16", "train.compile": "auto", "attention.backend": "flash"}
    trainer = make_trainer(keys_for(model_type) | fast)
    assert trainer.plan.compiled and trainer.plan.fast_path and not trainer.plan.left_out
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    assert trainer.history.failed_checks == 0
