"""The data pipeline, from files to the micro-batches of each step. Its stages, in order:

io/         finds a source's files, reads their records, and detects their column layout
formats/    turns a record into a prompt with its completion, or into a conversation
chat/       applies the chat template, and finds the spans that the assistant generates
tokenize/   runs the stages above and the tokenizer on all cores, and caches the tokens
packing/    fits examples to the sequence length, packs them into rows, and samples each step

`load` is the entry point. It returns `examples`, which `batch` collates into tensors, and the
`pins` that a resume needs. `stats` reports on each source, with its `findings` and the result of
the data `check`. `origins` leads from an example back to its record. `suggest` tells which
objective the data suits. `tokenizer` has helpers that the stages share.
"""
