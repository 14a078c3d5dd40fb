"""Products on cuBLASLt."""
