"""Other trainers' keys that have no counterpart here, each with the reason.

Names are patterns for `fnmatch`. The tables are searched in order, and the first match wins.
"""

from fnmatch import fnmatchcase
from typing import Any, Literal

Effect = Literal["result", "convenience", "none"]  # what is lost with a setting

# Without these the model learns something else. `NAME=VALUE` gives the value that turns one off.
LACKING = {
    "there is no DoRA; this trains plain LoRA": "use_dora peft_use_dora",
    "there is no LoRA+; both matrices have train.lr": "loraplus_lr_ratio",
    "adapters start as PEFT's default ones do": "pissa_init peft_init_lora_weights=true peft",
    "every adapted layer has one rank and alpha": "lora_rank_pattern lora_alpha_pattern",
    "name the layers in lora.targets, as in layers.3.mlp.up_proj": "peft_layers_to_transform "
    "peft_layers_pattern lora_exclude_modules",
    "only new and untrained tokens get trained rows": "peft_trainable_token_indices",
    "there is no ReLoRA": "relora relora_steps jagged_restart_steps",
    "layers cannot be frozen or added; lora.also_train trains some in full beside adapters": ""
    "unfrozen_parameters lisa_n_layers use_llama_pro peft_layer_replication freeze_language_model",
    "only the text model is trained": "freeze_vision_tower=true freeze_multi_modal_projector=true",
    "there is no noise on the embeddings": "neftune_noise_alpha noisy_embedding_alpha",
    "there is no label smoothing": "label_smoothing_factor label_smoothing dpo_label_smoothing",
    "the loss is plain cross-entropy": "use_dft_loss use_asft_loss use_eaft_loss use_eaft",
    "the preference loss has no such term": "rpo_alpha pref_ftx pref_bco_weight ld_alpha=1 "
    "use_weighting dpo_use_weighting dpo_norm_loss f_divergence_type=reverse_kl alpha "
    "reference_free loss_weights dpo_loss_weights",
    "the reference is always the model as the run began": "ref_model ref_model_adapters "
    "ref_model_quantization_bit sync_ref_model",
    "dropout is off in preference training": "disable_dropout=true",
    "the router's loss has the weight in the model's config": "router_aux_loss_coef=null "
    "moe_aux_loss_coef=null",
    "the optimizer is plain AdamW": "use_galore use_apollo use_badam use_adam_mini use_muon "
    "optim_args optim_target_modules",
    "all weights have one learning rate": "embedding_lr embedding_lr_scale=1 lr_groups",
    "the warm-up is linear, and the rate then falls to 0 or stays constant": "lr_scheduler_kwargs "
    "cosine_min_lr_ratio cosine_constant_lr_ratio lr_quadratic_warmup lr_div_factor",
    "the model is loaded as it was saved": "rope_scaling overrides_of_model_config model_config "
    "overrides_of_model_kwargs model_kwargs model_init_kwargs shift_attn s2_attention "
    "mixture_of_depths scaling_softmax use_pose reinit_weights train_from_scratch "
    "shrink_embeddings use_onebitllms",
    "the tokenizer is the model's own; save the other one in the model's folder": ""
    "tokenizer_name_or_path added_tokens_overrides split_special_tokens new_special_tokens_config",
    "there is no quantization-aware training": "qat",
    "a base is quantized to nf4 or fp8 only": "gptq bnb_config_kwargs model_quantization_config*",
    "the system prompt comes from the records or the chat template": "default_system "
    "default_system_message system_prompt",
    "a record's system message is kept": "drop_system_message",
    "tools are written as the chat template writes them": "tool_format",
    "reasoning is trained as data.reasoning says": "preserve_thinking split_thinking",
    "every answer's stop token is trained, and no other": "train_on_eos=turn train_on_eot=turn",
    "a message is trained whole or not at all": "message_field_training_detail",
    "only data.max_length limits a prompt or an answer": "max_prompt_len max_prompt_length "
    "max_completion_length max_target_length",
    "every record is used; filter the data first": "dataset_exact_deduplication min_sample_len "
    "shards dataset_shard_num skip",
    "a step's examples are drawn at random, whatever their length": "group_by_length",
    "the sources are joined, each seen once an epoch; a source's `weight` gives it a share of the "
    "tokens": "mix_strategy=concat interleave_probs fraction weight=1",
    "records are tokenized here, as `finetune data` shows": "tokenized_path dataset_kwargs",
}
# These have little or no effect on what is learned, but the user may miss them.
ELSEWHERE = {
    "`finetune export --push` uploads a model": "push_to_hub hub_model_id",
    "`finetune export --merge` merges an adapter": "merge_lora export_dir",
    "credentials come from HF_TOKEN and WANDB_API_KEY": "*hub_token *_api_key HF_TOKEN *_API_KEY",
    "set WANDB_ENTITY in the environment": "wandb_entity WANDB_ENTITY",
    "the last part of `output` names the run": "run_name wandb_name wandb_run_id",
    "metrics go to W&B and to the run's folder only": "use_tensorboard use_mlflow use_comet "
    "use_swanlab use_trackio use_otel_metrics wandb_watch wandb_log_model",
    "the same command resumes a run from its own checkpoints": "resume resume_from_checkpoint",
    "a model's own code is never run": "trust_remote_code",
    "`finetune eval` scores generated answers, and eval.prompts shows some": "do_predict "
    "predict_with_generate do_causal_lm_eval do_bench_eval generate_samples compute_accuracy "
    "*generate_during_eval",
    "a run stops by itself only when its loss is not finite": "loss_watchdog_threshold",
    "train.precision=fp8 runs matmuls in fp8, on a GPU that has it": "fp8",
    "DeepSpeed's file is not read; distributed.strategy shards a model that needs it": "deepspeed",
    "the data is downloaded and tokenized whole before step 1": "streaming dataset_streaming",
    "train.seed also seeds the data's order": "data_seed",
    "the quantization constants stay in fp32": "use_bnb_nested_quant double_quantization",
    "an epoch's last step is trained even if it is short": "dataloader_drop_last",
    "data.max_length limits held-out examples too": "eval_sequence_len",
}
NO_EFFECT = {
    "kernels are chosen here, and checked against fp32": "attn_implementation *_attention "
    "flash_attn* flash_optimum flex_attn_* sdpa_varlen *liger* *_kernel *_kernels use_unsloth* "
    "unsloth_* torch_compile* tf32 *cut_cross_entropy chunked_cross_entropy* tiled_mlp* "
    "use_scattermoe use_sonicmoe experts_implementation gemma4_hybrid_attn_impl deepcompile "
    "llama4_linearized_experts use_flash_attention_2 *use_logits_to_keep use_cache use_kv_cache "
    "*precompute_ref_* full_determinism",
    "memory options are chosen here, to fit the GPU": "*gradient_checkpointing* use_reentrant_gc "
    "activation_checkpointing selective_checkpointing *_offloading *_cpu_offload offload_folder "
    "low_cpu_mem_usage max_memory gpu_memory_limit gc_*steps torch_empty_cache_steps lora_on_cpu "
    "auto_find_batch_size *eval_batch_size eval_accumulation_steps quantize_moe_experts",
    "the parallel strategy is chosen here": "fsdp* ddp* local_rank device device_map use_cpu "
    "*_parallel_size expert_parallel_* sequence_parallel_degree heads_k_stride ring_attn_func "
    "use_ray ray_* resources_per_worker accelerator_config parallelism_config master_* "
    "average_tokens_across_devices qlora_sharded_model_loading bnb_4bit_quant_storage "
    "experimental_skip_move_to_device quantization_device_map world_size ignore_bias_buffers",
    "each part's precision is chosen here, and checked against fp32": "dtype torch_dtype pure_bf16 "
    "*_full_eval upcast_* fp32_norm* embeddings_skip_upcast peft_autocast_adapter_dtype fp8_* "
    "bnb_4bit_compute_dtype",
    "data is tokenized once, into the token cache": "dataset_prepared_path dataset_processes "
    "dataset_num_proc dataset_keep_in_memory preprocessing_* preprocess_* overwrite_cache "
    "cache_dir dataloader_* remove_unused_columns skip_prepare_dataset push_dataset_to_hub "
    "*buffer_size data_shared_file_system total_num_tokens ds_type hf_use_auth_token",
    "rows are packed here, and padding is never trained": "pad_token padding_value pad_to_* "
    "*padding_free sample_packing_* eval_sample_packing eval_packing packing_strategy "
    "batch_flattening multipack_real_batches pretrain_multipack_* ignore_pad_token_for_loss",
    "the model's files say which classes to use": "model_type type_of_model tokenizer_type "
    "processor_type cls_model_config base_model_config is_*_derived_model tokenizer_use_fast "
    "use_fast_tokenizer tokenizer_legacy tokenizer_use_mistral_common lora_fan_in_fan_out "
    "base_model_ignore_patterns lora_task_type is_encoder_decoder",
    "the embedding grows as new tokens need, and their rows are trained": "resize_vocab "
    "resize_token_embeddings_to_32x mean_resizing_embeddings fix_untrained_tokens",
    "the chat template says which token ends a turn": "eot_tokens",
    "the chat template says where reasoning goes": "template_thinking_key",
    "only the text model is trained": "freeze_mm_modules image_* video_* audio_*",
    "every step is logged, and the report has the charts": "logging_* log_level* log_on_each_node "
    "log_every_n_steps "
    "disable_tqdm plot_loss include_*tokens* include_tkps debug print_param_status "
    "skip_memory_metrics",
    "the same command resumes a run": "auto_resume_from_checkpoints overwrite_output_dir "
    "ignore_data_skip restore_callback_states_from_checkpoint",
    "checkpoints have one format": "save_only_model save_safetensors save_first_step "
    "save_on_each_node enable_jit_checkpoint dynamic_checkpoint tokenizer_save_jinja_files",
    "held-out data is evaluated at the first step and the last": "do_eval eval_on_start "
    "prediction_loss_only eval_delay batch_eval_metrics eval_do_concat_batches "
    "eval_use_gather_object include_for_metrics label_names eval_on_each_dataset",
    "`finetune train` trains": "do_train",
    "an unknown key is always an error": "strict",
    "it only adjusts a feature that finetune lacks": "galore_* apollo_* badam_* swanlab_* mlflow_* "
    "comet_* trackio_* otel_* gradio_* hub_* pissa_* loraplus_lr_embedding relora_* jagged_* "
    "lisa_* eaft_* asft_alpha loss_watchdog_patience eval_table_size eval_max_new_tokens "
    "eval_causal_lm_metrics generation_* ref_model_* gptq_* torchdistx_path shards_idx "
    "dataset_shard_idx profiler_* discopop_tau f_alpha_divergence_coef "
    "qgalore_* dion_* pose_* scaling_softmax_* bench_* freeze_trainable_* oft_* ppo_* vllm* "
    "sglang_* export_* infer_* merge_method length_column_name hf_mlflow_log_artifacts project",
}
UNKNOWN = "this key is unknown here, so check whether it changes the result"
_OFF = ("false", "0", "0.0", "none", "no")


def find(name: str) -> tuple[Effect, str, str | None] | None:
    """Return what is lost with a key, the reason, and the value that turns it off if it has one."""
    tables: dict[Effect, dict[str, str]]
    tables = {"result": LACKING, "convenience": ELSEWHERE, "none": NO_EFFECT}
    for effect, table in tables.items():
        for reason, patterns in table.items():
            for pattern, _, off in (text.partition("=") for text in patterns.split()):
                if fnmatchcase(name, pattern):
                    return effect, reason, off or None
    return None


def explain(name: str, value: Any, prefix: str) -> tuple[Effect, str]:
    """Return what is lost if this setting, which no translator has taken, is left out."""
    if not (found := find(name)):
        if prefix == "env.":
            return "convenience", "set it in the environment"
        return "result", UNKNOWN
    effect, reason, off = found
    text = str(value).lower()
    if effect != "none" and (text in (off, f"{off}.0") if off else text in _OFF):
        return "none", "it is the same here" if off else "it is turned off"
    return effect, reason
