"""Applies a function to every element of some strided arrays, at memory speed.

The walk moves bits and knows no types. Its body is a device function from a tuple with one element of each input to
a tuple with one element of each output. The raw copy's body is the identity, and the map engine's is a formula.
"""
