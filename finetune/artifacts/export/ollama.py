"""Write the Modelfile with which Ollama prompts a model as training did.

What this module assumes of Ollama was observed in the version `VERSION`.
"""

import json
import logging
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from finetune.artifacts.export import go_template
from finetune.artifacts.export.companions import GENERATION_CONFIG, TOKENIZER_CONFIG, Files
from finetune.artifacts.export.provenance import Provenance
from finetune.data.chat.template import ChatTemplate
from finetune.data.tokenizer import leading_special_ids
from finetune.models.multimodal import auto_class
from finetune.utils.errors import InputError
from finetune.utils.text import quote_short

log = logging.getLogger(__name__)

FILE, VERSION = "Modelfile", "0.24"
TOKENIZER, SENTENCEPIECE = "tokenizer.json", "tokenizer.model"
INPUTS = (GENERATION_CONFIG, TOKENIZER_CONFIG, TOKENIZER, SENTENCEPIECE)  # of `ollama_files`
MIN_CONTEXT = 4096  # the least that Ollama gives a model by default
# Ollama would otherwise sample at 0.8 from the top 40 tokens, and penalize repeated ones.
GREEDY = {"temperature": 0, "repeat_penalty": 1, "top_k": 0, "top_p": 1}

# A small model of each of these classes had the same log-probabilities in Ollama and transformers.
TESTED = frozenset(
    f"{name}ForCausalLM" for name in ("Cohere", "Gemma2", "Gemma3", "Llama", "Olmo3", "Qwen2")
)
_OTHER_CAUSAL = (
    *("DeepseekV3", "Gemma", "Glm4MoeLite", "Lfm2", "Lfm2Moe", "Ministral3", "Phi3", "Qwen3Next"),
)
_MULTIMODAL = (
    *("Gemma3", "Gemma3n", "GlmOcr", "Lfm2Vl", "Llama4", "Mistral3", "Mllama", "Qwen2_5_VL"),
    *("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"),
)
IMPORTABLE = TESTED.union(
    (f"{name}ForCausalLM" for name in _OTHER_CAUSAL),
    (f"{name}ForConditionalGeneration" for name in _MULTIMODAL),
)
# Ollama imports these too, but cannot load the result, or prompts it with code of its own.
_NOT_LOADING = ("GptOssForCausalLM", "MixtralForCausalLM")
_IGNORING_TEMPLATES = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration", "LagunaForCausalLM")
_USE_GGUF = "Export it with --merge instead, and convert that to GGUF with llama.cpp."
_USE_NEW_ENGINE = "Start its server with OLLAMA_NEW_ENGINE=1, which corrects that for {}"


def require_importable(architecture: PreTrainedConfig) -> None:
    """Refuse a model that Ollama cannot import from safetensors, or prompt with a template."""
    name = _class_name(architecture)
    # Ollama gives every Phi-3 the tensors of LongRoPE, and cannot load empty ones.
    is_short_phi = name == "Phi3ForCausalLM" and "long_factor" not in architecture.rope_parameters
    if name in _IGNORING_TEMPLATES:
        fault = f"prompts a {name} in its own way, and would ignore the template of training"
    elif name in _NOT_LOADING or is_short_phi:
        fault = f"cannot load a {name}{' without LongRoPE' * is_short_phi} that it has imported"
    elif name not in IMPORTABLE:
        fault = f"cannot import a {name} from safetensors"
    else:
        return
    raise InputError(f"--ollama: Ollama {VERSION} {fault}. {_USE_GGUF}")


def _class_name(architecture: PreTrainedConfig) -> str:
    """Return the name of the class that an export names, by which Ollama picks its converter."""
    mapping = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    if auto_class(architecture) is transformers.AutoModelForCausalLM:
        mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return mapping[type(architecture)].__name__


def ollama_files(
    architecture: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    files: Files,
    provenance: Provenance,
) -> Files:
    """Return the Modelfile, and the tokenizer's files that Ollama needs added or changed.

    `files` holds those of `INPUTS` that the export has.
    """
    if (name := _class_name(architecture)) not in TESTED:
        log.warning(
            "--ollama: Ollama's answers have not been tested for a %s. Compare a few with those "
            "of `finetune generate`",
            name,
        )
    added = _vocabulary_files(tokenizer, files, name)
    system = provenance.system_prompt
    is_plain = system is None or _fits_modelfile(system)
    if provenance.prompt_format == "raw":
        source = go_template.BARE_TEXT
        log.info("--ollama: the prompt is the last message as bare text, as in training")
    else:
        chat = ChatTemplate(tokenizer, tokenizer.chat_template, provenance.template_date)
        template, limits = go_template.translate(chat, system)
        for limit in limits:
            log.warning("--ollama: %s", limit)
        # Ollama adds a BOS if the tokenizer's config says so, even before a template's own.
        if leading_special_ids(tokenizer):
            if shorter := template.without_prefix(tokenizer.bos_token or "\0"):
                template = shorter
            else:
                config = json.loads(files[TOKENIZER_CONFIG]) | {"add_bos_token": False}
                added[TOKENIZER_CONFIG] = json.dumps(config, indent=2).encode()
        source = template.source(None if is_plain else system)

    lines = ["FROM .", f'TEMPLATE """{source}"""']
    lines += [f'SYSTEM """{system}"""'] if system and is_plain else []
    lines += [f'PARAMETER stop """{token}"""' for token in _stop_tokens(tokenizer, files)]
    lines += [f"PARAMETER {key} {value}" for key, value in GREEDY.items()]
    if (length := provenance.settings.get("data.max_length") or 0) > MIN_CONTEXT:
        lines.append(f"PARAMETER num_ctx {length}")
    return added | {FILE: ("\n".join(lines) + "\n").encode()}


def _fits_modelfile(text: str) -> bool:
    """Return True if `text` can stand in triple quotes, inside which nothing can be escaped."""
    return '"""' not in text and all(c.isprintable() or c in "\n\t" for c in text)


def _stop_tokens(tokenizer: PreTrainedTokenizerBase, files: Files) -> list[str]:
    ids = json.loads(files.get(GENERATION_CONFIG, b"{}")).get("eos_token_id")
    ids = [*([ids] if isinstance(ids, int) else ids or ()), tokenizer.eos_token_id]
    tokens = list(filter(None, (tokenizer.decode([i]) for i in dict.fromkeys(ids))))
    if unfit := [token for token in tokens if not _fits_modelfile(token)]:
        raise InputError(
            f"--ollama: a Modelfile cannot hold the stop token {quote_short(unfit[0])}. {_USE_GGUF}"
        )
    return tokens


def _vocabulary_files(tokenizer: PreTrainedTokenizerBase, files: Files, model_class: str) -> Files:
    """Check that Ollama can read the vocabulary, and return any file that it needs for that.

    Ollama prefers tokenizer.model, and then takes added tokens only from added_tokens.json, which
    transformers no longer writes. It takes any tokenizer.json for byte-level BPE.
    """
    if SENTENCEPIECE in files:
        adds_space = tokenizer.tokenize(f"{tokenizer.eos_token}a")[1].startswith("\u2581")
        if not adds_space and not model_class.startswith("Gemma3"):
            log.warning(
                "--ollama: Ollama puts a space after each special token, and training did not. %s",
                _USE_NEW_ENGINE.format("Llama and Gemma 2"),
            )
        size = tokenizer.vocab_size
        added = {token: i for token, i in tokenizer.get_added_vocab().items() if i >= size}
        return {"added_tokens.json": json.dumps(added, indent=2).encode()} if added else {}
    rules = json.loads(files.get(TOKENIZER, b"{}"))
    first: dict[str, Any] = rules.get("pre_tokenizer") or {}
    steps = {step.get("type") for step in first.get("pretokenizers", [first])}
    if "ByteLevel" not in steps or rules["model"].get("type", "BPE") != "BPE":
        raise InputError(
            f"--ollama: Ollama would misread this tokenizer, which is no byte-level BPE and has no "
            f"{SENTENCEPIECE}. Put the base model's {SENTENCEPIECE} into the model's folder."
        )
    if "Split" not in steps:
        log.warning(
            "--ollama: Ollama does not recognize this tokenizer, and splits text such as \"it's "
            '($5)" into other tokens than training did. %s',
            _USE_NEW_ENGINE.format("Llama"),
        )
    return {}
