"""Kernels that have columns."""
