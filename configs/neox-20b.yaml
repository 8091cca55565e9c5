# Full fine-tuning of GPT-NeoX-20B, with FSDP on eight GPUs of 80 GiB:
#   accelerate launch --multi_gpu --num_processes 8 train.py --config neox-20b.yaml data.train=my.jsonl
# It needs 460 GiB of disk, for two checkpoints at once.
model:
  name: EleutherAI/gpt-neox-20b
data:
  train: data/orders.jsonl
  eval_fraction: 0.02
  max_length: 2048
train:
  epochs: 3
  batch_size: 64
  micro_batch_size: 4
  lr: 1e-5
  warmup_steps: 10
  weight_decay: 0.01
memory:
  checkpointing: true
checkpoint:
  keep: 1
distributed:
  strategy: fsdp
