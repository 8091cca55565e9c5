"""Write the model card, which is the README.md of a saved model or adapter."""

import re
from pathlib import PurePath

import yaml

from finetune.artifacts.export.provenance import BeganFrom, Provenance
from finetune.artifacts.report.summary import describe_parity, format_number
from finetune.utils.text import printable

FILE = "README.md"
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")
_PROMPTING = {
    "chat": "Prompt it with `tokenizer.apply_chat_template(messages, add_generation_prompt=True)`.",
    "raw": "Prompt it with bare text, laid out as in its training data, and no chat template.",
}
_LOADING_AN_ADAPTER = (
    "Load it with {}, which also makes room for any new tokens. PEFT keeps the base model's stop "
    "tokens, so pass this folder's `GenerationConfig` to `generate`."
)
_KINDS = {
    "model": "A full fine-tune of {}.",
    "adapter": "A LoRA adapter for {}.",
    "merged model": "{} with a LoRA adapter merged into it.",
}
_OBJECTIVES = {"dpo": "DPO", "simpo": "SimPO", "orpo": "ORPO", "kto": "KTO"}


def render_card(provenance: Provenance, base_class: str | None = None) -> str:
    """Return the card's Markdown. Local models and data are named without their folders.

    `base_class` is the class of an adapter's base, if AutoModelForCausalLM's does not fit it.
    """
    loader = "`peft.AutoPeftModelForCausalLM`"
    if base_class:
        loader = f"`peft.AutoPeftModel` (the base must be a `{base_class}`)"
    base = PurePath(provenance.base.name)
    on_hub, is_adapter = not base.is_absolute(), provenance.kind == "adapter"
    front_matter = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": provenance.base.name if on_hub else None,
        "datasets": list(dict.fromkeys(data.name for data in provenance.data if data.on_hub)),
    }
    name = _escape(provenance.base.name if on_hub else base.name)
    about = _KINDS[provenance.kind].format(name)
    if objective := _OBJECTIVES.get(provenance.objective):
        about += f" It was trained with {objective}."
    elif teacher := provenance.settings.get("distill.teacher"):
        about += f" It was trained by distillation from {_escape(teacher)}."
    if provenance.dtype:
        about += f" It was saved in {provenance.dtype} after the figures below were measured."
    if provenance.kind == "merged model" and provenance.trained_in_nf4:
        about += " The figures are those of the adapter on 4-bit weights, before the merge."
    if provenance.base.quantization == "fp8":
        about += " The figures are those of the adapter on the base model's weights in fp8."
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in front_matter.items() if value})}---",
        f"# {name}, fine-tuned",
        f"{about} The base model's licence applies, and so do those of the data.",
        *([f"**{provenance.warning}**"] if provenance.warning else []),
        _PROMPTING[provenance.prompt_format],
        *([_LOADING_AN_ADAPTER.format(loader)] if is_adapter else []),
        "## Training",
        "\n".join(["| | |", "|---|---|", *(f"| {a} | {b} |" for a, b in _figures(provenance))]),
        "A parity check compares the loss and the gradient of training with those of the stock "
        "transformers model in fp32.",
        "## Settings",
        f"```yaml\n{yaml.safe_dump(provenance.settings, sort_keys=False)}```",
    ]
    return "\n\n".join(parts) + "\n"


def _figures(provenance: Provenance) -> list[tuple[str, str]]:
    rows = [("steps", f"{provenance.step:,}")]
    earlier, label = provenance.began_from, "began from"
    while earlier:
        rows.append((label, _describe_adapter(earlier)))
        earlier, label = earlier.began_from, "which began from"
    for data in provenance.data:
        size = f"{data.examples:,} examples, {data.tokens:,} tokens"
        rows.append(("held-out data" if data.held_out else "data", f"{_escape(data.name)}: {size}"))
    losses = provenance.eval_loss
    steps = sorted({min(losses), max(losses)}) if losses else []
    measured = ", ".join(f"{format_number(losses[step], '.4f')} at step {step:,}" for step in steps)
    parity = describe_parity(provenance.parity.model_dump() if provenance.parity else None)
    return [*rows, ("held-out loss", measured or "not measured"), ("parity", parity)]


def _describe_adapter(adapter: BeganFrom) -> str:
    text = f"the adapter {_escape(adapter.name)}"
    if adapter.step is None:
        return text
    data = ", ".join(_escape(source.name) for source in adapter.data if not source.held_out)
    return f"{text}, at step {adapter.step:,} of {adapter.objective} on {data}"


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))
