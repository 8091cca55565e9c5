# Full fine-tuning of Pythia-1.4B on one GPU of 32 GiB or more. On a smaller GPU, add
# train.weight_dtype=bf16. Pass your own file with data.train=my.jsonl
model:
  name: EleutherAI/pythia-1.4b
data:
  train: data/orders.jsonl
  eval_fraction: 0.02
  max_length: 2048
train:
  epochs: 3
  batch_size: 32
  lr: 2e-5
  warmup_steps: 10
  weight_decay: 0.01
eval:
  every: 100
