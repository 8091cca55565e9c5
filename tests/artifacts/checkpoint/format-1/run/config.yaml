version: 1
model:
  name: /example/model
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
  encoding: null
  on_error: stop
  chat_template: auto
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
  compile: false
  fast_path: true
attention:
  backend: auto
memory:
  preallocate: true
  checkpointing: auto
parity:
  every: auto
  tokens: 2048
  max_loss_delta: 0.01
  min_grad_cosine: 0.99
  max_grad_norm_error: 0.1
  max_layer_error: 0.5
  on_fail: warn
eval:
  every: 100
checkpoint:
  every: auto
  keep: 2
  allow_changes: false
distributed:
  strategy: auto
wandb:
  project: finetune
  group: null
  mode: disabled
output: /example/run
