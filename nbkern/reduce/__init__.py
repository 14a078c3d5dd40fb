"""The reduction engine, and the reductions, norms and losses on it."""
