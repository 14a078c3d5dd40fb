"""What every operation does with its arguments: types, out=, overlap, host staging and stream order."""
