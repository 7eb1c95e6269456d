"""Repeating the published CIFAR-10 results."""
