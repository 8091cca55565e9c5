"""Generate answers to held-out questions, score them, and say whether two scores differ."""
