"""Weights of -1, 0 and +1, with a float16 scale for each 128 along K."""
