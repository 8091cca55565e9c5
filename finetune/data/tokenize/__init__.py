"""Tokenize a source on all cores, and cache the tokens.

`cache` is the entry point. On a miss, `chunks` reads the records, and `workers` run `encode` on
each chunk. `preferences` encodes pairs and labelled answers. `legacy` rebuilds the tokens of a run
with format-1 checkpoints.
"""
