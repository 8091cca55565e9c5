import json
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from finetune.cli.answerer import StoredAnswerer
from finetune.evaluate.answers import Decoding
from finetune.models import storage
from finetune.models.load import digest_weights, empty_model, load_hf_config, load_model
from tests.models.small import small_model
from tests.support import (
    DEVICE,
    load_adapted,
    load_stock,
    make_trainer,
    read_metrics,
    relative_error,
    save_model,
    series,
    stock_loss,
)

SKIPPED = "model.layers.0.self_attn.k_proj"


def publish(family, format, tokenizer, **options):
    """Save a 4-bit checkpoint as "published", and its library's dequantization as "plain"."""
    save_model(small_model(family), tokenizer, "plain")
    shutil.copytree("plain", "published")
    plain, published = load_file("plain/model.safetensors"), {}
    for key, weight in plain.items():
        if format == "mxfp4" and weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            published |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            plain[key] = convert_moe_packed_tensors(blocks, scales).float().cpu()
        elif format != "mxfp4" and key.endswith("_proj.weight") and SKIPPED not in key:
            published[key], state = quantize_4bit(weight, quant_type=format, **options)
            published |= {f"{key}.{k}": v.clone() for k, v in state.as_dict(packed=True).items()}
            state.shape = 1, weight.numel()  # Its CPU kernel misreads blocks that span rows.
            plain[key] = dequantize_4bit(published[key], state).view(weight.shape)
        else:
            published[key] = weight
    save_file(plain, "plain/model.safetensors", {"format": "pt"})
    save_file(published, "published/model.safetensors", {"format": "pt"})
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    if format != "mxfp4":
        settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
        settings |= {"bnb_4bit_quant_type": format, "llm_int8_skip_modules": ["lm_head", SKIPPED]}
    config = json.loads(Path("plain/config.json").read_text()) | {"quantization_config": settings}
    Path("published/config.json").write_text(json.dumps(config))


def assert_same_matrices(model, stock):
    for path, module in stock.named_modules():
        for name in storage.matrix_names(module):
            ours, theirs = (
                storage.stored_matrix(m, name) for m in (model.get_submodule(path), module)
            )
            torch.testing.assert_close(ours.decoded().cpu(), theirs.values.cpu(), rtol=3e-7, atol=0)


def four_bit_keys(model):
    return {key for key, weight in model.named_parameters() if weight.shape[1:] == (1,)}


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("qwen3_moe", "nf4", {"compress_statistics": True}),
        ("qwen3_moe", "fp4", {"blocksize": 128, "quant_storage": torch.bfloat16}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_a_4_bit_checkpoint_keeps_its_values_and_its_4_bits(family, format, options, tokenizer):
    publish(family, format, tokenizer, **options)
    model, planned = load_model("published"), empty_model(load_hf_config("published"))
    storage.quantize(model, DEVICE, keep_originals=True)
    assert_same_matrices(model, load_stock("plain"))
    assert model.model.layers[1].mlp.experts.quantized["gate_up_proj"].format == format
    assert f"{SKIPPED}.weight" not in four_bit_keys(model)
    assert not storage.original_bytes(model)

    storage.quantize(planned, DEVICE, keep_originals=True)  # as the ranks without weights do
    shapes = [[(k, w.shape, w.dtype) for k, w in m.named_parameters()] for m in (model, planned)]
    assert shapes[0] == shapes[1]


def test_what_transformers_saved_in_4_bits_loads_and_nf4_quantizes_the_experts_it_left(tokenizer):
    save_model(small_model("mixtral"), tokenizer, "plain")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    stock = AutoModelForCausalLM.from_pretrained("plain", quantization_config=settings)
    stock.save_pretrained("published")
    model = load_model("published")
    storage.quantize(model, DEVICE, keep_originals=False)
    assert_same_matrices(model, stock.dequantize(torch.float32))
    assert len(four_bit_keys(model)) == 8

    model = load_model("published", quantization="nf4")
    storage.quantize(model, DEVICE, keep_originals=False)
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.quantized["weight"].format == "fp4"
    assert layer.mlp.experts.quantized["down_proj"].format == "nf4"


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gpt2"])
def test_a_streamed_model_is_the_one_that_is_loaded_whole(family):
    small_model(family).bfloat16().save_pretrained("model", max_shard_size="100KB")
    whole, streamed = (load_model("model", torch.bfloat16, q) for q in ("none", "nf4"))
    held = (getattr(*slot).untyped_storage().nbytes() for slot in storage.quantizable(streamed))
    assert set(held) == {2}
    assert digest_weights(streamed) == digest_weights(whole)
    assert streamed.config.to_dict() == whole.config.to_dict()
    assert streamed.generation_config == whole.generation_config

    shutil.rmtree("model")
    for model in (whole, streamed):
        storage.quantize(model, DEVICE, keep_originals=True)
    torch.testing.assert_close(streamed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_lacks_an_expert_is_refused(cli, tokenizer):
    publish("qwen3_moe", "nf4", tokenizer)
    tensors = load_file("published/model.safetensors")
    kept = {k: v.clone() for k, v in tensors.items() if "1.mlp.experts.7.down" not in k}
    save_file(kept, "published/model.safetensors")
    status, _, err = cli("train", "model.name=published", "lora.rank=2")
    assert status == 2 and "model.layers.1.mlp.experts.down_proj is [11, 64, 32]" in err


def test_a_layer_that_was_published_in_4_bits_cannot_be_trained_in_full(cli, tokenizer):
    publish("llama", "nf4", tokenizer)
    status, _, err = cli("train", "model.name=published", "lora.rank=2", "lora.also_train=[mlp]")
    assert status == 2 and "has model.layers.0.mlp in 4 bits" in err


def test_the_cost_of_quantizing_experts_is_measured_against_the_checkpoint(base, tokenizer):
    keys = {"model.name": save_model(small_model("qwen3_moe"), tokenizer, "plain"), "lora.rank": 2}
    trainer = make_trainer(base | keys | {"model.quantization": "nf4"})
    rows = trainer.sampler.rows(1)[:1]
    result = trainer.checker.check(rows)
    expected = result.reference_loss - stock_loss(load_stock("plain"), rows).item()
    assert abs(expected) > 1e-3
    assert result.quantization_loss_delta == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "format", "keys"),
    [
        ("gpt_oss", "mxfp4", ["attention.backend=eager", "lora.targets=[q_proj, experts]"]),
        ("llama", "nf4", ["lora.also_train=[norm]", "eval.prompts=[a]", "eval.max_new_tokens=2"]),
    ],
)
def test_a_run_on_a_4_bit_checkpoint_generates_merges_and_loads_in_peft(
    cli, command, tokenizer, family, format, keys
):
    from peft import PeftModel

    publish(family, format, tokenizer)
    keys = [*keys, "lora.rank=2", "train.steps=2", "train.batch_size=1", "train.lr=1e-2"]
    status, out, err = cli("train", "model.name=published", *keys, "--json")
    assert status == 0, err
    assert format in json.loads(out)["choices"]["storage"]
    assert not series(read_metrics(), "parity/quantization_loss_delta")

    assert command("export", "run", "--merge", "--to", "merged")[0] == 0
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    ids = torch.tensor([tokenizer("two red")["input_ids"]], device=DEVICE)
    expected = load_adapted("plain", "run/model")(ids).logits
    assert relative_error(load_stock("merged")(ids).logits, expected) < 1e-5
    assert relative_error(load_stock("plain")(ids).logits, expected) > 0.01

    def answer(source):
        options = "--prompt", "two red", "--max-new-tokens", 4, "--json"
        return json.loads(command("generate", source, *options)[1])["answer"]

    assert answer("run") == answer("merged")
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if format == "mxfp4" else {}
    stock = AutoModelForCausalLM.from_pretrained("published", dtype=torch.float32, **options)
    adapted = PeftModel.from_pretrained(stock, "run/model").to(DEVICE)
    assert relative_error(adapted(ids).logits, expected) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "nf4"), ("gpt_oss", "mxfp4")])
def test_4_bit_experts_generate_in_cuda_graphs(tokenizer, family, format):
    publish(family, format, tokenizer)
    model, stock = StoredAnswerer(Path("published"), None, "fp16"), load_stock("plain")
    for prompts in ([[5, 6, 7]], [[5 + row, 6, 7] for row in range(8)]):
        generator = model._ready(prompts)
        answers = torch.tensor(generator.generate(prompts, Decoding(40), ()), device=DEVICE)
        logits = stock(torch.cat([answers.new_tensor(prompts), answers], 1)).logits[:, 2:-1]
        gaps = logits.amax(-1) - logits.gather(-1, answers[..., None])[..., 0]
        assert gaps.mean() < 0.005
    assert generator.cached.uses_graphs
