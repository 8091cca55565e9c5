# A first run: Pythia-14m learns to turn order notes into JSON records.
# It takes a few minutes on two CPU cores. On a GPU it uses the fused kernels by itself.
model:
  name: EleutherAI/pythia-14m
data:
  train: data/orders.jsonl
  max_length: 2048
train:
  epochs: 1
  batch_size: 2
  lr: 2e-4
  warmup_steps: 3
parity:
  every: 20
eval:
  every: 10
