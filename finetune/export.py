"""Write the result as a stock transformers folder."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune import durable
from finetune.errors import RunError


def export_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    state: dict[str, Tensor] | None = None,
) -> None:
    """`folder` appears whole or not at all. A sharded model needs its gathered `state`."""
    state = state or model.state_dict()
    if not all(state[name].isfinite().all() for name, _ in model.named_parameters()):
        raise RunError("the weights are not finite, so no model was saved. Lower train.lr.")
    aside = durable.aside(folder)
    shutil.rmtree(aside, ignore_errors=True)
    try:
        with durable.writing(folder), _plain_errors():
            model.save_pretrained(aside, state_dict=state)
            tokenizer.save_pretrained(aside)
            _add_legacy_rotary_keys(aside / "config.json")
            durable.commit(folder)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """safetensors and tokenizers give the system's error only as text."""
    try:
        yield
    except Exception as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise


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
