"""Suggest a config key for a typo, or for another trainer's name of a setting."""

import difflib
from collections.abc import Collection

from finetune.config.foreign import unmatched
from finetune.config.schema import dotted_keys

# What transformers, TRL, PEFT, axolotl, LLaMA-Factory, Unsloth and torchtune call our keys.
# Text after the key says how its meaning differs.
_OTHER_NAMES = {
    "model.name": "base_model model_name model_name_or_path model_id pretrained_model_name_or_path "
    "checkpoint_dir checkpointer tokenizer tokenizer_name",
    "model.revision": "model_revision revision_of_model",
    "model.adapter": "lora_model_dir adapter_name_or_path",
    "model.quantization, which can be nf4 or fp8": "load_in_4bit load_in_8bit quantization_bit "
    "quantization_config quantization_method bnb_4bit_quant_type quantize_base",
    "data.train": "dataset datasets dataset_name dataset_path dataset_dir train_dataset train_file "
    "data_files data_path",
    "data.eval": "eval_dataset test_datasets validation_file dataset_val",
    "data.eval_fraction": "val_set_size val_size test_size validation_split_percentage "
    "test_split_size",
    "data.max_examples": "max_samples max_train_samples num_samples",
    "data.subset": "dataset_config dataset_config_name",
    "data.split": "dataset_train_split train_split train_on_split",
    "data.eval_split": "dataset_test_split",
    "data.columns.text": "dataset_text_field text_column",
    "data.columns.messages": "field_messages conversation_column",
    "data.chat_template": "template chat_template_path chat_template_jinja",
    "data.template_kwargs": "chat_template_kwargs",
    "data.template_kwargs.enable_thinking": "enable_thinking",
    "data.special_tokens": "additional_special_tokens add_special_tokens new_special_tokens "
    "add_tokens",
    "data.train_on": "train_on_inputs train_on_input train_on_prompt completion_only_loss "
    "assistant_only_loss train_on_responses_only mask_history roles_to_train",
    "data.max_length": "sequence_len sequence_length max_seq_length max_seq_len seq_len cutoff_len "
    "block_size model_max_length",
    "data.overlong": "excess_length_strategy truncation_mode",
    "data.packing": "sample_packing neat_packing packed",
    "train.objective": "rl stage pref_loss loss_type",
    "preference.beta": "rl_beta dpo_beta pref_beta orpo_alpha",
    "preference.margin": "simpo_gamma",
    "preference.desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "preference.undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "train.steps": "max_steps num_steps max_train_steps",
    "train.epochs": "num_train_epochs num_epochs max_epochs",
    "train.batch_size, the rows of a step over all GPUs and micro-batches": "train_batch_size "
    "per_device_train_batch_size global_batch_size gradient_accumulation_steps",
    "train.micro_batch_size": "per_device_eval_batch_size eval_batch_size auto_find_batch_size",
    "train.lr": "learning_rate",
    "train.warmup_steps, a number of steps": "num_warmup_steps warmup",
    "train.warmup_ratio": "warmup_proportion warmup_fraction",
    "train.schedule": "lr_scheduler_type lr_scheduler scheduler",
    "train.betas": "adam_beta1 adam_beta2",
    "train.eps": "adam_epsilon",
    "train.max_grad_norm": "clip_grad_norm gradient_clipping",
    "train.seed": "random_state data_seed",
    "train.shuffle": "disable_shuffling shuffle_dataset shuffle_merged_datasets",
    "train.precision": "bf16 fp16 fp8 dtype torch_dtype mixed_precision",
    "train.weight_dtype": "pure_bf16",
    "train.optimizer_state, the format of AdamW's moments": "optim optimizer",
    "train.compile": "torch_compile",
    "train.fast_path": "use_liger_kernel enable_liger_kernel use_unsloth",
    "lora.rank": "r lora_r lora_rank",
    "lora.rank, where 0 trains all weights": "adapter use_peft use_lora peft_config "
    "finetuning_type full_finetuning",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "target_modules lora_target_modules lora_target lora_target_linear "
    "lora_target_parameters lora_attn_modules apply_lora_to_mlp",
    "lora.also_train": "modules_to_save lora_modules_to_save additional_target",
    "attention.backend": "attn_implementation flash_attention flash_attn sdp_attention "
    "xformers_attention flex_attention",
    "memory.checkpointing": "gradient_checkpointing use_gradient_checkpointing "
    "activation_checkpointing enable_activation_checkpointing",
    "memory.offload": "activation_offloading enable_activation_offloading fsdp_cpu_offload",
    "eval.every": "eval_steps eval_strategy evaluation_strategy evals_per_epoch "
    "run_val_every_n_steps",
    "eval.metric": "compute_metrics predict_with_generate do_causal_lm_eval eval_causal_lm_metrics "
    "metric_for_best_model",
    "eval.max_examples": "max_eval_samples",
    "eval.patience": "early_stopping early_stopping_patience early_stopping_steps",
    "eval.max_new_tokens": "eval_max_new_tokens generation_max_length",
    "checkpoint.every": "save_steps save_strategy saves_per_epoch save_every_n_steps",
    "checkpoint.keep": "save_total_limit keep_last_n_checkpoints",
    "checkpoint.keep_best": "load_best_model_at_end",
    "distributed.strategy": "fsdp fsdp_config deepspeed",
    "wandb.project": "wandb_project",
    "wandb.mode": "report_to use_wandb wandb_mode metric_logger",
    "output": "output_dir",
    "output, whose last part names the run": "run_name wandb_name",
}
HINTS = {
    name: f"Here it is {ours}." for ours, names in _OTHER_NAMES.items() for name in names.split()
}
TRANSLATE = "`finetune init --from FILE` translates a whole axolotl, LLaMA-Factory or TRL config."


def suggest(key: str) -> str:
    """Say which key to use in place of the unknown `key`, or why there is none."""
    is_foreign = key in HINTS or unmatched.find(key) is not None
    hint = _nearest(key)
    return f"{hint.removesuffix('.')}, and {TRANSLATE}" if is_foreign and "." not in key else hint


def _nearest(key: str) -> str:
    keys = dotted_keys()
    section, _, name = key.lower().replace("-", "_").lstrip("_").rpartition(".")
    siblings = _names_in(section, keys)
    prefix = f"{section}." if section else ""
    same_name = [known for known in keys if f".{known}".endswith(f".{name}")]
    if name in siblings:
        return f"The nearest is {prefix}{name}."
    if (joined := f"{section}_{name}") in HINTS:  # eval.steps is not train.steps
        return HINTS[joined]
    if same_name:
        return f"The nearest is {_closest(key, same_name, 0.75) or ' or '.join(same_name)}."
    if name in HINTS:
        return HINTS[name]
    # Typos are matched by name alone, as a shared section makes any two keys look alike.
    if sibling := _closest(name, siblings, 0.65 if len(name) < 4 else 0.75):
        return f"The nearest is {prefix}{sibling}."
    spellings = {known.rpartition(".")[2]: known for known in keys}
    spellings |= {known.replace(".", "_"): known for known in keys}
    if close := _closest(name, spellings, 0.8):
        return f"The nearest is {spellings[close]}."
    if close := _closest(name, HINTS, 0.9):
        return HINTS[close]
    choices = f"{section or 'A config'} takes {', '.join(siblings)}." if siblings else ""
    if found := unmatched.find(name):
        effect, reason, _ = found
        if reason.partition(" ")[0].isalpha():  # A key's name stays in lower case.
            reason = reason[0].upper() + reason[1:]
        return f"{reason}, so remove it. {choices if effect == 'result' else ''}".strip()
    if choices:
        return choices
    return _nearest(".".join(section.split(".")[:3]))  # the section is what is unknown


def _names_in(section: str, keys: Collection[str]) -> list[str]:
    prefix = f"{section}." if section else ""
    inside = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
    return list(dict.fromkeys(key.partition(".")[0] for key in inside))


def _closest(text: str, choices: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(text, choices, 1, cutoff)), None)
