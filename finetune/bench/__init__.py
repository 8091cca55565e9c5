"""`finetune bench`: time our trainer against stock transformers and Liger on the same model."""
