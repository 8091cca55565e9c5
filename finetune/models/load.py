"""Load an HF model, its config and its tokenizer, or say what is wrong with `model.name`.

A `revision` is a branch, a tag or a commit of a Hub model. It has no effect on a local folder.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from xxhash import xxh3_128, xxh3_128_hexdigest

from finetune.models.checkpoint import Checkpoint, Source
from finetune.models.dummy import fill_weights, without_weights
from finetune.models.hub import current_commit, record_commit, safetensors_files
from finetune.models.linear_attention import use_torch_kernels
from finetune.models.lora.peft_format import ADAPTER_CONFIG
from finetune.models.multimodal import auto_class
from finetune.models.published import (
    copy_quantization_config,
    is_skipped,
    published_format,
    remove_quantization_config,
)
from finetune.models.storage import (
    cast_weights,
    deferred,
    frozen_block_matrices,
    half_dtype_or_fp32,
    set_planned_formats,
    transposed_like,
    weight_slots,
)
from finetune.models.trainable import require_causal_lm, require_known_type
from finetune.utils.errors import InputError, first_line
from finetune.utils.text import join_names, quote_short

log = logging.getLogger(__name__)

DIGEST_THREADS = 8
DEFERRED_DIGEST_THREADS = 2  # Each thread holds a matrix that it has read.
DIGEST_CHUNK = 2**20  # This many weights are upcast at a time.
_ROUND_TRIP_TEXT = "two red ladders, 12 saws\nand a café"


@contextmanager
def _loading(part: str, name: str, revision: str | None = None) -> Iterator[str]:
    """Yield `name` with `~` expanded, and turn any error in the body into an `InputError`."""
    try:
        yield str(Path(name).expanduser()) if name.startswith("~") else name
    except Exception as error:  # The errors of the Hub, tokenizers and safetensors share no base.
        at, fix = (
            "",
            "Give a Hub name such as EleutherAI/pythia-14m, or a folder saved by transformers.",
        )
        if revision:
            at = f" at revision {quote_short(revision)}"
            fix = "Give a Hub name, and in model.revision one of its branches, tags or commits."
        raise InputError(
            f"model.name: cannot load the {part} of {name!r}{at} ({first_line(error)})\n{fix} "
            "A private model needs HF_TOKEN, and a first download needs the network."
        ) from None


def resolve_commit(name: str, revision: str | None = None) -> str | None:
    """Return the commit that a Hub model's `revision` names now, or None for a local folder."""
    with _loading("config", name, revision) as source:
        return current_commit(source, revision)


def load_hf_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    """Load the config, and refuse a model that cannot be trained. No weights are downloaded."""
    with _loading("config", name) as source:
        is_adapter = Path(source, ADAPTER_CONFIG).exists()
    if is_adapter:
        raise InputError(
            f"model.name: {name!r} is a LoRA adapter, where a whole model is needed. Give its base "
            "model, or what `finetune export RUN --to DIR --merge` writes."
        )
    with _loading("config", name, revision):
        entries = PreTrainedConfig.get_config_dict(source, revision=revision)[0]
    require_known_type(name, entries)
    architecture = _read_config(name, revision)
    require_causal_lm(name, architecture)
    if published_format(architecture) == "mxfp4" and not architecture.dtype:
        architecture.dtype = torch.bfloat16  # gpt-oss's config does not say what its files hold.
    return architecture


def _read_config(name: str, revision: str | None) -> PreTrainedConfig:
    with _loading("config", name, revision) as source:
        return transformers.AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )


def max_positions(architecture: PreTrainedConfig) -> int | None:
    """Return the model's context length, if its config gives one."""
    return getattr(architecture.get_text_config(), "max_position_embeddings", None)


def load_tokenizer(
    name: str, revision: str | None = None, *, repair: bool = True
) -> PreTrainedTokenizerBase:
    """Load the tokenizer. With `repair`, one that loses text is reloaded from tokenizer.json."""
    with _loading("tokenizer", name, revision) as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    if repair and not _round_trips(tokenizer):
        tokenizer = _reload_from_json(source, revision, tokenizer)
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or tokenizer.vocab_size < 8:
        raise InputError(f"model.name: {name!r} has no tokenizer files. Save them beside it.")
    if tokenizer.eos_token_id is None:
        raise InputError(f"model.name: the tokenizer of {name!r} has no eos_token. Give it one.")
    return tokenizer


def _round_trips(tokenizer: PreTrainedTokenizerBase) -> bool:
    ids = tokenizer(_ROUND_TRIP_TEXT, add_special_tokens=False)["input_ids"]
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() == _ROUND_TRIP_TEXT


def _reload_from_json(
    source: str, revision: str | None, loaded: PreTrainedTokenizerBase
) -> PreTrainedTokenizerBase:
    """Bypass the model's tokenizer class, which rebuilds the pipeline despite tokenizer.json."""
    with suppress(Exception):  # The file may be missing. The data check then reports the lost text.
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source, revision=revision)
        if tokenizer.eos_token and _round_trips(tokenizer):
            log.warning(
                "model.name: as a %s, its tokenizer loses text, so tokenizer.json is used as it is",
                type(loaded).__name__,
            )
            return tokenizer
    return loaded


def load_model(
    name: str,
    dtype: torch.dtype | None = torch.float32,
    quantization: str = "none",
    defer: bool = False,
    revision: str | None = None,
) -> PreTrainedModel:
    """Load the model on the CPU with eager attention, its matrices in `dtype`, the rest in fp32.

    A `dtype` of None is the half precision that the model's config names, or else fp32.
    With a `quantization`, or from a 4-bit checkpoint, the matrices that are to be quantized are
    deferred: they stay in the files until `storage.quantize` or `storage.dequantize` reads them.
    With `defer`, so are the blocks' other matrices.
    """
    commit = resolve_commit(name, revision)
    architecture = _read_config(name, commit)
    dtype = dtype or half_dtype_or_fp32(architecture.dtype)
    is_published = published_format(architecture) != "none"
    with _loading("weights", name, commit) as source:
        defers = defer or is_published or quantization != "none"
        paths = safetensors_files(source, commit) if defers else []
    if paths:
        empty = empty_model(architecture)
        with _loading("weights", name, commit):
            model, report = _load_deferring(source, paths, empty, dtype, quantization, defer)
            model.generation_config = _read_generation_config(source, commit)
    elif is_published:
        raise InputError(
            f"model.name: {name!r} has no safetensors files, which a 4-bit checkpoint needs. Save "
            "it again with transformers, or give the unquantized model."
        )
    else:
        if defer:
            log.info("model.name: it has no safetensors files, so process 0 loads it whole")
        with _loading("weights", name, commit):
            model, report = auto_class(architecture).from_pretrained(
                source,
                revision=commit,
                dtype=dtype,
                attn_implementation="eager",
                # Hub kernels would enter the reference, and `train()` would undo our own forwards.
                use_kernels=False,
                trust_remote_code=False,
                output_loading_info=True,
            )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {name!r} lacks {len(missing)} of its weights, {missing[0]} among them. "
            "Give a whole checkpoint of a causal language model."
        )
    if unused := sorted(report["unexpected_keys"]):
        log.warning(
            "model.name: %s in %r are not used, and are left out of an exported model",
            *(join_names(unused, 3), name),
        )
    record_commit(model, commit)
    use_torch_kernels(model)
    cast_weights(model, dtype, text_only=False)
    _restore_fp32_buffers(model)
    return model


def _load_deferring(
    source: str,
    paths: list[str],
    empty: PreTrainedModel,
    dtype: torch.dtype,
    quantization: str,
    defer: bool,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Load all but the matrices that `load_model` defers, and return the loading report too.

    In a 4-bit checkpoint, `quantization` applies to what is neither in 4 bits nor in its skip list.
    """
    published, checkpoint = copy.deepcopy(empty.config), Checkpoint(paths, empty, dtype)
    deferrable = checkpoint.deferrable()
    formats = {key: matrix.format for key, matrix in deferrable.items() if matrix.format}
    for key in frozen_block_matrices(empty) if quantization != "none" else ():
        if not (is_skipped(published, key) or checkpoint.is_quantized(key)):
            formats[key] = quantization
    remove_quantization_config(empty.config)  # Or transformers would put in its own layers.
    model, report = checkpoint.load({k: v for k, v in deferrable.items() if defer or k in formats})
    if quantization != "none" or published_format(published) != "none":
        set_planned_formats(model, formats)
    copy_quantization_config(published, model.config)
    model.name_or_path = model.config.name_or_path = source
    return model, report


def _read_generation_config(source: str, revision: str | None) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(source, revision=revision)
    except OSError:
        return GenerationConfig.from_pretrained(
            source, "config.json", revision=revision, _from_model_config=True
        )


def _restore_fp32_buffers(model: PreTrainedModel) -> None:
    """Undo the rounding of buffers that the model computes, such as Gemma's embedding scale."""
    halves = (torch.float16, torch.bfloat16)
    rounded = {name for name, b in model.named_buffers(remove_duplicate=False) if b.dtype in halves}
    computed = rounded - model.state_dict().keys()
    with torch.random.fork_rng([]):
        exact = empty_model(model.config) if computed else model
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        values = (exact.get_buffer(name) if name in computed else buffer).clone()
        path, _, attribute = name.rpartition(".")
        # A loaded buffer is a view, and the compiler fails on one whose `.data` has been replaced.
        setattr(model.get_submodule(path), attribute, values.float() if name in rounded else values)


def empty_model(architecture: PreTrainedConfig) -> PreTrainedModel:
    """Build the model with eager attention, and with fp32 weights on the meta device."""
    with _loading("config", architecture.name_or_path), without_weights():
        model = auto_class(architecture).from_config(
            copy.deepcopy(architecture), dtype=torch.float32, attn_implementation="eager"
        )
    model.tie_weights()
    use_torch_kernels(model)
    return model


def filled_model(
    architecture: PreTrainedConfig, make_matrix: Callable[[str, torch.Size], Tensor]
) -> PreTrainedModel:
    """Build a model whose matrices are `make_matrix(name, shape)`, norms one, and biases zero."""

    def make_weight(name: str, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))
        return make_matrix(name, shape)

    fill_weights(model := empty_model(architecture), make_weight)
    return model


@torch.no_grad()
def require_finite_weights(model: nn.Module, name: str) -> None:
    """Reject a model with NaN or infinity in its weights, without allocating a full-size mask."""
    sources = _sources(model)

    def is_finite(weight: Tensor) -> bool:
        if weight in sources:
            return sources[weight].is_finite()
        return not weight.numel() or bool(torch.stack(torch.aminmax(weight)).isfinite().all())

    broken = [path for path, weight in model.named_parameters() if not is_finite(weight)]
    if broken:
        raise InputError(
            f"model.name: the weights of {name!r} hold NaN or infinity, in "
            f"{join_names(broken, 3)}. Download the model again, or give a checkpoint from before "
            "its training diverged."
        )


def digest_weights(model: nn.Module) -> str:
    """Hash the weights' values, whatever their dtype. Runs store the hash, so never change it.

    A matrix that the checkpoint has in 4 bits counts as its codes and its scales.
    """

    def digest(*tensors: Tensor) -> str:
        hashed = xxh3_128()
        for tensor in tensors:
            for chunk in tensor.detach().contiguous().view(-1).split(DIGEST_CHUNK):
                hashed.update(chunk.float().numpy().data)
        return hashed.hexdigest()

    def read_and_digest(source: Source) -> str:
        values, scales, *_ = source()
        if scales is None:
            return digest(transposed_like(source.module, values))
        return digest(values, scales)

    sources = _sources(model)
    with ThreadPoolExecutor(DIGEST_THREADS) as pool:
        digests = list(pool.map(digest, (w for w in model.parameters() if w not in sources)))
    with ThreadPoolExecutor(DEFERRED_DIGEST_THREADS) as pool:
        digests += pool.map(read_and_digest, sources.values())
    return xxh3_128_hexdigest("".join(sorted(digests)).encode())


def _sources(model: nn.Module) -> dict[Tensor, Source]:
    return {w: deferred(m)[name] for m, name, w in weight_slots(model) if name in deferred(m)}
