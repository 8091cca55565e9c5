"""Turn tokenized sequences into the rows of each step.

`fit` splits, truncates or drops what is too long. `corpus` holds out, mixes and shuffles examples,
and has `pack` group them into rows. `sampler` chooses each step's rows. `balance` warns of
labels that are too one-sided for KTO.
"""
