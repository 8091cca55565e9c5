# QLoRA on Pythia-6.9B, on one GPU of 10 GiB or more.
# Pass your own file with data.train=my.jsonl
model:
  name: EleutherAI/pythia-6.9b
  quantization: nf4
data:
  train: data/orders.jsonl
  eval_fraction: 0.02
  max_length: 2048
train:
  epochs: 3
  batch_size: 8
  lr: 2e-4
  warmup_steps: 10
lora:
  rank: 16
