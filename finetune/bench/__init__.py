"""`finetune bench`: the real trainer beside other ways to train the same model."""
