"""The CPU engine against the processor's limits, its growth in threads, samples and pixels, strides and start-up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
from measuring import best_seconds, noise, on_new_samples, print_header, print_row

import widelimit as wl
from widelimit._llvm.machine import Program, aligned_zeros, host
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code

CIFAR, ROUNDS = (32, 32, 3), 3
MYRTLE5 = wl.Kernel(wl.myrtle(5), kind="nngp")
# For each pair of positions. A layer has 3.5 additions for its filter, and 10 operations and a root for its ReLU.
PRODUCT, LAYER, SIGNED_INPUT, POOL = 3, 13.5, 2, 1
CONVOLUTIONS = {5: (2, 1, 1), 10: (3, 3, 3)}  # by stage
FIRST_NETWORKS = {
    "wl.mlp(3)": (784,),
    "wl.mlp(200)": (784,),
    "wl.myrtle(5)": CIFAR,
    "wl.myrtle(10)": CIFAR,
    "wl.Serial(*[wl.Conv(64, w_std=1.4), wl.Relu()] * 50, wl.Flatten())": CIFAR,
}
FIRST_RESULT = """
from dataclasses import replace
import time; start = time.perf_counter()
import numpy as np, widelimit as wl
wl.Kernel({}, kind="nngp")(np.random.default_rng(0).standard_normal((2, *{})))
print(time.perf_counter() - start)
"""


def one_thread(call: Callable[[], object]) -> Callable[[], object]:
    return mock.patch.dict(os.environ, OMP_NUM_THREADS="1")(call)


def bare_loop(step: Callable[[Vec], Vec], turns: int) -> tuple[Callable[[], None], int]:
    """A call that does nothing but `step` on twelve independent registers, and how many numbers it steps."""
    code, form = Code(), Format(32, host().vector_bits // 32)
    memory = code.pointer_argument("values", form.type)
    values = Variable(Vec.load(memory, form, range(12)))
    with code.loop(0, turns):
        values.set(step(values.get()))
    values.get().store(memory, range(12))
    start = aligned_zeros((12, form.lanes), form.dtype)
    start += 0.7
    return partial(Program(code.text(host().vector_bits)), start), start.size * turns


def arithmetic_limit() -> None:
    print_header("NNGP, one core", "Operations per pair", "Roots", "Their times, ms", "Measured", "Over the limit")
    fused, fused_count = bare_loop(lambda x: x * x.constant(0.5) + 0.25, 10**8)
    rooted, root_count = bare_loop(lambda x: (x + 0.5).intrinsic("sqrt"), 4 * 10**6)
    for depth in (5, 10):
        elements = np.array([32, 16, 8]) ** 4
        roots = int(elements @ CONVOLUTIONS[depth])
        operations = LAYER * roots + POOL * elements.sum() + (PRODUCT + SIGNED_INPUT) * elements[0]
        kernel = on_new_samples(wl.Kernel(wl.myrtle(depth), kind="nngp"), 64, 64, CIFAR, ROUNDS + 1)
        seconds = best_seconds({"fused": fused, "roots": rooted, "kernel": one_thread(kernel)}, ROUNDS + 1)
        limits = 1e3 * operations * seconds["fused"] / fused_count, 1e3 * roots * seconds["roots"] / root_count
        measured = 1e3 * seconds["kernel"] / 64**2
        counts = f"{operations / 1e6:.1f} million", f"{roots / 1e6:.2f} million"
        times = f"{limits[0]:.2f} and {limits[1]:.2f}", f"{measured:.2f}", f"{measured / max(limits):.2f}×"
        print_row(f"Myrtle{depth}", *counts, *times)


def growth() -> None:
    training = noise(512, CIFAR)
    for _ in range(2):  # as a model that has predicted before
        MYRTLE5(noise(1, CIFAR), training)
    jobs = {
        "64 × 64 images of 32×32": (64, 64, CIFAR),
        "The same on one thread": (64, 64, CIFAR),
        "Ten times the pairs: 64 × 640": (64, 640, CIFAR),
        "One image × 512 new ones": (1, 512, CIFAR),
    }
    calls = {name: on_new_samples(MYRTLE5, *job, 2) for name, job in jobs.items()}
    calls["The same on one thread"] = one_thread(calls["The same on one thread"])
    jobs["One image × 512 that it has met"] = (1, 512, CIFAR)
    calls["One image × 512 that it has met"] = lambda: MYRTLE5(noise(1, CIFAR), training)
    print_header("Myrtle5's NNGP", "ms per pair", "ns per pair of pixels")
    for name, seconds in best_seconds(calls, 2).items():
        rows, columns, (height, width, _) = jobs[name]
        per_pair = seconds / (rows * columns)
        print_row(name, f"{1e3 * per_pair:.3g}", f"{1e9 * per_pair / (height * width) ** 2:.2f}")


def strides() -> None:
    print_header("Two convolutions on 32×32 images, NTK", "Stride 1, µs per pair", "Stride 2", "Ratio")
    for ending, side in ((wl.GlobalAvgPool(), 32), (wl.Flatten(), 512)):
        nets = {str(s): wl.Serial(wl.Conv(64), wl.Relu(), wl.Conv(64, stride=s), wl.Relu(), ending) for s in (1, 2)}
        calls = {name: on_new_samples(wl.Kernel(net), side, side, CIFAR, ROUNDS) for name, net in nets.items()}
        plain, strided = (1e6 * seconds / side**2 for seconds in best_seconds(calls, ROUNDS).values())
        print_row(f"`{ending}`", f"{plain:.3g}", f"{strided:.3g}", f"{strided / plain:.2f}")


def first_result() -> None:
    def seconds(net: str, shape: tuple[int, ...], cache: str) -> str:
        command = [sys.executable, "-c", FIRST_RESULT.format(net, shape)]
        return f"{float(subprocess.check_output(command, env=os.environ | {'WIDELIMIT_CACHE': cache})):.1f} s"

    print_header("From `import` to the kernel of two samples", "Cold cache", "Warm cache", "Another `w_std`")
    for net, shape in FIRST_NETWORKS.items():
        with tempfile.TemporaryDirectory() as cache:
            other = f"wl.Serial(*(replace(x, w_std=1.3) if hasattr(x, 'w_std') else x for x in {net}.layers))"
            print_row(f"`{net}`", *(seconds(one, shape, cache) for one in (net, net, other)))


def run() -> None:
    arithmetic_limit()
    growth()
    strides()
    first_result()
