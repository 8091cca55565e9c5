"""Causal attention over packed sequences, on any of several backends."""

from finetune.ops.attention.backends import BACKENDS, expected_backend, quadratic_bytes
from finetune.ops.attention.base import AttentionBackend, AttentionSpec, QuadraticBytes

__all__ = [
    "BACKENDS",
    "AttentionBackend",
    "AttentionSpec",
    "QuadraticBytes",
    "expected_backend",
    "quadratic_bytes",
]
