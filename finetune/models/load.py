"""Load a stock model and its tokenizer, or say why `model.name` is no use."""

import copy
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from xxhash import xxh3_128_hexdigest

from finetune.models.lora import ADAPTER_CONFIG
from finetune.models.storage import store
from finetune.utils.errors import InputError, first_line
from finetune.utils.text import join_names

log = logging.getLogger(__name__)


_PLAIN_TEXT = "two red ladders, 12 saws\nand a café"
_CURE = (
    "Give a Hub name such as EleutherAI/pythia-14m, or a folder saved by transformers. "
    "A private model needs HF_TOKEN, and a first download needs the network."
)


@contextmanager
def _loading(part: str, name: str) -> Iterator[str]:
    try:
        yield str(Path(name).expanduser()) if name.startswith("~") else name
    except Exception as error:  # the Hub, tokenizers and safetensors share no base class
        raise InputError(
            f"model.name: cannot load the {part} of {name!r} ({first_line(error)})\n{_CURE}"
        ) from None


def load_architecture(name: str) -> PreTrainedConfig:
    with _loading("config", name) as source:
        is_adapter = Path(source, ADAPTER_CONFIG).exists()
    if is_adapter:
        raise InputError(
            f"model.name: {name!r} is a LoRA adapter. Give its base model, or what "
            "`finetune export RUN --to DIR --merge` writes."
        )
    with _loading("config", name) as source:
        architecture = AutoConfig.from_pretrained(source, trust_remote_code=False)
    # Encoders such as BERT have a causal class too, which only is_decoder makes causal.
    is_encoder = any("ForMaskedLM" in kind for kind in architecture.architectures or ())
    if (
        is_encoder
        or architecture.is_encoder_decoder
        or type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise InputError(f"model.name: {name!r} is not a causal language model. Give one that is.")
    if getattr(architecture, "quantization_config", None):
        raise InputError(f"model.name: {name!r} is quantized. Give the unquantized model.")
    return architecture


def max_positions(architecture: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if it says."""
    return getattr(architecture.get_text_config(), "max_position_embeddings", None)


def load_tokenizer(name: str, repair: bool = True) -> PreTrainedTokenizerBase:
    """Load the tokenizer as transformers does, or with `repair` as tokenizer.json has it if only
    that keeps plain text whole.
    """
    with _loading("tokenizer", name) as source:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if repair and not _keeps_plain_text(tokenizer):
        tokenizer = _as_in_its_file(source, tokenizer)
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or tokenizer.vocab_size < 8:
        raise InputError(f"model.name: {name!r} has no tokenizer files. Save them beside it.")
    if tokenizer.eos_token_id is None:
        raise InputError(f"model.name: the tokenizer of {name!r} has no eos_token. Give it one.")
    return tokenizer


def _keeps_plain_text(tokenizer: PreTrainedTokenizerBase) -> bool:
    ids = tokenizer(_PLAIN_TEXT, add_special_tokens=False)["input_ids"]
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == _PLAIN_TEXT


def _as_in_its_file(source: str, loaded: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A tokenizer's class rebuilds the pipeline in its own way, whatever tokenizer.json says."""
    with suppress(Exception):  # there may be no such file, and the data check reports what is lost
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
        if tokenizer.eos_token and _keeps_plain_text(tokenizer):
            log.warning(
                "model.name: as a %s, its tokenizer loses text, so tokenizer.json is used as it is",
                type(loaded).__name__,
            )
            return tokenizer
    return loaded


def load_model(name: str, matrices: torch.dtype = torch.float32) -> PreTrainedModel:
    """The model with eager attention, on the CPU. All but its matrices is fp32."""
    with _loading("weights", name) as source:
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=matrices,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {name!r} lacks {len(missing)} of its weights, {missing[0]} among them. "
            "Give a whole checkpoint of a causal language model."
        )
    store(model, matrices)
    return model


def empty_model(architecture: PreTrainedConfig) -> PreTrainedModel:
    """As `load_model` would give it, but its weights take no memory and have no values."""
    with _loading("config", architecture.name_or_path), init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(architecture), dtype=torch.float32, attn_implementation="eager"
        )
    model.tie_weights()
    return model


def filled_model(
    published: PreTrainedConfig, matrix: Callable[[str, torch.Size], Tensor]
) -> PreTrainedModel:
    """`matrix` gives the values for a name and a shape. Norms are one, and biases zero."""
    model = empty_model(published)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            values = torch.full(weight.shape, float(name.endswith("weight")))
        else:
            values = matrix(name, weight.shape)
        torch.utils.swap_tensors(weight, nn.Parameter(values))
    return model


@torch.no_grad()
def require_finite_weights(model: nn.Module, name: str) -> None:
    """`name` is `model.name`. The check allocates no mask of a weight's size."""
    broken = [
        path
        for path, weight in model.named_parameters()
        if weight.numel() and not torch.stack(torch.aminmax(weight)).isfinite().all()
    ]
    if broken:
        raise InputError(
            f"model.name: the weights of {name!r} hold NaN or infinity, in "
            f"{join_names(broken, 3)}. Download the model again, or give a checkpoint from before "
            "its training diverged."
        )


DIGESTERS = 8  # each may hold a matrix in fp32


def digest_weights(model: nn.Module) -> str:
    """Whatever dtype they were loaded in. Runs store it, so it must stay as it is."""

    def one(weight: Tensor) -> str:
        return xxh3_128_hexdigest(weight.detach().float().contiguous().numpy().data)

    with ThreadPoolExecutor(DIGESTERS) as pool:
        return xxh3_128_hexdigest("".join(sorted(pool.map(one, model.parameters()))).encode())
