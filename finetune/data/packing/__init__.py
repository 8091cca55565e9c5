"""Fit examples to the sequence length, pack them into rows, and sample each step's rows."""
