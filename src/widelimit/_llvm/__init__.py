"""Writing and running SIMD code: nothing about networks."""
