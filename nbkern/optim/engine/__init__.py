"""Runs a `Sweep` over lists of arrays, in one launch for each combination of types.

Each list is a column, and the arrays at one index are a row. A table on the device has the rows' addresses, and each
block takes a chunk of one row.
"""
