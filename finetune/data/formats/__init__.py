"""Turn a record into a prompt with its completion, or into a conversation."""
