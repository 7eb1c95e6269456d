"""How a Dask cluster of one-thread workers scales on this machine, and what its client holds."""

import argparse
import time
from functools import partial

import numpy as np
from distributed import Client, LocalCluster
from measuring import best_seconds, in_new_process, noise, print_header, print_row, time_and_memory

import widelimit as wl


def local_cluster(workers: int) -> LocalCluster:
    return LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit="8GB", dashboard_address="127.0.0.1:0")


def scaling(count: int, rounds: int) -> None:
    kernel, shape = wl.Kernel(wl.myrtle(5), kind="nngp"), (32, 32, 3)

    def compute(client: Client, images: int) -> None:
        wl.gram(kernel, noise(images, shape), client=client).compute()

    with local_cluster(1) as one, local_cluster(2) as two, Client(one) as small, Client(two) as large:
        clients = {"One worker": small, "Two workers": large}
        for client in clients.values():
            compute(client, 96)  # compiles
        calls = {name: partial(compute, client, count) for name, client in clients.items()}
        seconds = best_seconds(calls, rounds)
    print_header(f"Myrtle5's NNGP of {count} images", "Time", "Per pair", "Speed-up")
    for name, taken in seconds.items():
        per_pair = 1e3 * taken / (count * (count + 1) / 2)
        print_row(name, f"{taken:.1f} s", f"{per_pair:.2f} ms", f"{seconds['One worker'] / taken:.2f}×")


def solve(address: str, count: int) -> tuple[float, float, int, int]:
    """Seconds for the kernel and for a product, the solver's steps, and the client's peak memory."""
    x = np.random.default_rng(0).standard_normal((count, 10))
    wl.solve(wl.gram(wl.Kernel(wl.mlp(3)), x[:500], client=address), x[:500], ridge=1)  # imports and compiles

    def work() -> tuple[float, float, int]:
        start = time.perf_counter()
        gram = wl.gram(wl.Kernel(wl.mlp(3)), x, client=address).compute()
        kernel_seconds = time.perf_counter() - start
        solution = wl.solve(gram, np.sin(x), ridge=1, solver=wl.ConjugateGradient(tol=1e-4))
        return kernel_seconds, best_seconds({"product": lambda: gram @ x}, 3)["product"], len(solution.history)

    figures, _, peak = time_and_memory(work)
    return *figures, peak


def client_memory(counts: list[int]) -> None:
    print_header("Samples", "Matrix", "Kernel", "One product", "Steps", "Client's peak memory")
    for count in counts:
        with local_cluster(2) as cluster:
            kernel_seconds, product_seconds, steps, peak = in_new_process(solve, cluster.scheduler_address, count)
        times = f"{kernel_seconds:.1f} s", f"{product_seconds:.2f} s"
        print_row(f"{count:,}", f"{4e-9 * count**2:.1f} GB", *times, steps, f"{peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--samples", type=int, nargs="*", default=[10_000, 20_000, 40_000])
    flags = parser.parse_args()
    scaling(flags.images, flags.rounds)
    client_memory(flags.samples)
