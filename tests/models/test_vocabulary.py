import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from finetune.models.vocabulary import add_tokens
from tests.data.support import chat, jsonl, write
from tests.support import PYTHIA, VOCABULARY, load_stock, tiny_model


def test_pythias_padded_embedding_keeps_its_size_and_its_predictions():
    model = load_stock(PYTHIA).cpu()
    ids = torch.tensor([[510, 5347, 273, 6181, 310]])
    before = model(ids).logits.softmax(-1)
    add_tokens(model, [50277, 50278], seed=0)
    rows = model.get_input_embeddings().weight
    assert len(rows) == 50304
    assert 0 < (rows[50277] - rows[:50277].mean(0)).norm() < 0.05 * rows[:50277].norm(dim=1).mean()
    assert not torch.equal(rows[50277], rows[50278])
    assert (model(ids).logits.softmax(-1) - before).abs().sum(-1).max() < 1e-3


@pytest.mark.parametrize("tied", [False, True])
def test_a_full_embedding_grows_and_keeps_its_rows(tied):
    model, old = tiny_model(tie_word_embeddings=tied), tiny_model(tie_word_embeddings=tied)
    add_tokens(model, [VOCABULARY], seed=0)
    assert model.config.vocab_size == VOCABULARY + 64
    for part in ("get_input_embeddings", "get_output_embeddings"):
        grown, kept = getattr(model, part)().weight, getattr(old, part)().weight
        assert torch.equal(grown[:VOCABULARY], kept)
        assert (grown[VOCABULARY:] - kept.mean(0)).abs().max() < 0.01
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied


OWN_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


@pytest.mark.parametrize("own", [False, True])
def test_the_result_answers_through_its_saved_template_and_stops(cli, own):
    answers = {"send": "red ladders", "mill": "four"}
    keys = [f"data.train={write('d.jsonl', jsonl(*(chat(*pair) for pair in answers.items())))}"]
    if own:
        keys += [f"data.chat_template={write('t.jinja', OWN_TEMPLATE)}"]
        keys += ["data.special_tokens=[<user>, <assistant>, <end>]"]
    training = ["data.eval_fraction=0", "train.steps=60", "train.lr=5e-3"]
    status, out, _ = cli("train", *keys, *training, "--json")
    assert (status, json.loads(out)["parity"]["failed"]) == (0, 0)
    assert cli("data", *keys, "--dump", "dump")[0] == 0
    dumped = map(json.loads, Path("dump").read_text().splitlines())

    model, tokenizer = load_stock("run/model").cpu(), AutoTokenizer.from_pretrained("run/model")
    for (question, answer), example in zip(answers.items(), dumped, strict=True):
        prompt = tokenizer.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        [whole] = model.generate(prompt, max_new_tokens=30, do_sample=False).tolist()
        assert whole == example["input_ids"]
        assert tokenizer.decode(whole[prompt.shape[1] :]) == answer + ("<end>" if own else "</s>")


def test_a_run_on_completions_saves_no_template(cli):
    assert cli("train")[0] == 0
    assert AutoTokenizer.from_pretrained("run/model").chat_template is None


def test_new_rows_of_a_per_layer_embedding_are_its_mean_row():
    sizes = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8, "head_dim": 32}
    model = tiny_model("gemma4_text", num_key_value_heads=1, **sizes)
    mean = model.model.embed_tokens_per_layer.weight.mean(0)
    add_tokens(model, [512, 513], seed=0, multiple=1)
    assert torch.equal(model.model.embed_tokens_per_layer.weight[512:], mean.expand(2, -1))
