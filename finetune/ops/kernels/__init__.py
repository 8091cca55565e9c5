"""Replacements for operations that the HF model does slowly, or with too much memory."""
