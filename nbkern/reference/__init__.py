"""Each operation's definition in float64 NumPy, for the tests, the benchmarks and the demo."""
