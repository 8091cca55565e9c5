"""Write the result as a stock transformers folder."""

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.errors import RunError


def export_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """`folder` appears whole or not at all."""
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise RunError("the weights are not finite, so no model was saved. Lower train.lr.")
    aside = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    try:
        model.save_pretrained(aside)
    except SafetensorError as error:
        raise RunError(f"{aside}: cannot write the weights ({error}). Free some space.") from None
    tokenizer.save_pretrained(aside)
    _add_legacy_rotary_keys(aside / "config.json")
    aside.rename(folder)


def _add_legacy_rotary_keys(path: Path) -> None:
    """Readers that predate `rope_parameters` would take their defaults in silence."""
    config = json.loads(path.read_text())
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return
    is_neox = config["model_type"] == "gpt_neox"
    config["rotary_emb_base" if is_neox else "rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        share = rope.pop("partial_rotary_factor")
        config["rotary_pct" if is_neox else "partial_rotary_factor"] = share
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
