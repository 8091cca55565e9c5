"""From files to the rows of each step: read, format, tokenize, cache, fit, pack, sample."""
