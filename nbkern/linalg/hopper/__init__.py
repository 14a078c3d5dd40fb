"""The warp-specialized product, for compute capability 9.0."""
