"""`finetune bench`: time our trainer against stock transformers, Liger and Unsloth."""
