"""One training job, from its config to its saved model."""

import logging
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config import Config
from finetune.data.corpus import Corpus, load_corpus
from finetune.device import make_accelerator, resolve_precision
from finetune.errors import InputError, ParityError, RunError, first_line
from finetune.export import export_model
from finetune.memory.allocator import probe_allocator
from finetune.model.load import load_architecture, load_model, load_tokenizer
from finetune.prepare import prepare
from finetune.run_folder import RunFolder
from finetune.summary import summarize
from finetune.tracking import Mode, Tracker, resolve_mode
from finetune.trainer import Metrics, Trainer

log = logging.getLogger(__name__)


def run_job(config: Config, expandable_requested: bool = False) -> dict[str, Any]:
    """Train, and return the summary. Whatever is cheap to check comes before the weights."""
    accelerator = make_accelerator()
    resolve_precision(config.train.precision, accelerator.device)
    mode = resolve_mode(config.wandb.mode)
    architecture = load_architecture(config.model.name)
    tokenizer = load_tokenizer(config.model.name)
    corpus = load_corpus(config, tokenizer)
    _require_fit(corpus, architecture)
    with RunFolder(config) as folder:
        if summary := folder.earlier_result():
            log.info(
                "output: this run has already finished in %s; nothing was changed", folder.path
            )
            return summary
        if accelerator.device.type == "cuda":
            probe_allocator(accelerator.device, expandable_requested)
        model = load_model(config.model.name)
        try:
            return _train(config, corpus, model, tokenizer, accelerator, folder, mode)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{first_line(error)}\nLower train.micro_batch_size, or use a larger GPU."
            ) from None


def _require_fit(corpus: Corpus, architecture: PreTrainedConfig) -> None:
    config = architecture.get_text_config()
    longest = corpus.shape(1).longest_example
    if longest > (positions := getattr(config, "max_position_embeddings", longest)):
        raise InputError(
            f"data.max_length: an example has {longest} tokens, but the model has {positions} "
            f"positions. Set data.max_length={positions}."
        )
    highest = max(e.input_ids.max() for row in (*corpus.train, *corpus.eval) for e in row)
    if highest >= config.vocab_size:
        raise InputError(
            f"model.name: the tokenizer gives token {highest}, but the model has only "
            f"{config.vocab_size}. Save the model with its own tokenizer."
        )


def _train(
    config: Config,
    corpus: Corpus,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    accelerator: Accelerator,
    folder: RunFolder,
    mode: Mode,
) -> dict[str, Any]:
    prepared = prepare(config, corpus, model, accelerator)
    tracker = Tracker(config, mode, folder.path, prepared.choices)

    def publish(metrics: Metrics) -> None:
        folder.append_metrics(metrics)
        tracker.log(metrics)

    def save(status: str) -> dict[str, Any]:
        export_model(model, tokenizer, folder.model)
        summary = summarize(trainer.history) | {"choices": prepared.choices}
        folder.write_state(status, summary)
        return summary | {"model": str(folder.model)}

    trainer = Trainer(config, corpus, prepared, publish)
    exit_status = RunError.exit_status
    try:
        folder.begin()
        trainer.train()
        summary = save("finished")
        exit_status = 0
        return summary
    except ParityError as error:
        save("parity_failed")
        exit_status = error.exit_status
        raise ParityError(f"{error} The weights so far are in {folder.model}.") from None
    finally:
        tracker.finish(exit_status)
