"""Time a ResNet, a transformer and a graph network against Neural Tangents in one run, with the memory of both.

The peer runs compiled, in float32, on one batch of the size at which it is fastest. We run a whole matrix.
No time includes compiling. A peak is that of the whole process, and its growth is what one call adds to it.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from measuring import best_seconds, in_new_process, noise, peak_megabytes, print_header, print_row
from peer import ask_peer, peer_job

import widelimit as wl

KINDS = ("nngp", "ntk")
VOCABULARY, TOKENS, NODES, EDGES = 32, 64, 30, 60
RANDOM = np.random.default_rng(0)


def tokens(count: int) -> np.ndarray:
    return RANDOM.integers(VOCABULARY, size=(count, TOKENS))


def graphs(count: int) -> list[wl.Graph]:
    pairs = np.transpose(np.triu_indices(NODES, 1))
    return [wl.Graph(nodes, RANDOM.choice(pairs, EDGES, replace=False)) for nodes in noise(count, (NODES, 8))]


class Row(NamedTuple):
    title: str
    net: wl.Serial
    samples: Callable[[int], Any]
    rows: int  # of our matrix, which has twice the columns
    batches: tuple[int, ...]  # for the peer to choose from


ROWS = {
    "resnet": Row("`wide_resnet(16)`, 32×32", wl.wide_resnet(16), partial(noise, shape=(32, 32, 3)), 64, (2, 4, 6)),
    "transformer": Row(
        f"`transformer(2)`, {TOKENS} tokens", wl.transformer(2, vocabulary=VOCABULARY), tokens, 256, (8, 16, 32, 64, 96)
    ),
    "gnn": Row(f"`gnn(3)`, {NODES} nodes", wl.gnn(3), graphs, 300, (8, 16, 32, 64, 128)),
}


def our_costs(row: Row, kind: str, rounds: int) -> tuple[float, tuple[float, float]]:
    """Seconds per pair, and megabytes. The engine remembers part of its work on a sample, so each call gets others."""
    kernel = wl.Kernel(row.net, kind=kind, engine="cpu")

    def new_call() -> Callable[[], np.ndarray]:
        return partial(kernel, row.samples(row.rows), row.samples(2 * row.rows))

    kernel(row.samples(2), row.samples(2))
    megabytes = peak_megabytes(new_call())
    seconds = min(best_seconds({"call": new_call()}, 1)["call"] for _ in range(rounds))
    return seconds / (2 * row.rows**2), megabytes


def compare(row: Row, kind: str, peer: str, rounds: int) -> None:
    kernel = wl.Kernel(row.net, kind=kind, engine="cpu")
    batches = {size: (row.samples(size), row.samples(size)) for size in row.batches}
    jobs = [peer_job(kernel, *pair, repeats=rounds) for pair in batches.values()]
    answers = dict(zip(batches, ask_peer(peer, jobs), strict=True))
    ours, megabytes = in_new_process(our_costs, row, kind, rounds)
    theirs, best = min((answer["seconds"] / size**2, size) for size, answer in answers.items())
    expected = np.array(answers[max(batches)][kind])
    difference = np.abs(kernel(*batches[max(batches)]) - expected).max() / np.abs(expected).max()
    times = f"{1e3 * ours:.3g}", f"{1e3 * theirs:.3g} ({best} × {best})", f"{theirs / ours:.1f}×"
    memories = (f"{peak:.0f} (+{growth:.0f})" for peak, growth in (megabytes, answers[best]["megabytes"]))
    print_row(row.title, kind.upper(), *times, *memories, f"{difference:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of an environment with Neural Tangents")
    parser.add_argument("--networks", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    times = "widelimit, ms per pair", "Neural Tangents (its batch)", "Speed-up"
    print_header("Network", "Kind", *times, "widelimit, peak MB (growth)", "Neural Tangents", "Largest difference")
    for name in arguments.networks:
        for kind in arguments.kinds:
            compare(ROWS[name], kind, arguments.peer, arguments.rounds)


if __name__ == "__main__":
    main()
