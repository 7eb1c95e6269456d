"""The compiler under the CPU and GPU engines. They only turn what it decides into instructions."""
