"""Files, processes and the terminal. Nothing here imports torch."""
