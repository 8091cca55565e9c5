# Full fine-tuning of Pythia-6.9B, with FSDP on eight GPUs of 80 GiB:
#   accelerate launch --multi_gpu --num_processes 8 train.py --config pythia-6.9b.yaml data.train=my.jsonl
# It needs 230 GiB of disk, for three checkpoints at once.
model:
  name: EleutherAI/pythia-6.9b
data:
  train: data/orders.jsonl
  eval_fraction: 0.02
  max_length: 2048
train:
  epochs: 3
  batch_size: 64
  lr: 1e-5
  warmup_steps: 10
  weight_decay: 0.01
distributed:
  strategy: fsdp
