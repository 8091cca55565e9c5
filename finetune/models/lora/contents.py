"""Match each tensor of a saved adapter to the part of a model that it is for.

The tensors say what is adapted, as PEFT's config has many ways to name the same layers. A tensor
that fits no part of the model is refused.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from finetune.config.schema import LoraConfig
from finetune.models.lora import adapted_part, features, peft_format
from finetune.models.lora.also_train import matches
from finetune.models.lora.peft_config import rename_tensor
from finetune.models.lora.peft_format import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX
from finetune.models.lora.peft_options import SavedAdapter
from finetune.models.lora.selection import all_expert_matrices, targets
from finetune.models.multimodal import text_modules, text_only
from finetune.models.storage import matrix_shape
from finetune.utils.errors import InputError

_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_[AB]\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"

Shapes = dict[str, list[int]]


@dataclass
class Contents:
    """What an adapter holds. Each mapping leads from a name in the model to one in the file."""

    vocab_size: int  # the number of embedding rows that the adapter needs
    layers: set[str] = field(default_factory=set)  # the linear layers that have an adapter
    matrices: set[str] = field(default_factory=set)  # the expert matrices that have one
    in_full: set[str] = field(default_factory=set)  # the modules that are trained in full
    factors: dict[str, str] = field(default_factory=dict)  # lora_A and lora_B, named as in PEFT
    trained: dict[str, str] = field(default_factory=dict)  # the parameters of `in_full`
    frozen: dict[str, str] = field(default_factory=dict)  # copies of tensors that are not trained
    rows: dict[str, tuple[list[int], str]] = field(default_factory=dict)  # with their token ids


def find_contents(model: PreTrainedModel, adapter: SavedAdapter) -> Contents:
    """Return what the adapter holds for `model`, which has no adapters and needs no weights."""
    try:
        shapes = peft_format.saved_shapes(adapter.folder)
    except SafetensorError:
        raise InputError(
            f"{adapter.folder / ADAPTER_WEIGHTS} is cut short, or is no safetensors file. Copy the "
            "adapter again."
        ) from None
    contents = Contents(len(model.get_input_embeddings().weight))
    factors: dict[str, dict[str, str]] = {}
    others = {}
    for name, saved in _by_model_name(model, adapter, shapes).items():
        if factor := _FACTOR.fullmatch(name):
            factors.setdefault(factor[1], {})[name] = saved
        else:
            others[name] = saved
    expected = _match_factors(model, adapter, factors, contents)
    expected |= _match_others(model, adapter, others, shapes, contents)
    for saved, shape in expected.items():
        if shapes[saved] != shape:
            raise adapter.refusal(
                f"{saved.removeprefix(PREFIX)} has the shape {shapes[saved]}, where its rank and "
                f"its base model give {shape}"
            )
    if not contents.factors:
        raise adapter.refusal("it has no LoRA weights for the text model")
    return contents


def _by_model_name(model: PreTrainedModel, adapter: SavedAdapter, shapes: Shapes) -> dict[str, str]:
    """Map the model's name for each tensor to the file's, which may be that of the text part."""
    names = {saved: saved for saved in shapes}
    if text := text_only(model):
        paths = {module: path for path, module in model.named_modules()}
        to_text = {paths[m]: path for path, m in text.named_modules() if m in paths}
        if adapted_part(model, adapter.folder) is model:
            seconds = {second for name in names if (second := rename_tensor(name, to_text)) != name}
            names = {name: name for name in names if name not in seconds}
        else:
            to_whole = {short: path for path, short in to_text.items()}
            names = {rename_tensor(name, to_whole): name for name in names}
    return {name.removeprefix(PREFIX): saved for name, saved in names.items()}


def _match_factors(
    model: PreTrainedModel,
    adapter: SavedAdapter,
    factors: dict[str, dict[str, str]],
    contents: Contents,
) -> Shapes:
    """Add the factors, given by module path, to `contents`. Return the shapes that they need."""
    linears, matrices = targets(model, LoraConfig()), all_expert_matrices(model)
    towers = dict(model.named_modules()).keys() - text_modules(model).keys()
    rank = adapter.options.r
    expected: Shapes = {}
    for path, names in factors.items():
        sizes = []  # [num_experts, out_features, in_features] of each wrapper, outermost first
        if path in towers and _changes_nothing(adapter, names):
            continue
        if path in linears:
            _require_targeted(adapter, next(iter(names.values())))
            contents.layers.add(path)
            sizes = [[1, *reversed(features(linears[path]))]]
        elif own := [name for name in matrices if name.rpartition(".")[0] == path]:
            if len(names) < 2 * len(own):
                named = adapter.options.target_parameters or ()
                own = [name for name in own if any(matches(name, each) for each in named)]
            contents.matrices.update(own)
            sizes = [matrix_shape(*matrices[name]) for name in reversed(own)]
        if not sizes:
            raise adapter.refusal(f"it adapts {path}, which lora.targets cannot name in this model")
        wanted = {}
        for depth, (count, out_features, in_features) in enumerate(sizes):
            wrapper = path + ".base_layer" * depth
            wanted[f"{wrapper}.lora_A.weight"] = [count * rank, in_features]
            wanted[f"{wrapper}.lora_B.weight"] = [out_features, count * rank]
        if unmatched := sorted(wanted.keys() ^ names.keys()):
            raise adapter.refusal(f"{unmatched[0]} is missing, or has no counterpart")
        contents.factors |= {PREFIX + name: saved for name, saved in names.items()}
        expected |= {names[name]: shape for name, shape in wanted.items()}
    return expected


def _changes_nothing(adapter: SavedAdapter, names: dict[str, str]) -> bool:
    """Return True if lora_B is still zero, as it is in a tower that was trained on text."""
    with safe_open(adapter.folder / ADAPTER_WEIGHTS, "pt") as file:
        return not any(file.get_tensor(n).any() for n in names.values() if ".lora_B." in n)


def _require_targeted(adapter: SavedAdapter, saved: str) -> None:
    """Refuse a linear layer's factor that PEFT would not load, as the config leaves it out."""

    def fits(names: list[str] | str | None) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, path))
        return any(matches(path, name) for name in names or ())

    path, options = saved.removeprefix(PREFIX).rsplit(".", 2)[0], adapter.options
    try:
        if fits(options.target_modules or "all-linear") and not fits(options.exclude_modules):
            return
    except re.error:
        pass
    raise adapter.refusal(f"it has weights for {path}, which its {ADAPTER_CONFIG} does not target")


def _match_others(
    model: PreTrainedModel,
    adapter: SavedAdapter,
    names: dict[str, str],
    shapes: Shapes,
    contents: Contents,
) -> Shapes:
    """Add token rows and whole tensors to `contents`, and return the shapes that they need."""
    state, layers = model.state_dict(keep_vars=True), peft_format.token_layers(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    text, expected, per_token = text_modules(model), {}, []
    for name, saved in names.items():
        if (path := name.removesuffix(_ROWS)) in layers:
            if not (peft_format.peft_ties_rows(model) and path != next(iter(layers))):
                ids = _token_ids(adapter, saved.removesuffix(_ROWS))
                contents.rows[path] = ids, saved
                contents.vocab_size = max(contents.vocab_size, max(ids) + 1)
                expected[saved] = [len(ids), layers[path].weight.shape[1]]
            continue
        name = name.replace(".token_adapter.base_layer.", ".")
        if name not in state or name.rpartition(".")[0] not in text:
            raise adapter.refusal(f"the text model has no place for its tensor {name}")
        if name in parameters and (module := _saved_module(adapter, name, saved)):
            contents.in_full.add(module)
            contents.trained[name] = saved
        else:
            contents.frozen[name] = saved
        expected[saved] = list(state[name].shape)
        if name.rpartition(".")[0] in layers and shapes[saved]:
            per_token.append(saved)
            contents.vocab_size = max(contents.vocab_size, shapes[saved][0])
    for saved in per_token:
        expected[saved][0] = contents.vocab_size
    return expected


def _token_ids(adapter: SavedAdapter, path: str) -> list[int]:
    indices: Any = adapter.options.trainable_token_indices
    if isinstance(indices, dict):
        indices = next((ids for name, ids in indices.items() if path.endswith(name)), None)
    if not indices:
        raise adapter.refusal("it has token rows that its trainable_token_indices does not list")
    return indices


def _saved_module(adapter: SavedAdapter, name: str, saved: str) -> str | None:
    """Return the path of the outermost module of `modules_to_save` that holds a tensor.

    PEFT matches an entry against the end of a path, also in the middle of a name.
    """
    endings, parts = tuple(adapter.options.modules_to_save or ()), name.split(".")
    for depth in reversed(range(1, len(parts))):
        paths = ".".join(parts[:-depth]), saved.rsplit(".", depth)[0]
        if any(path.endswith(endings) for path in paths):
            return paths[0]
    return None
