"""Write the result as a stock transformers folder, or as a PEFT adapter."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.device import DTYPES, all_finite
from finetune.errors import RunError
from finetune.model.lora import save_adapter, saved_weights
from finetune.result import card, origin
from finetune.result.origin import Origin
from finetune.result.portable import make_portable
from finetune.system import durable
from finetune.system.strict_json import to_json


class Result(NamedTuple):
    model: PreTrainedModel  # with its adapters, if it has any
    tokenizer: PreTrainedTokenizerBase
    origin: Origin | None  # None if finetune did not train it


def save_result(result: Result, folder: Path, state: Mapping[str, Tensor] | None = None) -> None:
    """`folder` appears whole or not at all. A sharded model needs its gathered `saved_weights`."""
    model, tokenizer, made = result
    assert made
    state = {name: weight.detach() for name, weight in (state or saved_weights(model)).items()}
    weights = [state[name] for name, _ in model.named_parameters() if name in state]
    with _writing(folder, weights) as aside:
        if made.kind == "adapter":
            save_adapter(model, state, made.base.name, aside)
            model.generation_config.to_json_file(aside / "generation_config.json")
        else:
            model.save_pretrained(aside, state_dict=state)
        tokenizer.save_pretrained(aside)
        # Matrices that were trained in bf16 load as fp32, or the biases would be rounded too.
        dtype = DTYPES[made.dtype] if made.dtype else torch.float32
        make_portable(aside, str(dtype).removeprefix("torch."))
        (aside / origin.FILE).write_text(to_json(made.model_dump(), indent=2) + "\n")
        (aside / card.FILE).write_text(card.render_card(made), encoding="utf-8")


def copy_result(source: Path, folder: Path) -> None:
    with _writing(folder, []) as aside:
        shutil.copytree(source, aside)


@contextmanager
def _writing(folder: Path, weights: Iterable[Tensor]) -> Iterator[Path]:
    if not all_finite(weights):
        raise RunError("the weights are not finite, so no model was saved. Lower train.lr.")
    aside = durable.aside(folder)
    shutil.rmtree(aside, ignore_errors=True)
    try:
        with durable.writing(folder), _plain_errors():
            yield aside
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
