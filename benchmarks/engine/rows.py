"""The NTK of a fully connected network, against the bare float64 matrix product of the same rows."""

from functools import partial

import numpy as np
from measuring import best_seconds, noise, print_header, print_row

import widelimit as wl

# Rows, columns, and whether there is a second set.
CASES = (4000, 784, True), (4000, 784, False), (2000, 3072, True), (4000, 10, True)


def run() -> None:
    kernel = wl.Kernel(wl.mlp(3))
    print_header("NTK of `mlp(3)`", "Seconds", "Float64 matrix product", "Ratio")
    for rows, columns, two_sets in CASES:
        x1, x2 = np.split(noise(2 * rows, (columns,)).astype(np.float64), 2)
        calls = {
            "kernel": partial(kernel, x1, x2 if two_sets else None),
            "product": partial(np.matmul, x1, (x2 if two_sets else x1).T),
        }
        ours, bare = best_seconds(calls, rounds=5, rest=0.15).values()
        name = f"{rows:,} × {rows:,} rows of {columns:,}{'' if two_sets else ', one set'}"
        print_row(name, f"{ours:.3f}", f"{bare:.3f}", f"{ours / bare:.2f}×")
