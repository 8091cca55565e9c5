"""`finetune init --from`: translate another trainer's config, check it here, and write it.

A translation depends on the model and the data, and reading those needs a translation. So the
file is translated again whenever more is known. What cannot be reached is listed as not checked.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from finetune.cli import init
from finetune.cli.plan import plan_report
from finetune.config import Config, with_values
from finetune.config.commented import comment_lines, commented_yaml
from finetune.config.foreign.ledger import Facts, Packing, Refusal
from finetune.config.foreign.listing import describe
from finetune.config.foreign.translate import Request, given_values
from finetune.config.schema import LoraConfig, dotted_values
from finetune.data.formats.records import Cells, columns_of, is_message_list
from finetune.data.io.preference_layouts import detector_for
from finetune.data.io.readers import READERS
from finetune.data.io.records import ReadContext
from finetune.data.io.sources import locate
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.data.packing.match_batch import TOLERANCE, rows_for_batch
from finetune.data.packing.sampler import Sampler
from finetune.data.pins import Pins
from finetune.data.suggest import suggest_objective
from finetune.models import packs
from finetune.models.load import empty_model, load_hf_config, load_tokenizer
from finetune.models.lora.selection import all_expert_matrices, targets
from finetune.training.inputs import Inputs, load_inputs
from finetune.utils.durable import replace_text
from finetune.utils.errors import BadRecord, InputError
from finetune.utils.text import printable

log = logging.getLogger(__name__)

MAX_SCORED_EVALS = 20  # With more evaluations than this, generating at each would be slow.
_START = ("model", "lora", "distill")  # the sections that resolving a starting point changes


def init_from(request: Request, resolve: Callable[[Config], Config]) -> dict[str, Any]:
    draft = _Draft(request, resolve)
    log.info("--from: %s is a config of %s", request.foreign.path, request.foreign.trainer)
    try:
        report = draft.check()
        translation = draft.translation
        report |= {
            "from": str(translation.path),
            "trainer": translation.trainer,
            "settings": [entry._asdict() for entry in translation.entries],
            "notes": translation.notes,
            "not_checked": draft.not_checked,
        }
        text = comment_lines(
            [*describe(report), *filter(None, (report["about"], report["memory"]))]
        )
        replace_text(request.target, text + commented_yaml(draft.config, draft.comments()))
    except BaseException:
        draft.remove_template()
        raise
    return report


class _Draft:
    """The translation so far, which is made again whenever `learn` adds to the facts."""

    def __init__(self, request: Request, resolve: Callable[[Config], Config]) -> None:
        self._request, self._resolve = request, resolve
        self._facts = Facts(gpus=max(torch.cuda.device_count(), 1))
        self._added: dict[str, str] = {}  # the comments of keys that the file did not ask for
        self._wrote_template = False
        self._start: tuple[Config, Config] | None = None  # a config, and the same once resolved
        self.not_checked: list[str] = []
        self.translation, self.config = request.translate(self._facts)

    def check(self) -> dict[str, Any]:
        """Complete the translation from the model and the data, and return what a run would be."""
        target = self._request.target
        report: dict[str, Any] = {"path": str(target), "steps": None, "examples_per_step": None}
        report |= {"about": None, "memory": None, "metric": None}
        corpus = plan = None
        with self._checking("The data, and so the number of steps"):
            self._read_first_record()
        with self._checking("The model, and so the tokens, steps and memory"):
            self._read_model()
        self._write_template()
        if not self.not_checked:
            with self._checking("The data's tokens, and so the number of steps"):
                inputs, corpus = self._read_data()
                report["metric"] = self._add_metric(inputs, corpus)
                report["steps"] = self._facts.steps
                report["examples_per_step"] = _examples_per_step(self.config, corpus)
        if self._facts.special_tokens is not None:
            with self._checking("The memory"):
                plan = plan_report(self.config, self._facts.gpus)
                report["memory"] = init.describe_memory(plan)
                if not plan["fits"]:
                    report["memory"] += " It does NOT fit. `finetune plan` lists the choices."
        if corpus and plan:
            report["about"] = init.describe_run(self.config, corpus, plan)
        return report | {"commands": init.next_commands(self.config, target, report["metric"])}

    def comments(self) -> dict[str, str]:
        """Return the keys to write, each with where its value comes from."""
        request = self._request
        given = given_values(request.options, request.overrides)
        comments = {"output": init.COMMENTS["output"], **self.translation.comments, **self._added}
        if self._start:  # A run or an adapter as the model brings settings of its own.
            before = dotted_values(request.translate(self._facts)[1])
            changed = [k for k, value in dotted_values(self.config).items() if value != before[k]]
            comments = (
                dict.fromkeys(changed, "as the model that is trained further has it") | comments
            )
        return comments | dict.fromkeys(given, "from the command line")

    def remove_template(self) -> None:
        if self._wrote_template:
            self.translation.template_path.unlink(missing_ok=True)

    def _learn(self, **facts: Any) -> None:
        self._facts = self._facts._replace(**facts)
        self.translation, self.config = self._request.translate(self._facts)
        if self._start:
            self.config = self._resolved()

    def _resolved(self) -> Config:
        """Return the config with a run or an adapter resolved, reusing the last result."""
        config = self.config
        if not self._start or any(getattr(config, n) != getattr(self._start[0], n) for n in _START):
            self._start = config, self._resolve(config)
        return config.model_copy(update={name: getattr(self._start[1], name) for name in _START})

    @contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except InputError as error:
            self.not_checked.append(f"{what}. {' '.join(str(error).split())}")

    def _write_template(self) -> None:
        if (text := self.translation.template_text) is not None:
            replace_text(self.translation.template_path, text)
            self._wrote_template = True

    def _read_model(self) -> None:
        from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

        model = self._resolved().model
        architecture = load_hf_config(model.name, model.revision)
        tokenizer = load_tokenizer(model.name, model.revision)
        empty = empty_model(architecture)
        self._learn(
            default_lora_targets=USUAL.get(architecture.model_type),
            linear_layers=tuple(targets(empty, LoraConfig())),
            has_experts=bool(all_expert_matrices(empty)),
            chat_template=str(tokenizer.chat_template or ""),
            special_tokens=tokenizer.special_tokens_map,
        )

    def _read_first_record(self) -> None:
        record = _first_record(self.config)
        self._learn(
            columns=tuple(record),
            conversational=any(map(is_message_list, record.values())),
            data_objective=suggest_objective(self.config.data),
        )

    def _read_data(self) -> tuple[Inputs, Corpus]:
        inputs = load_inputs(self.config)
        sources = inputs.data.sources
        self._learn(
            records=tuple(source["records"] for source in sources if source["key"] == "data.train"),
            overlong=sum(s["cut"] + s["split"] + s["dropped_overlong"] for s in sources),
        )
        can_pack = packs(inputs.architecture, self.config.train.fast_path)
        corpus = inputs.corpus if self.config == inputs.config else self._corpus(inputs, can_pack)
        if can_pack:
            corpus = self._pack(inputs, corpus)
        elif self.config.data.packing:
            self._learn(can_pack=False)
        sampler = Sampler(corpus.train, self.config.train)
        self._learn(steps=sampler.steps, steps_per_epoch=sampler.steps_per_epoch)
        return inputs, corpus

    def _corpus(self, inputs: Inputs, can_pack: bool = True) -> Corpus:
        config = self.config if can_pack else with_values(self.config, {"data.packing": False})
        return build_corpus(inputs.data.train, inputs.data.eval, config)

    def _pack(self, inputs: Inputs, unpacked: Corpus) -> Corpus:
        """Turn a batch of examples into packed rows, if those keep its size and save padding."""
        config, translation = self.config, self.translation
        wanted, user = translation.examples_per_step, translation.user
        is_demanded = user.get("data.packing", False)
        if not wanted or "train.batch_size" in user or not user.get("data.packing", True):
            return unpacked
        if not config.train.shuffle and not is_demanded:  # Packing would change the order.
            return unpacked
        keeps_length = bool(self._facts.overlong) or "data.max_length" in user
        found = rows_for_batch(unpacked, config, wanted, translation.devices, keeps_length)
        if not (found.is_worthwhile or is_demanded):
            return unpacked
        self._learn(packing=Packing(found.rows, found.max_length, wanted))
        corpus = self._corpus(inputs)
        steps = Sampler(corpus.train, self.config.train).steps_per_epoch
        their_steps = math.ceil(len(corpus.train.examples) / config.group_size / wanted)
        if abs(steps / their_steps - 1) > TOLERANCE and not is_demanded:
            self._learn(packing=None)
            return unpacked
        mean = _examples_per_step(self.config, corpus)
        self._learn(packing=Packing(found.rows, found.max_length, mean))
        return corpus

    def _add_metric(self, inputs: Inputs, corpus: Corpus) -> str | None:
        """Suggest a metric, and set it unless it would take over a decision or slow the run."""
        config, user = self.config, self.translation.user
        if not init.has_answers(inputs, corpus):
            return config.eval.metric
        metric, max_new_tokens = init.metric_for(config, inputs, corpus)
        values: dict[str, Any] = {"eval.max_new_tokens": max_new_tokens}
        comment = init.OWN_METRIC
        evaluations = (self._facts.steps or 0) / (config.eval.every or math.inf)
        if metric and "eval.metric" not in user:
            if config.checkpoint.keep_best or config.eval.patience:
                comment = f"{metric} suits these answers, but would decide which step is best"
            elif evaluations > MAX_SCORED_EVALS:
                comment = f"{metric} suits these answers, but would generate at every evaluation"
            else:
                comment, values["eval.metric"] = init.METRIC_REASONS[metric], metric
        self._added = {"eval.metric": comment, "eval.max_new_tokens": init.MAX_NEW_TOKENS}
        self.config = with_values(config, {k: v for k, v in values.items() if k not in user})
        return metric


def _first_record(config: Config) -> Cells:
    """Return the first training record. A text file counts as one with the column `text`."""
    data = config.data
    file = locate(data.train, data, "data.train", Pins())[0][0]
    context = ReadContext(file, detector_for(data.train[0], data, "sft"), data.encoding)
    for _, content, _ in READERS[file.kind](context):
        if not isinstance(content, dict | str | BadRecord):
            return {"text": ""}
        with suppress(BadRecord):
            return {} if isinstance(content, BadRecord) else columns_of(content)
    return {}


def _examples_per_step(config: Config, corpus: Corpus) -> float:
    """Return the mean number of examples, or pairs, in a full step."""
    rows = min(config.train.batch_size, len(corpus.train))
    return len(corpus.train.examples) / config.group_size / len(corpus.train) * rows


def render(report: dict[str, Any]) -> str:
    return printable("\n".join(describe(report))) + "\n" + init.render(report)
