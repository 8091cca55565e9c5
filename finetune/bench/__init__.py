"""`finetune bench`: the real trainer beside a plain transformers loop, on random weights."""
