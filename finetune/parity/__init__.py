"""Parity: compare the fast path's loss and gradients with those of the transformers model."""
