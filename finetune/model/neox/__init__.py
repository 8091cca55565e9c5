"""GPT-NeoX and Pythia."""

from finetune.model.neox.family import NeoX

__all__ = ["NeoX"]
