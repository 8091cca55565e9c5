"""From files to the rows of each step: read, format, tokenize, pack, sample."""
