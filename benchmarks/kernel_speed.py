"""Time widelimit and Neural Tangents in one run, and print the ratios as Markdown tables."""

import argparse
from functools import partial

import numpy as np
from measuring import best_seconds, in_new_process, noise, on_new_samples, print_header, print_row, time_and_memory
from peer import ask_peer, peer_job

import widelimit as wl

KINDS = ("nngp", "ntk")
CONV = wl.Conv(64, w_std=1.3, b_std=0.1)
BLOCK = wl.Residual(wl.Erf(), CONV, wl.Erf(), CONV)
RESIDUAL = wl.Serial(CONV, BLOCK, wl.AvgPool(2), BLOCK, wl.Erf(), wl.GlobalAvgPool(), wl.Dense(10))
UNPOOLED = wl.Serial(*[CONV, wl.Relu()] * 3, wl.Flatten(), wl.Dense(10))

# The network, one sample's shape, the rows of our job (it has twice the columns), and the peer's batch.
NETWORKS = {
    "Myrtle5": (wl.myrtle(5), (32, 32, 3), 64, 4),
    "Myrtle10": (wl.myrtle(10), (32, 32, 3), 64, 4),
    "Myrtle10, `NormalizedRff`": (wl.myrtle(10, activation=wl.NormalizedRff()), (32, 32, 3), 32, 4),
    "Residual Erf, 28×28": (RESIDUAL, (28, 28, 1), 32, 4),
    "Unpooled, 3 convolutions": (UNPOOLED, (32, 32, 3), 400, 64),
    "`mlp(3)`, rows of 784": (wl.mlp(3), (784,), 2000, 2000),
}


def against_the_peer(peer: str, rounds: int) -> None:
    columns = "widelimit, ms per pair", "Neural Tangents", "Speed-up", "Largest difference", "Other ratios"
    print_header("Network", "Kind", *columns)
    for name, (net, shape, rows, batch) in NETWORKS.items():
        x1, x2 = noise(batch, shape), noise(batch, shape)
        kernels = {kind: wl.Kernel(net, kind=kind) for kind in KINDS}
        values = {kind: kernel(x1, x2) for kind, kernel in kernels.items()}  # also compiles
        calls = {kind: on_new_samples(kernel, rows, 2 * rows, shape, rounds) for kind, kernel in kernels.items()}
        seconds = best_seconds(calls, rounds)
        answers = ask_peer(peer, [peer_job(kernel, x1, x2, repeats=3) for kernel in kernels.values()])
        notes = {"nngp": "", "ntk": f"{seconds['ntk'] / seconds['nngp']:.2f}× the NNGP's time"}
        for kind, answer in zip(KINDS, answers, strict=True):
            ours, theirs = 1e3 * seconds[kind] / (2 * rows**2), 1e3 * answer["seconds"] / batch**2
            difference = np.abs(values[kind] - answer[kind]).max() / np.abs(answer[kind]).max()
            figures = f"{ours:.3g}", f"{theirs:.3g}", f"{theirs / ours:.0f}×", f"{difference:.0e}"
            print_row(name, kind.upper(), *figures, notes[kind])


def working_megabytes(net: wl.Serial, shape: tuple[int, ...], rows: int, columns: int) -> float:
    kernel, (x1, x2) = wl.Kernel(net), np.split(noise(rows + columns, shape), [rows])
    result, _, growth = time_and_memory(partial(kernel, x1, x2))
    return (growth - result.nbytes) / 1e6


def working_memory() -> None:
    print_header("NTK of", "Entries", "Memory beyond the data and the result")
    for name, *job in (
        ("Myrtle10", wl.myrtle(10), (32, 32, 3), 4, 1500),
        ("Unpooled, 3 convolutions", UNPOOLED, (32, 32, 3), 1500, 1500),
        ("`mlp(3)`", wl.mlp(3), (784,), 10_000, 10_000),
    ):
        print_row(name, f"{job[2]:,} × {job[3]:,}", f"{in_new_process(working_megabytes, *job):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of an environment with Neural Tangents")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    against_the_peer(arguments.peer, arguments.rounds)
    working_memory()


if __name__ == "__main__":
    main()
