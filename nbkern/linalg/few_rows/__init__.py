"""Products in which `a`, or x, has few rows, so that the time goes to reading `b`, the weights, once."""
