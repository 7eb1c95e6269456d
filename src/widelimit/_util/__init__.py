"""Errors, checks, memory, progress, threads and files: nothing about kernels."""
