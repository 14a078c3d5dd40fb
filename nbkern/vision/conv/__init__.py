"""Convolution: as an implicit product, as a product of columns, or directly."""
