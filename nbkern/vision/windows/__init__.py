"""The window engine: each result combines a rectangle of pixels, with weights that are a row's times a column's."""
