"""Apply a chat template, and find the tokens that the assistant generates."""
