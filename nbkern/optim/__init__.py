"""The multi-tensor engine, and the optimizers on it."""
