"""Fast fine-tuning on one GPU, checked against the stock model in every run."""
