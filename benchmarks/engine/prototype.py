"""Myrtle's NNGP against another implementation of it."""

import itertools
import runpy
from functools import partial
from pathlib import Path

from measuring import best_seconds, on_new_samples, print_header, print_row

import widelimit as wl

ROUNDS = 3


def run(prototype: Path | None) -> None:
    if not prototype:
        return
    myrtle_nngp = runpy.run_path(str(prototype))["myrtle_nngp"]
    print_header("NNGP", "Images", "widelimit, ms per pair", prototype.name, "Speed-up")
    for depth, rows in itertools.product((5, 10), (64, 32)):
        functions = {"ours": wl.Kernel(wl.myrtle(depth), kind="nngp"), "theirs": partial(myrtle_nngp, depth=depth)}
        calls = {name: on_new_samples(one, rows, 2 * rows, (32, 32, 3), ROUNDS) for name, one in functions.items()}
        ours, theirs = (1e3 * seconds / (2 * rows**2) for seconds in best_seconds(calls, ROUNDS).values())
        print_row(f"Myrtle{depth}", f"{rows} × {2 * rows}", f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.2f}×")
