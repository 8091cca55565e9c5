"""Load the teacher of a distillation run, or say what is wrong with `distill.teacher`."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config import Config
from finetune.config.schema import LoraConfig, ModelConfig
from finetune.models import load
from finetune.models.storage import half_dtype_or_fp32
from finetune.utils.errors import InputError
from finetune.utils.text import join_names


@contextmanager
def about_teacher() -> Iterator[None]:
    """Have the errors of code that serves any model name the teacher's keys."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("model.name", "distill.teacher")
        error.args = (message.replace("model.quantization", "distill.quantization"),)
        raise


def teacher_config(config: Config) -> Config:
    """Return the run's config with the teacher as its model, and without adapters or a teacher."""
    assert config.distill.teacher
    model = ModelConfig(name=config.distill.teacher, quantization=config.distill.quantization)
    distill = config.distill.model_copy(update={"teacher": None})
    return config.model_copy(update={"model": model, "lora": LoraConfig(), "distill": distill})


def teacher_architecture(config: Config) -> PreTrainedConfig:
    """Load the teacher's config. No weights are downloaded."""
    with about_teacher():
        return load.load_hf_config(teacher_config(config).model.name)


def load_teacher(config: Config, defer: bool) -> PreTrainedModel:
    """Load the teacher on the CPU. `load_model` explains `defer`."""
    model = teacher_config(config).model
    dtype = half_dtype_or_fp32(teacher_architecture(config).dtype)
    with about_teacher():
        teacher = load.load_model(model.name, dtype, model.quantization, defer)
        load.require_finite_weights(teacher, model.name)
    return teacher


def require_same_vocabulary(
    config: Config, tokenizer: PreTrainedTokenizerBase, new_tokens: list[int]
) -> None:
    """Refuse a teacher whose tokens differ from `tokenizer`'s, which has the data's `new_tokens`.

    Rows that only pad an embedding are no tokens, so they may differ.
    """
    name = teacher_config(config).model.name
    with about_teacher():
        theirs = {index: token for token, index in load.load_tokenizer(name).get_vocab().items()}
    ours = {index: token for token, index in tokenizer.get_vocab().items()}
    if not (differing := sorted({index for index, _ in ours.items() ^ theirs.items()})):
        return
    if set(differing) <= set(new_tokens):
        raise InputError(
            f"distill.teacher: the data adds {join_names(ours[index] for index in differing)} to "
            f"the tokenizer, which {name!r} has never learned and so cannot teach. Fine-tune the "
            "teacher on this data first, or use a data.chat_template and data.special_tokens that "
            "add no tokens."
        )
    first = differing[0]
    tokens = [repr(side[first]) if first in side else "no token" for side in (theirs, ours)]
    fix = "Give a teacher with the student's tokenizer, such as a larger model of its family"
    if not ours.keys() & set(differing):
        fix += ", or add the teacher's further tokens, in order, with data.special_tokens"
    raise InputError(
        f"distill.teacher: the tokenizer of {name!r} differs from the student's in "
        f"{len(differing):,} ids. Id {first} is {tokens[0]} to the teacher, and {tokens[1]} to the "
        f"student. {fix}."
    )


def require_readable(architecture: PreTrainedConfig, longest: int, highest_token: int) -> None:
    """Refuse a teacher with too few positions for the `longest` example, or too few tokens."""
    if longest > (positions := load.max_positions(architecture) or longest):
        raise InputError(
            f"distill.teacher: it has {positions} positions, but an example has {longest} tokens. "
            f"Set data.max_length={positions}, or give a teacher with a longer context."
        )
    if highest_token >= (vocab_size := architecture.get_text_config().vocab_size):
        raise InputError(
            f"distill.teacher: the data has token {highest_token}, but the teacher has only "
            f"{vocab_size}. Save it with an embedding that covers its tokenizer."
        )
