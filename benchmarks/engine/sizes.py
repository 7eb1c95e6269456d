"""The time per pair of pixels as images grow."""

from measuring import best_seconds, on_new_samples, print_header, print_row

import widelimit as wl

# Every job has as many images, since each new one costs a few pairs.
SIDES, ROWS, COLUMNS, ROUNDS = (32, 64, 104), 8, 32, 1


def run() -> None:
    print_header("Myrtle5", "32×32, ns per pair of pixels", *(f"{side}×{side}" for side in SIDES[1:]))
    for kind in ("nngp", "ntk"):
        kernel, seconds = wl.Kernel(wl.myrtle(5), kind=kind), {}
        for side in SIDES:
            rounds = ROUNDS + 104 // side
            call = on_new_samples(kernel, ROWS, COLUMNS, (side, side, 3), rounds)
            seconds[side] = best_seconds({kind: call}, rounds)[kind] / (ROWS * COLUMNS * side**4)
        smallest, *others = seconds.values()
        print_row(kind.upper(), f"{1e9 * smallest:.2f}", *(f"{one / smallest:.2f}×" for one in others))
