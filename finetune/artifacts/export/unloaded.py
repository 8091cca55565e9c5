"""Read the tensors of a checkpoint that transformers skips on purpose, and other programs use.

The layers for multi-token prediction, with which servers decode speculatively, are an example.
"""

import json
import logging
import re
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from finetune.artifacts.export.integrity import SHARD_INDEX
from finetune.models.hf_compat import hub_commit
from finetune.models.multimodal import non_text_weights
from finetune.utils.errors import first_line
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

# Old checkpoints hold these causal masks and RoPE tables, which every program computes anew.
_CONSTANTS = re.compile(r"(attention|attn)\.(masked_)?bias|inv_freq")


def unloaded_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Read the tensors that transformers skipped in `model`'s checkpoint, or warn if it is gone."""
    if not (model.name_or_path and (patterns := _skipped_patterns(model))):
        return {}
    skipped, loaded = re.compile("|".join(patterns)), model.state_dict().keys()
    tensors: dict[str, Tensor] = {}
    try:
        for path in _weight_files(model):
            with safe_open(path, "pt") as file:
                names = sorted(filter(skipped.search, set(file.keys()) - loaded))
                tensors |= {name: file.get_tensor(name) for name in names}
    except Exception as error:  # The errors of the Hub and of safetensors share no base class.
        log.warning(
            "cannot read %s again (%s). If it has tensors that match %s, which transformers does "
            "not load, the result lacks them",
            *(model.name_or_path, first_line(error), skipped.pattern),
        )
        return {}
    if tensors:
        log.info("copying %s from the base, as transformers skips them", join_names(tensors, 2))
    return tensors


def _skipped_patterns(model: PreTrainedModel) -> list[str]:
    """Return transformers' regexes of skipped tensors, less any that match a loaded text weight."""
    non_text = non_text_weights(model)
    names = [name for name, weight in model.named_parameters() if weight not in non_text]
    return [
        pattern
        for pattern in sorted(model._keys_to_ignore_on_load_unexpected or ())
        if not _CONSTANTS.search(pattern) and not any(map(re.compile(pattern).search, names))
    ]


def _weight_files(model: PreTrainedModel) -> list[str]:
    def find(name: str) -> str:
        return cached_file(
            model.name_or_path, name, revision=hub_commit(model), local_files_only=True
        )

    try:
        return [find("model.safetensors")]
    except OSError:
        index = json.loads(Path(find(SHARD_INDEX)).read_bytes())
        return [find(name) for name in sorted(set(index["weight_map"].values()))]
