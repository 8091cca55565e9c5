import pytest
import torch

from finetune.models import storage
from finetune.models.load import load_model
from tests.models.small import small_model
from tests.support import load_stock, tiny_model


def last_names(paths):
    return {path.removesuffix(".weight").rpartition(".")[2] for path in paths}


def test_experts_are_stored_in_half_precision_and_routers_and_biases_are_not():
    model = small_model("gpt_oss")
    storage.cast_weights(model, torch.bfloat16)
    halves = (name for name, w in model.named_parameters() if w.dtype == torch.bfloat16)
    assert last_names(halves) == {
        *("embed_tokens", "lm_head", "gate_up_proj", "down_proj"),
        *("q_proj", "k_proj", "v_proj", "o_proj"),
    }


def test_a_scaled_embedding_in_bf16_gives_what_the_fp32_model_does():
    small_model("gemma3_text").bfloat16().save_pretrained("model")
    model, ids = load_model("model", torch.bfloat16), torch.arange(20)[None]
    embedding, seen = model.get_input_embeddings(), []
    embedding.register_forward_hook(lambda _, __, rows: seen.append(rows))
    storage.look_up_in_fp32(model)
    storage.look_up_in_fp32(model)
    embedding(ids).sum().backward()
    assert embedding.weight.dtype == torch.bfloat16
    assert torch.equal(*seen, load_stock("model").cpu().get_input_embeddings()(ids))
    has_gradient = embedding.weight.grad[:20].any(1)
    assert torch.equal(has_gradient, ids[0] != embedding.padding_idx)


def test_an_embedding_that_does_more_than_scale_is_no_look_up():
    class Shifted(torch.nn.Embedding):
        embed_scale = 2.0

        def forward(self, ids):
            return super().forward(ids) * self.embed_scale + 1

    assert not storage.is_look_up(Shifted(8, 4))


@pytest.mark.parametrize(("family", "left_out"), [("qwen3_5_text", set()), ("mamba", {"dt_proj"})])
def test_only_layers_that_the_model_does_not_call_stay_unadapted(family, left_out):
    model = small_model(family)
    linears = {
        path: m for path, m in model.base_model.named_modules() if type(m) is torch.nn.Linear
    }
    assert last_names(linears) - last_names(storage.block_linears(model)) == left_out
    matrices = storage.storable(model)
    assert last_names(p for p, m in linears.items() if m.weight not in matrices) == left_out


def test_finding_those_layers_draws_no_random_numbers():
    model, state = tiny_model("mamba", state_size=5), torch.get_rng_state()
    storage.block_linears(model)
    assert torch.equal(torch.get_rng_state(), state)
