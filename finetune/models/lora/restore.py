"""Put a saved adapter's weights into a base model that is to be trained further.

Whole modules are loaded at once, so that centring sees the values that will be trained. The LoRA
factors and the token rows are recorded on the model, where `add_adapters` picks them up.
"""

from collections.abc import Collection

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.models.hf_compat import is_tied
from finetune.models.lora import StartingWeights, peft_format, set_starting_weights
from finetune.models.lora.contents import Contents, find_contents
from finetune.models.lora.peft_format import ADAPTER_WEIGHTS
from finetune.models.lora.peft_options import SavedAdapter
from finetune.models.lora.token_rows import TrainedToken
from finetune.models.storage import load_deferred
from finetune.models.vocabulary import add_tokens
from finetune.utils.errors import InputError

Rows = dict[str, dict[int, Tensor]]  # by the layer's path, and then by token id


@torch.no_grad()
def restore_adapter(
    model: PreTrainedModel, adapter: SavedAdapter, reset: list[int]
) -> dict[int, bool]:
    """Load the adapter, except for the rows of the tokens `reset`, which this run adds.

    Return the ids of the adapter's token rows, each with whether the base model lacks that token.
    """
    contents, tensors = find_contents(model, adapter), load_file(adapter.folder / ADAPTER_WEIGHTS)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise InputError(
            f"the adapter in {adapter.folder} holds NaN or infinity, in {broken[0]}. Give one from "
            "before its training diverged."
        )
    new = _new_tokens(model, contents, tensors)
    ids = sorted({*new, *(i for listed, _ in contents.rows.values() for i in listed)})
    rows = _token_rows(model, adapter, contents, tensors, ids)
    add_tokens(model, new, seed=0, multiple=1)
    _require_same_frozen(model, adapter, contents, tensors, ids)
    _load_whole_modules(model, adapter, contents, tensors)
    factors = {name: tensors[saved] for name, saved in contents.factors.items()}
    kept = {
        path: {i: row for i, row in each.items() if i not in reset} for path, each in rows.items()
    }
    set_starting_weights(model, StartingWeights(factors, kept))
    return {i: i in new for i in ids}


@torch.no_grad()
def with_restored_tokens(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tokens: list[TrainedToken],
    restored: dict[int, bool],
    frozen: Collection[nn.Module],
) -> list[TrainedToken]:
    """Add the tokens that `restore_adapter` returned to those that this run's data asks for.

    `frozen` are the layers that get token rows. A checkpoint is opened with one call of
    `add_tokens` for the new tokens of both runs. So all rows between those are trained too, and a
    frozen bias gets the values of that one call.
    """
    new = {t["id"] for t in tokens if t["reason"] == "new"} | {i for i in restored if restored[i]}
    between = range(min(new), max(new) + 1) if new else range(0)
    lm_head = model.get_output_embeddings()
    if new and lm_head in frozen and lm_head.bias is not None:
        lm_head.bias[sorted(new)] = lm_head.bias[: min(new)].mean(0)
    by_id = {token["id"]: token for token in tokens}
    for i in {*restored, *between}:
        text = tokenizer.convert_ids_to_tokens(i) if i < len(tokenizer) else f"row {i}"
        by_id[i] = TrainedToken(id=i, token=text, reason="new" if i in new else "adapter")
    return [by_id[i] for i in sorted(by_id)]


def _new_tokens(
    model: PreTrainedModel, contents: Contents, tensors: dict[str, Tensor]
) -> list[int]:
    """Return the ids beyond the base's embedding, and those whose frozen bias was set anew."""
    new = list(range(len(model.get_input_embeddings().weight), contents.vocab_size))
    path, lm_head = list(peft_format.token_layers(model).items())[-1]
    if saved := contents.frozen.get(f"{path}.bias"):
        differs = _differs(lm_head.bias, tensors[saved][: len(lm_head.bias)])
        listed = {i for ids, _ in contents.rows.values() for i in ids}
        new += listed.intersection(differs.nonzero().flatten().tolist())
    return sorted(new)


def _token_rows(
    model: PreTrainedModel,
    adapter: SavedAdapter,
    contents: Contents,
    tensors: dict[str, Tensor],
    ids: list[int],
) -> Rows:
    """Return the rows `ids` of each frozen token layer, as they are with the adapter loaded."""
    rows: Rows = {}
    trained = {model.get_parameter(name) for name in contents.trained}
    for path, layer in peft_format.token_layers(model).items():
        if layer.weight in trained:
            continue
        saved = contents.frozen.get(f"{path}.weight")
        matrix = tensors[saved] if saved else layer.weight
        rows[path] = {i: matrix[i].to(torch.float32, copy=True) for i in ids if i < len(matrix)}
        if path in contents.rows:
            listed, saved = contents.rows[path]
            rows[path] |= dict(zip(listed, tensors[saved].float(), strict=True))
    if len(rows) == 2 and is_tied(model) and not peft_format.peft_ties_rows(model):
        first, second = rows.values()
        if not all(torch.equal(first[i], second[i]) for i in first.keys() & second.keys()):
            raise adapter.refusal("its token rows untie the embedding and the LM head")
    return rows


def _require_same_frozen(
    model: PreTrainedModel,
    adapter: SavedAdapter,
    contents: Contents,
    tensors: dict[str, Tensor],
    ids: list[int],
) -> None:
    """Refuse a saved copy of a frozen tensor that differs from the base's, but for token rows."""
    matrices = [f"{path}.weight" for path in peft_format.token_layers(model)]
    for name, saved in contents.frozen.items():
        path, _, attribute = name.rpartition(".")
        differs = _differs(getattr(model.get_submodule(path), attribute), tensors[saved])
        if name in matrices:
            differs[ids] = False
        if differs.any():
            raise adapter.refusal(f"it replaces {name}, which is not in its modules_to_save")


def _differs(own: Tensor, saved: Tensor) -> Tensor:
    """Compare element by element in the file's dtype, allowing for a mean's rounding in fp32."""
    return ~torch.isclose(own.to(saved.dtype), saved, rtol=1e-5, atol=1e-7)


def _load_whole_modules(
    model: PreTrainedModel, adapter: SavedAdapter, contents: Contents, tensors: dict[str, Tensor]
) -> None:
    for path in contents.in_full:
        load_deferred(model.get_submodule(path))
    loaded: set[Tensor] = set()
    for name, saved in contents.trained.items():
        weight, values = model.get_parameter(name), tensors[saved].to(torch.float32, copy=True)
        if weight in loaded and not torch.equal(weight, values):
            raise adapter.refusal(f"its modules_to_save untie {name}, which the base model ties")
        weight.data = values
        loaded.add(weight)
