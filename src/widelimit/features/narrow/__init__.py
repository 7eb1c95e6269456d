"""The compiled forward pass of narrow networks. A SIMD lane is a sample, so a width of 1 wastes nothing."""
