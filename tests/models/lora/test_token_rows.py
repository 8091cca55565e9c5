"""Training the embedding rows of untrained and new tokens under LoRA, against stock PEFT."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer, GenerationConfig

from benchmarks import answers_stop
from finetune.models.lora import rebuild_adapters, saved_weights, trained_tokens
from finetune.models.lora.token_rows import (
    MAX_HEAD_DISTANCE,
    MAX_INPUT_DISTANCE,
    relative_distances,
    require_trainable_rows,
)
from finetune.models.vocabulary import add_tokens
from finetune.training.inputs import load_inputs
from finetune.utils.errors import InputError
from tests.data.support import chat, jsonl, write
from tests.models.lora.adapters import (
    END,
    MARKERS,
    START,
    TIED,
    assert_matches_peft,
    chatml_run,
    errors_against_peft,
    load_with_peft,
    non_lora_weights,
    parse_lists,
    perturbed_trainer,
)
from tests.support import (
    PYTHIA,
    SMOL,
    assert_as_unbroken,
    load_stock,
    make_config,
    make_trainer,
    save_model,
    stock_loss,
    tiny_model,
    weights,
)


def tokens_with_trained_rows(keys):
    model = load_inputs(make_config(parse_lists(keys))).load_model()
    return [token["token"] for token in trained_tokens(model)]


@pytest.mark.pinned_only
def test_smollm2_has_learned_chatml_only_after_instruction_tuning():
    def distances(name):
        with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as file:
            matrix = file.get_tensor("model.embed_tokens.weight")
        return relative_distances(matrix, [0, 1, 2], len(matrix)).tolist()

    end_of_text, *markers = distances(SMOL)
    assert max(markers) < MAX_INPUT_DISTANCE < MAX_HEAD_DISTANCE < end_of_text
    assert min(distances(f"{SMOL}-Instruct")) > 1.5 * MAX_HEAD_DISTANCE


def test_pythia_has_learned_its_end_token_and_its_runs_of_spaces_but_not_its_padding(base):
    texts = ["a" + " " * count + "b<|endoftext|>c" for count in range(2, 25)]
    keys = base | {"model.name": PYTHIA, "lora.rank": 4, "data.eval_fraction": 0}
    for name, more, expected in (("plain", "", []), ("padded", "<|padding|>d", ["<|padding|>"])):
        data = write(f"{name}.jsonl", jsonl(*({"text": text + more} for text in texts)))
        assert tokens_with_trained_rows(keys | {"data.train": data}) == expected


@pytest.mark.parametrize(
    ("markers", "expected"), [("identical", MARKERS), ("zero", MARKERS), ("random", [])]
)
def test_rows_are_chosen_by_their_values_and_by_the_data(base, tokenizer, markers, expected):
    keys = chatml_run(tokenizer, markers=markers)
    assert tokens_with_trained_rows(base | keys) == expected
    assert tokens_with_trained_rows(base | keys | {"data.chat_template": "plain"}) == []
    assert tokens_with_trained_rows(base | keys | {"lora.rank": 0}) == []


@pytest.mark.parametrize("blank", [torch.zeros_like, lambda rows: rows.mean(0).expand_as(rows)])
def test_a_single_blank_row_is_untrained(blank):
    matrix = torch.randn(5000, 32, generator=torch.Generator().manual_seed(0)) + 2
    matrix[4500] = blank(matrix)[0]
    untrained, trained = relative_distances(matrix, [4500, 4501], len(matrix))
    assert untrained < MAX_INPUT_DISTANCE < MAX_HEAD_DISTANCE < trained


def test_rows_that_the_run_never_uses_do_not_count(base, tokenizer):
    """The start marker is never predicted, and the end token, which pads too, is never an input."""
    keys = chatml_run(tokenizer, markers="random", pad_token_id=0)
    model = load_stock("base")
    model.lm_head.weight.data[START] = model.lm_head.weight.data[-1]
    model.model.embed_tokens.weight.data[0] = 0
    model.save_pretrained("base")
    assert tokens_with_trained_rows(base | keys) == []
    assert tokens_with_trained_rows(base | keys | {"data.train_on": "all"}) == ["<|im_start|>"]


def test_a_random_model_whose_end_token_pads_trains_only_adapters(base, tokenizer):
    model = tiny_model("llama", pad_token_id=0, **TIED)
    model.lm_head.weight.data[0] = 0  # as transformers initialises it
    assert not tokens_with_trained_rows(
        base | {"model.name": save_model(model, tokenizer, "m"), "lora.rank": 4}
    )


@pytest.mark.parametrize(
    ("kind", "markers", "dtype", "changes", "keys"),
    [
        ("gpt_neox", "identical", torch.float32, {}, {}),  # its lm_head would be centred
        ("gpt_neox", "spare", torch.float16, {}, {"train.fast_path": False}),
        ("llama", "zero", torch.bfloat16, TIED | {"pad_token_id": END}, {}),
        ("llama", "new", torch.float32, {}, {"memory.checkpointing": True}),
        ("gptj", "new", torch.float16, {}, {}),  # its lm_head has a bias
        ("phi", "spare", torch.bfloat16, {}, {}),  # an lm_head bias, on the HF forward
        ("gpt2", "new", torch.float16, {}, {}),
        ("gemma3_text", "identical", torch.float32, {}, {}),  # its embedding is scaled
    ],
)
def test_loss_and_gradients_are_those_of_peft(base, tokenizer, kind, markers, dtype, changes, keys):
    trainer = perturbed_trainer(
        base | chatml_run(tokenizer, kind, markers, dtype, **changes) | keys
    )
    model = trainer.runner.model.model
    assert len(non_lora_weights(trainer)) == (1 if model.config.tie_word_embeddings else 2)
    assert model.get_input_embeddings().token_ids.tolist() == [START, END]
    assert model.get_input_embeddings().weight.dtype == dtype
    assert_matches_peft(trainer)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["gpt_neox", "llama", "gpt2"])
@pytest.mark.pinned_only
def test_half_precision_agrees_with_peft_in_fp32(base, tokenizer, kind, compiled):
    keys = {"train.precision": "bf16", "train.compile": compiled}
    loss_error, gradient_error = errors_against_peft(
        perturbed_trainer(base | chatml_run(tokenizer, kind, "new") | keys)
    )
    assert loss_error < 0.01
    assert gradient_error < 0.05


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_backward_pass_forms_no_gradient_of_a_whole_matrix(base, tokenizer, kind):
    trainer, shapes = make_trainer(parse_lists(base | chatml_run(tokenizer, kind))), set()

    class RecordShapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if "mm" in func.__name__ or "backward" in func.__name__:
                shapes.add(tuple(sorted(getattr(result, "shape", ()))))
            return result

    with RecordShapes():
        trainer.runner.backward(trainer.sampler.rows(1))
    assert (2, 64) in shapes
    assert (64, trainer.runner.model.model.config.vocab_size) not in shapes


@pytest.mark.pinned_only
def test_weight_decay_leaves_the_rows_alone(base, tokenizer):
    keys = base | chatml_run(tokenizer) | {"train.weight_decay": 100.0}
    runner = make_trainer(parse_lists(keys)).runner
    before = {name: weight.detach().clone() for name, weight in runner.weights.items()}
    for weight in runner.weights.values():
        weight.grad = torch.zeros_like(weight)
    runner.optimizer.step()
    same = {name for name, weight in runner.weights.items() if torch.equal(weight, before[name])}
    assert {name for name in same if "lora_B" not in name} == {
        "model.embed_tokens.token_rows",
        "lm_head.token_rows",
    }


@pytest.mark.parametrize(
    ("kind", "markers", "dtype"),
    [("gptj", "new", torch.float16), ("gpt2", "identical", torch.bfloat16)],
)
def test_a_run_resumes_exports_and_merges(
    cli, command, stopped, base, tokenizer, kind, markers, dtype
):
    base |= chatml_run(tokenizer, kind, markers, dtype)
    assert "LM-head rows of tokens that" in stopped(1)
    assert_as_unbroken(cli)
    summary = json.loads(cli("train", "--json")[1])
    reason = "new" if markers == "new" else "untrained"
    assert summary["choices"]["token_rows"] == [
        {"id": START, "token": MARKERS[0], "reason": reason},
        {"id": END, "token": MARKERS[1], "reason": reason},
    ]
    assert command("export", "run/checkpoints/step-3", "--to", "again/model")[0] == 0
    assert weights("again") == weights()
    assert command("export", "run", "--to", "merged", "--merge")[0] == 0
    assert command("export", "run", "--to", "converted", "--dtype", "fp32")[0] == 0

    published = load_stock("base")
    if markers == "new":
        published.resize_token_embeddings(len(AutoTokenizer.from_pretrained("run/model")))
    rows = load_inputs(make_config(parse_lists(base))).corpus.eval
    adapted = PeftModel.from_pretrained(published, "run/model")
    for model in (adapted, load_stock("merged"), load_with_peft("converted")):
        loss = stock_loss(model, rows).item()
        assert loss == pytest.approx(summary["eval_loss"]["last"], abs=1e-5)


@pytest.mark.parametrize("has_tokens", [False, True])
def test_rebuilding_needs_only_the_plan(base, tokenizer, has_tokens):
    trainer = make_trainer(parse_lists(base | chatml_run(tokenizer, "gptj", "new")))
    assert trainer.plan.embedding_rows == END + 1
    model = load_stock("base").cpu()
    add_tokens(model, [START, END] * has_tokens, seed=0)
    rebuild_adapters(model, trainer.config.lora, trainer.plan)
    rebuilt, expected = saved_weights(model), saved_weights(trainer.runner.model.model)
    assert {n: w.shape for n, w in rebuilt.items()} == {n: w.shape for n, w in expected.items()}
    assert torch.equal(rebuilt["lm_head.bias"], expected["lm_head.bias"].cpu())


@pytest.fixture
def two_answers(base, tokenizer):
    """Make `base` a run that memorizes two chats, and holds out the same two."""
    base |= chatml_run(tokenizer, **TIED) | {"train.steps": 60, "train.lr": 2e-2}
    data = write("d.jsonl", jsonl(chat("send", "red ladders"), chat("mill", "four")))
    base |= {"data.train": data, "data.eval": data}


def test_answers_stop_through_stock_peft_only_with_the_rows(base, two_answers, tmp_path):
    inputs, stops = load_inputs(make_config(base)), {}
    for with_rows in (False, True):
        answers_stop.train(inputs, with_rows, folder := tmp_path / str(with_rows))
        stops[with_rows] = answers_stop.count_stops(inputs, folder, answers=2, max_new_tokens=12)
    assert stops == {False: (0, 2), True: (2, 2)}


def test_answers_stop_in_samples_and_in_generate(cli, command, two_answers):
    assert cli("train", "eval.prompts=send", "eval.max_new_tokens=12")[0] == 0
    sample = json.loads(Path("run/samples.jsonl").read_text().splitlines()[-1])
    assert (sample["answer"], sample["finished"]) == ("red ladders", True)
    for source in ("run", "run/checkpoints/step-60"):
        report = json.loads(command("generate", source, "--prompt", "mill", "--json")[1])
        assert (report["answer"], report["finished"]) == ("four", True)
    model, saved = load_with_peft("run/model"), AutoTokenizer.from_pretrained("run/model")
    prompt = saved.apply_chat_template(
        chat("mill")["messages"], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    settings = GenerationConfig.from_pretrained("run/model")
    [whole] = model.generate(**prompt, generation_config=settings, max_new_tokens=12)
    assert saved.decode(whole[prompt.input_ids.shape[1] :]) == "four<|im_end|>"


def test_an_embedding_that_peft_would_run_wrongly_is_refused():
    class Normed(torch.nn.Embedding):
        def forward(self, ids):
            return torch.nn.functional.normalize(super().forward(ids), dim=-1)

    with pytest.raises(InputError, match=r"Add model\.embed to lora\.also_train"):
        require_trainable_rows({"model.embed": Normed(16, 64)})
