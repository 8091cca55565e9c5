"""The arguments of `finetune bench`, and the model shapes and peers that they can name."""

import argparse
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


# The published architectures, as in their config.json.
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
}
DEFAULT_SHAPE = "pythia-1.4b"


class Peer(NamedTuple):
    """A baseline that trains the transformers model: in fp32 under autocast, or all in bf16."""

    title: str
    attention: str = "sdpa"
    bf16_weights: bool = False
    compiled: bool = False
    liger: bool = False


PEERS = {
    "eager": Peer("transformers eager", attention="eager"),
    "sdpa": Peer("transformers SDPA"),
    "sdpa-bf16": Peer("SDPA, bf16 weights", bf16_weights=True),
    "sdpa-compiled": Peer("SDPA, compiled", compiled=True),
    "liger": Peer("Liger, bf16 weights", bf16_weights=True, liger=True),
}
ATTENTION_LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)
WARM_UP_STEPS = 2
RANDOM = "random"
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


def _length(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 16 <= int(text) <= 2**17):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length from 16 to {2**17}")
    return int(text)
