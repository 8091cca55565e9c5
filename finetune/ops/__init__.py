"""Tensor operations that know nothing of models: attention backends and kernels."""
