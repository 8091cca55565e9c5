# Preference training: DPO teaches SmolLM2-135M-Instruct to give its advice in one sentence.
# It takes a few minutes on two CPU cores. No question of eval.prompts is in the data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/advice.jsonl
  format: chat
  max_length: 512
  eval_fraction: 0.03
train:
  objective: dpo
  epochs: 1
  batch_size: 2
  lr: 1.5e-5
  schedule: constant
  warmup_steps: 1
preference:
  beta: 0.05
eval:
  every: 0
  max_new_tokens: 48
  prompts:
    - How can I keep my desk tidy?
    - What should I do to wake up earlier?
    - How do I make friends in a new city?
