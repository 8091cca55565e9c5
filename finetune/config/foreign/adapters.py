"""Translate the settings of LoRA and of a quantized base."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import PositiveFloat, PositiveInt

from finetune.config.foreign.ledger import Block

EXPERTS = "lora_target_parameters"
_ALL = "every linear layer of the blocks"
_ALL_LINEAR = (["all"], ["all-linear"])
_TOKEN_LAYERS = ("embed_tokens", "lm_head", "embed_in", "embed_out", "wte", "word_embeddings")


class LoraKeys(NamedTuple):
    """A trainer's names for the LoRA settings, and its defaults."""

    rank: str
    targets: str
    also_train: str
    rslora: str
    default_rank: int
    default_alpha: int | None  # None is twice the rank
    default_dropout: float
    default_targets: str = ""  # empty for PEFT's choice, which depends on the model

    @property
    def names(self) -> tuple[str, ...]:
        own = self.rank, self.targets, self.also_train, self.rslora
        return *own, "lora_alpha", "lora_dropout", EXPERTS


def lora(file: Block, switch: str, is_on: bool, keys: LoraKeys, all_linear: bool = False) -> None:
    """Carry over the LoRA settings. The key `switch` is what turns LoRA on or off."""
    translation = file.translation
    if translation["model.adapter"]:
        file.copy("lora_dropout", "lora.dropout", float, keys.default_dropout)
        for name in (switch, *keys.names):
            file.ignore(name, "the adapter that is trained further has its own")
        return
    if is_on:
        file.copy(keys.rank, "lora.rank", PositiveInt, keys.default_rank)
        file.feeds(switch, ["lora.rank"])
    else:
        file.carry(switch, {"lora.rank": 0})
    if not (is_on and (rank := translation["lora.rank"])):
        for name in keys.names:
            file.ignore(name, "LoRA is off" if not is_on else "the command line turns LoRA off")
        return
    alpha = file.get("lora_alpha", PositiveFloat, keys.default_alpha or 2 * rank)
    note = ""
    if file.get(keys.rslora, bool):
        alpha, note = alpha * math.sqrt(rank), "times the rank's square root, for rsLoRA's scale"
        file.feeds(keys.rslora, ["lora.alpha"], note)
    file.ignore(keys.rslora, "it is turned off")
    whole = max(round(alpha), 1)
    file.carry("lora_alpha", {"lora.alpha": whole}, note)
    if abs(whole / alpha - 1) > 0.01 and "lora.alpha" not in translation.user:
        file.drop("lora_alpha", f"lora.alpha is a whole number, so {alpha:.3g} became {whole}")
    file.copy("lora_dropout", "lora.dropout", float, keys.default_dropout)
    if modules := file.get_list(keys.also_train):
        file.carry(keys.also_train, {"lora.also_train": modules})
    _targets(file, keys, all_linear)


def _targets(file: Block, keys: LoraKeys, all_linear: bool) -> None:
    name, translation = keys.targets, file.translation
    if "lora.targets" in translation.user:
        for key in (name, EXPERTS):
            file.overridden(key, "lora.targets")
        return
    layers, experts = translation.facts.linear_layers, file.get_list(EXPERTS)
    names = file.get_list(name, keys.default_targets)
    if token_layers := [target for target in names if target in _TOKEN_LAYERS]:
        listed = " and ".join(token_layers)
        file.drop(name, f"{listed} can have no adapter; lora.also_train trains a module in full")
    targets: list[str] | None = None
    note = ""
    if all_linear or names in _ALL_LINEAR:
        targets, note = _shortest_names(layers, layers) if layers and experts else None, _ALL
    elif not all(re.fullmatch(r"[\w.]+", target) for target in names):
        targets, note = _matches(file, name, layers), "the layers that its pattern matches"
    elif names:
        targets = [target for target in names if target not in token_layers] or None
    elif experts:
        targets = []
    elif not (targets := translation.facts.default_lora_targets):
        file.drop(name, f"PEFT's choice for this model is not known, so it is {_ALL}")
    else:
        note = "PEFT's choice for this model"
    if targets and layers and not translation.facts.has_experts:
        # PEFT passes over a name that fits no layer, as long as another one fits.
        found = [t for t in targets if any(f".{path}".endswith(f".{t}") for path in layers)]
        if not found:
            targets = None
            file.drop(name, f"the model has none of these layers, so it is {_ALL}")
        elif found != targets:
            absent = ", ".join(target for target in targets if target not in found)
            targets, note = found, f"the text model's blocks have no {absent}"
    if experts and targets is None:
        file.drop(EXPERTS, "experts get adapters only if lora.targets has `experts`")
    elif experts:
        targets = [*(targets or ()), *experts]
        file.carry(EXPERTS, {"lora.targets": targets})
    file.carry(name, {"lora.targets": targets}, note if targets else f"null is {_ALL}")


def _matches(file: Block, name: str, layers: Sequence[str] | None) -> list[str] | None:
    """Return names for the layers that a key's regular expression matches, as PEFT matches it."""
    pattern = file.get(name)
    try:
        found = [path for path in layers or () if re.fullmatch(str(pattern), path)]
    except re.error as error:
        file.fail(name, f"Expected: layers' names, or a regular expression ({error}).")
    if layers and found and isinstance(pattern, str):
        return _shortest_names(found, layers)
    why = (
        "matches no linear layer of the blocks" if layers else "can be matched only with the model"
    )
    file.drop(name, f"the pattern {why}, so it is {_ALL}")
    return None


def _shortest_names(chosen: Sequence[str], layers: Sequence[str]) -> list[str]:
    """Name each chosen layer by the shortest end of its path that fits none of the others."""
    taken = {end for path in set(layers) - set(chosen) for end in _ends(path)}
    names = (next((end for end in _ends(path) if end not in taken), path) for path in chosen)
    return list(dict.fromkeys(names))


def _ends(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def quantization(file: Block, name: str, bits: int | None, type_name: str = "") -> None:
    """Carry over the base's storage in `bits`, which the key `name` asks for."""
    translation = file.translation
    if not bits:
        file.ignore(name, "it is turned off")
    elif "model.quantization" in translation.user:
        file.overridden(name, "model.quantization")
    elif not (translation["lora.rank"] or translation["model.adapter"]):
        file.drop(name, "quantized weights cannot be trained, and LoRA is off")
    elif bits != 4:
        file.drop(name, "the base stays unquantized; model.quantization can be nf4 or fp8")
    else:
        file.carry(name, {"model.quantization": "nf4"})
        if file.get(type_name, str, "nf4") != "nf4":
            file.drop(type_name, "the only 4-bit format is nf4")
        elif type_name in file:
            file.feeds(type_name, ["model.quantization"])
    file.ignore(type_name, "the base is not in 4 bits")


def load_in_bits(file: Block, type_name: str = "") -> None:
    """Carry over bitsandbytes' two switches."""
    quantization(file, "load_in_4bit", 4 if file.get("load_in_4bit", bool) else None, type_name)
    quantization(file, "load_in_8bit", 8 if file.get("load_in_8bit", bool) else None)
