"""The checkpoint format, and the background thread that writes it."""
