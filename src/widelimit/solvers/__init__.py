"""A kernel matrix and targets in, coefficients out."""
