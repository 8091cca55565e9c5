"""Turn a record into a prompt with its completion, or into a conversation.

`records` has one function for each `data.format`. `messages` normalizes chat messages. `pairs`
reads the two sides of a preference pair, with `transcripts` for those that are whole texts.
"""
