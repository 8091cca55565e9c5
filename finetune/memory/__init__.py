"""Memory: what a run will need, the plan that fits, and the pool reserved before step 1."""
