"""Plans as generated CUDA kernels, in the Python of numba-cuda, so that its simulator runs the same source."""
