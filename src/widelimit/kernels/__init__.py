"""Two sets of inputs in, a matrix out."""
