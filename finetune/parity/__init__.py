"""The fast path against the stock model: in a run, and on demand with a search for the culprit."""
