"""The arguments of `finetune bench`, and the model shapes and peers that they can name."""

import argparse
import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


def _neox(hidden_size: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "gpt_neox",
        "vocab_size": 50304,
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "dtype": "float16",
    }


def _llama(hidden_size: int, intermediate_size: int, layers: int, tied: bool) -> dict[str, Any]:
    return _neox(hidden_size, layers, heads=32) | {
        "model_type": "llama",
        "vocab_size": 128256,
        "intermediate_size": intermediate_size,
        "num_key_value_heads": 8,
        "tie_word_embeddings": tied,
        "dtype": "bfloat16",
    }


def _decoder(
    model_type: str, vocab_size: int, layers: int, widths: tuple[int, int], heads: tuple[int, int]
) -> dict[str, Any]:
    """Take `widths` as (hidden_size, intermediate_size), and `heads` as (query, KV) heads."""
    return {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "num_hidden_layers": layers,
        "hidden_size": widths[0],
        "intermediate_size": widths[1],
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "dtype": "bfloat16",
    }


def _qwen3(layers: int, widths: tuple[int, int], heads: int) -> dict[str, Any]:
    config = _decoder("qwen3", 151936, layers, widths, (heads, 8))
    return config | {"head_dim": 128, "tie_word_embeddings": True, "rope_theta": 1e6}


_GEMMA_3_1B = _decoder("gemma3_text", 262144, 26, (1152, 6912), (4, 1)) | {"sliding_window": 512}
_GEMMA_4_E2B = _decoder("gemma4_text", 262144, 35, (1536, 6144), (8, 1)) | {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
_PHI_4_MINI = _decoder("phi3", 200064, 32, (3072, 8192), (24, 8)) | {
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "sliding_window": 262144,
    "pad_token_id": 199999,
    "rope_parameters": {
        "rope_type": "longrope",
        "factor": 32.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 48,
        # These approximate the published factors, which apply only beyond 4,096 tokens.
        "long_factor": [32 ** min(index / 31, 1) for index in range(48)],
    },
}
_QWEN_3_5_08B = _decoder("qwen3_5_text", 248320, 24, (1024, 3584), (8, 2)) | {
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
_QWEN_3_30B_A3B = _decoder("qwen3_moe", 151936, 48, (2048, 6144), (32, 4)) | {
    "head_dim": 128,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
}
_GPT_OSS_20B = _decoder("gpt_oss", 201088, 24, (2880, 2880), (64, 8)) | {
    "num_local_experts": 32,
    "max_position_embeddings": 131072,
    "router_aux_loss_coef": 0.9,
    "pad_token_id": 199999,
}
_OLMO_2_1B = _decoder("olmo2", 100352, 16, (2048, 8192), (16, 16)) | {
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e5,
    "pad_token_id": 100277,
}

# The published architectures, as in their config.json, less what transformers' defaults give.
# A multimodal checkpoint is represented by its text model.
SHAPES = {
    "pythia-14m": _neox(128, 6, 4),
    "pythia-70m": _neox(512, 6, 8),
    "pythia-160m": _neox(768, 12, 12),
    "pythia-410m": _neox(1024, 24, 16),
    "pythia-1.4b": _neox(2048, 24, 16),
    "pythia-2.8b": _neox(2560, 32, 32),
    "pythia-6.9b": _neox(4096, 32, 32),
    "pythia-12b": _neox(5120, 36, 40),
    "neox-20b": _neox(6144, 44, 64),
    "llama-3.2-1b": _llama(2048, 8192, 16, tied=True),
    "llama-3.1-8b": _llama(4096, 14336, 32, tied=False),
    "llama-3.1-70b": _llama(8192, 28672, 80, tied=False) | {"num_attention_heads": 64},
    "gemma-3-1b": _GEMMA_3_1B,
    "gemma-4-e2b": _GEMMA_4_E2B,
    "phi-4-mini": _PHI_4_MINI,
    "qwen3-0.6b": _qwen3(28, (1024, 3072), 16),
    "qwen3-1.7b": _qwen3(28, (2048, 6144), 16),
    "qwen3-4b": _qwen3(36, (2560, 9728), 32),
    "qwen3.5-0.8b": _QWEN_3_5_08B,
    "qwen3-30b-a3b": _QWEN_3_30B_A3B,
    "gpt-oss-20b": _GPT_OSS_20B,
    "olmo-2-1b": _OLMO_2_1B,
}
DEFAULT_SHAPE = "pythia-1.4b"


def shape_config(shape: str, seq_len: int, layers: int | None = None) -> dict[str, Any]:
    """Return a shape's config for rows of `seq_len` tokens, cut to its first `layers` layers."""
    config = copy.deepcopy(SHAPES[shape])
    config["max_position_embeddings"] = max(config.get("max_position_embeddings", 0), seq_len)
    if layers:
        dropped, config["num_hidden_layers"] = config["num_hidden_layers"] - layers, layers
        if "layer_types" in config:
            del config["layer_types"][layers:]
        if "num_kv_shared_layers" in config:  # These are the last layers.
            config["num_kv_shared_layers"] = max(config["num_kv_shared_layers"] - dropped, 0)
    return config


class Peer(NamedTuple):
    """A baseline that trains the transformers model: in fp32 under autocast, or all in bf16."""

    title: str
    attention: str | None = None  # None picks the fastest, which is SDPA for most models.
    bf16_weights: bool = False
    compiled: bool = False
    liger: bool = False
    unsloth: bool = False
    limit_gib: float | None = None
    nf4: bool = False  # Only Unsloth has this and the next.
    checkpointing: bool = False


PEERS = {
    "eager": Peer("transformers eager", attention="eager"),
    "sdpa": Peer("transformers SDPA"),
    "sdpa-bf16": Peer("SDPA, bf16 weights", bf16_weights=True),
    "sdpa-compiled": Peer("SDPA, compiled", compiled=True),
    "liger": Peer("Liger, bf16 weights", bf16_weights=True, liger=True),
    "unsloth": Peer("Unsloth", bf16_weights=True, unsloth=True),
}
PEER_ATTENTION = ("sdpa", "flex_attention", "eager")  # transformers' own, without Hub kernels
ATTENTION_LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)
WARM_UP_STEPS = 2
RANDOM = "random"
OUT_OF_MEMORY = "out of memory"  # a peer's `failure`
DEFAULTS = {
    "model.name": RANDOM,
    "data.train": RANDOM,
    "train.batch_size": 32,
    "train.steps": 8,
    "output": "runs/bench",
}


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        choices=SHAPES,
        help=f"random weights of this shape ({DEFAULT_SHAPE}, unless model.name is given)",
    )
    parser.add_argument("--layers", type=int, metavar="N", help="keep the shape's first N layers")
    parser.add_argument(
        "--lengths",
        choices=("full", "mixed"),
        help="random examples that each fill a row (the default), or of all lengths up to that",
    )
    parser.add_argument(
        "--peers",
        type=partial(_comma_list, _peer),
        metavar="LIST",
        help=f"some of {','.join(PEERS)}, or none (all that can run the model)",
    )
    parser.add_argument(
        "--peer-attention",
        choices=PEER_ATTENTION,
        help="the attention of every peer but eager (the fastest that it has for the model)",
    )
    parser.add_argument(
        "--peer-limit-gib",
        type=_gib,
        metavar="GIB",
        help="the GPU memory that each peer may reserve (all of it; memory.limit_gib is only ours)",
    )
    parser.add_argument(
        "--attention",
        type=partial(_comma_list, _length),
        metavar="LIST",
        help="the row lengths at which to time each attention backend alone, or none "
        f"({ATTENTION_LENGTHS[0]} to {ATTENTION_LENGTHS[-1]}; on a CPU, the first)",
    )


def _comma_list(parse: Callable[[str], Any], text: str) -> list[Any]:
    items = () if text == "none" else text.split(",")
    return list(dict.fromkeys(parse(item.strip()) for item in items))


def _peer(name: str) -> str:
    if name not in PEERS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS)}")
    return name


def _gib(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB above 0")
    return value


def _length(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 16 <= int(text) <= 2**17):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length from 16 to {2**17}")
    return int(text)
