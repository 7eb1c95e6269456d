"""Errors, input checks, the kernel protocol, memory budgets, progress, threads and atomic writes."""
