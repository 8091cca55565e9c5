"""Load an HF model, its config and its tokenizer, or say what is wrong with `model.name`."""

import copy
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from xxhash import xxh3_128_hexdigest

from finetune.models.lora import ADAPTER_CONFIG
from finetune.models.storage import cast_weights
from finetune.utils.errors import InputError, first_line
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

DIGEST_THREADS = 8  # Each thread may hold a matrix in fp32.
_ROUND_TRIP_TEXT = "two red ladders, 12 saws\nand a café"


@contextmanager
def _loading(part: str, name: str) -> Iterator[str]:
    """Yield `name` with `~` expanded, and turn any error in the body into an `InputError`."""
    try:
        yield str(Path(name).expanduser()) if name.startswith("~") else name
    except Exception as error:  # The errors of the Hub, tokenizers and safetensors share no base.
        raise InputError(
            f"model.name: cannot load the {part} of {name!r} ({first_line(error)})\n"
            "Give a Hub name such as EleutherAI/pythia-14m, or a folder saved by transformers. "
            "A private model needs HF_TOKEN, and a first download needs the network."
        ) from None


def load_hf_config(name: str) -> PreTrainedConfig:
    with _loading("config", name) as source:
        is_adapter = Path(source, ADAPTER_CONFIG).exists()
    if is_adapter:
        raise InputError(
            f"model.name: {name!r} is a LoRA adapter. Give its base model, or what "
            "`finetune export RUN --to DIR --merge` writes."
        )
    with _loading("config", name) as source:
        architecture = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    # Encoders such as BERT have a causal LM class too, but it is causal only with `is_decoder`.
    is_encoder = any("ForMaskedLM" in kind for kind in architecture.architectures or ())
    if (
        is_encoder
        or architecture.is_encoder_decoder
        or type(architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise InputError(f"model.name: {name!r} is not a causal language model. Give one that is.")
    if getattr(architecture, "quantization_config", None):
        raise InputError(f"model.name: {name!r} is quantized. Give the unquantized model.")
    return architecture


def max_positions(architecture: PreTrainedConfig) -> int | None:
    """Return the model's context length, if its config gives one."""
    return getattr(architecture.get_text_config(), "max_position_embeddings", None)


def load_tokenizer(name: str, repair: bool = True) -> PreTrainedTokenizerBase:
    """Load the tokenizer. With `repair`, one that loses text is reloaded from tokenizer.json."""
    with _loading("tokenizer", name) as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if repair and not _round_trips(tokenizer):
        tokenizer = _reload_from_json(source, tokenizer)
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or tokenizer.vocab_size < 8:
        raise InputError(f"model.name: {name!r} has no tokenizer files. Save them beside it.")
    if tokenizer.eos_token_id is None:
        raise InputError(f"model.name: the tokenizer of {name!r} has no eos_token. Give it one.")
    return tokenizer


def _round_trips(tokenizer: PreTrainedTokenizerBase) -> bool:
    ids = tokenizer(_ROUND_TRIP_TEXT, add_special_tokens=False)["input_ids"]
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == _ROUND_TRIP_TEXT


def _reload_from_json(source: str, loaded: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Bypass the model's tokenizer class, which rebuilds the pipeline despite tokenizer.json."""
    with suppress(Exception):  # The file may be missing. The data check then reports the lost text.
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
        if tokenizer.eos_token and _round_trips(tokenizer):
            log.warning(
                "model.name: as a %s, its tokenizer loses text, so tokenizer.json is used as it is",
                type(loaded).__name__,
            )
            return tokenizer
    return loaded


def load_model(name: str, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Load the model on the CPU with eager attention, its matrices in `dtype`, the rest in fp32."""
    with _loading("weights", name) as source:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {name!r} lacks {len(missing)} of its weights, {missing[0]} among them. "
            "Give a whole checkpoint of a causal language model."
        )
    cast_weights(model, dtype)
    return model


def empty_model(architecture: PreTrainedConfig) -> PreTrainedModel:
    """Build the model with eager attention, and with fp32 weights on the meta device."""
    with _loading("config", architecture.name_or_path), init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(architecture), dtype=torch.float32, attn_implementation="eager"
        )
    model.tie_weights()
    return model


def filled_model(
    architecture: PreTrainedConfig, make_matrix: Callable[[str, torch.Size], Tensor]
) -> PreTrainedModel:
    """Build a model whose matrices are `make_matrix(name, shape)`, norms one, and biases zero."""
    model = empty_model(architecture)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            values = torch.full(weight.shape, float(name.endswith("weight")))
        else:
            values = make_matrix(name, weight.shape)
        torch.utils.swap_tensors(weight, nn.Parameter(values))
    return model


@torch.no_grad()
def require_finite_weights(model: nn.Module, name: str) -> None:
    """Reject a model with NaN or infinity in its weights, without allocating a full-size mask."""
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


def digest_weights(model: nn.Module) -> str:
    """Hash the weights' values, whatever their dtype. Runs store the hash, so never change it."""

    def digest(weight: Tensor) -> str:
        return xxh3_128_hexdigest(weight.detach().float().contiguous().numpy().data)

    with ThreadPoolExecutor(DIGEST_THREADS) as pool:
        return xxh3_128_hexdigest("".join(sorted(pool.map(digest, model.parameters()))).encode())
