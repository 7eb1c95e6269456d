"""Choosing where a matrix lives and how it is solved."""
