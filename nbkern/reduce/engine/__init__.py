"""Runs a `Fold` along the lines of strided arrays.

A line is the run of elements that are reduced together. A team of threads gathers each line's elements into states and
merges them in a fixed order. Lines too few to fill the GPU are cut into parts, whose states a second launch merges.
"""
