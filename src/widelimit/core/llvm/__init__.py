"""Writing, compiling and caching SIMD code. The CPU engine and the Gram products use it."""
