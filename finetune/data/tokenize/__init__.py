"""Tokenize a source on all cores, and cache the tokens."""
