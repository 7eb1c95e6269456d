"""Choosing, from sizes alone, where a matrix lives and how a fit runs."""
