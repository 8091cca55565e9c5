"""GPU memory: the allocator's settings, the micro-batch, and the pool reserved before step 1."""
