"""The map engine and its users: arithmetic, activations, fuse, casts and copies."""
