version: 1
model:
  name: /example/model
  quantization: none
data:
  train:
  - /example/data.jsonl
  eval: null
  eval_fraction: 0.2
  subset: null
  split: null
  eval_split: null
  format: auto
  columns:
    text: null
    prompt: null
    completion: null
    messages: null
    reasoning: null
    label: null
    ignore: null
  encoding: null
  on_error: stop
  chat_template: auto
  template_kwargs: {}
  reasoning: auto
  special_tokens: []
  train_on: answers
  max_length: 256
  packing: true
  overlong: auto
train:
  steps: 6
  epochs: 1.0
  max_minutes: null
  batch_size: 2
  micro_batch_size: auto
  lr: 0.01
  warmup_steps: 0
  schedule: cosine
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  max_grad_norm: 1.0
  seed: 0
  shuffle: true
  precision: fp32
  block_precision: auto
  weight_dtype: auto
  optimizer_state: auto
  compile: false
  fast_path: true
lora:
  rank: 0
  alpha: null
  dropout: 0.0
  targets: null
  also_train: []
attention:
  backend: auto
memory:
  preallocate: true
  limit_gib: null
  checkpointing: auto
  offload: none
parity:
  every: auto
  tokens: 2048
  max_loss_delta: auto
  min_grad_cosine: auto
  max_grad_norm_error: auto
  max_layer_error: auto
  on_fail: warn
eval:
  every: 100
  prompts: []
  max_new_tokens: 128
checkpoint:
  every: auto
  keep: 2
  keep_best: false
  allow_changes: false
distributed:
  strategy: auto
wandb:
  project: finetune
  group: null
  mode: disabled
output: /example/run
