"""One `ModelSpec` for each model family that runs on the fast path."""
