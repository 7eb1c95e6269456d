"""Check the GPU engine against the reference, time it beside plain PyTorch, and sweep its launch settings.

It needs only NumPy, SciPy, scikit-learn, numba-cuda and PyTorch, and writes its results as JSON after every step.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from measuring import best_seconds
from torch.nn import functional

import widelimit as wl
from widelimit._llvm.machine import host
from widelimit.engines.gpu import card
from widelimit.engines.routing import compiled_evaluator
from widelimit.engines.tiling import kernel_matrix
from widelimit.networks.lowering import lower

MEMORY = "8GB"
CONVOLUTIONS = {5: (2, 1, 1), 7: (2, 2, 2), 10: (3, 3, 3)}
SWEEP = [card.Launch(threads=64), card.Launch(threads=256), card.Launch(batch_bytes=1 << 25)]
SWEEP += [card.Launch(most_blocks=4096), card.Launch(strip=4), card.Launch(strip=6), card.Launch(strip=12)]


def plain_myrtle(depth: int, kind: str, x1: torch.Tensor, x2: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A call that gives each k(x1[i], x2[i]) the usual way, from tensors of shape (pairs, p_y, p_x, q_y, q_x)."""

    def box(t: torch.Tensor) -> torch.Tensor:
        t = functional.pad(t, (1,) * 8)
        t = t[:, :-2, :, :-2] + t[:, 1:-1, :, 1:-1] + t[:, 2:, :, 2:]
        return (t[:, :, :-2, :, :-2] + t[:, :, 1:-1, :, 1:-1] + t[:, :, 2:, :, 2:]) * (2 / 9)

    def pool(t: torch.Tensor, size: int) -> torch.Tensor:
        side = t.shape[1] // size
        kept = t[:, : side * size, : side * size, : side * size, : side * size]
        return kept.reshape(len(t), *(side, size) * 4).mean((2, 4, 6, 8))

    def run(a: torch.Tensor, b: torch.Tensor, norms: Callable[[torch.Tensor], tuple[Any, Any]]) -> torch.Tensor:
        def relu(cov: torch.Tensor, ntk: Any, normalize: bool = False) -> tuple[torch.Tensor, Any]:
            first, second = norms(cov)
            scale = first[..., None, None] * second[:, None, None]
            cosine = (cov / scale).clamp(-1, 1)
            rest = torch.acos(-cosine) / torch.pi
            value = (torch.sqrt(1 - cosine**2) / torch.pi + rest * cosine) / 2
            ntk = None if ntk is None else ntk * rest / (2 * scale if normalize else 2)
            return value if normalize else value * scale, ntk

        cov = torch.einsum("nijc,nklc->nijkl", a, b) / a.shape[-1]
        ntk = torch.zeros_like(cov) if kind == "ntk" else None
        for stage, count in enumerate(CONVOLUTIONS[depth]):
            for _ in range(count):
                cov = box(cov)
                cov, ntk = relu(cov, None if ntk is None else box(ntk) + cov)
            cov, ntk = (None if t is None else pool(t, 2 if stage < 2 else t.shape[1]) for t in (cov, ntk))
        cov, ntk = relu(2 * cov, None if ntk is None else 2 * (ntk + cov), normalize=True)
        return (cov if ntk is None else ntk + cov).flatten()

    def own_norms(x: torch.Tensor) -> list[torch.Tensor]:
        kept: list[torch.Tensor] = []

        def record(cov: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            kept.append(torch.einsum("nijij->nij", cov).sqrt())
            return kept[-1], kept[-1]

        run(x, x, record)
        return kept

    norms1, norms2 = own_norms(x1), own_norms(x2)
    return lambda: run(x1, x2, partial(lambda pairs, cov: next(pairs), zip(norms1, norms2, strict=True)))


class Benchmark:
    def __init__(self, side: int, images: int, device: str) -> None:
        self.x1, self.x2 = np.random.default_rng(0).standard_normal((2, images, side, side, 3))
        self.device = device

    def ours(self, depth: int, kind: str, settings: card.Launch) -> dict[str, float]:
        plan, pairs = lower(wl.myrtle(depth), self.x1.shape[1:]), len(self.x1) * len(self.x2)
        evaluator, start = compiled_evaluator(plan, kind == "ntk", host().vector_bits, settings), time.perf_counter()
        sample = kernel_matrix(evaluator, self.x1[:2], self.x2[:2], None, MEMORY)
        first_call = time.perf_counter() - start
        expected = wl.Kernel(wl.myrtle(depth), kind=kind, engine="reference")(self.x1[:2], self.x2[:2], memory=MEMORY)
        error = float(np.abs(sample - expected).max() / expected.max())
        if error > wl.Kernel(wl.myrtle(depth), kind=kind).precision:
            raise wl.AccuracyError(f"Myrtle{depth}'s {kind} differs from the reference by {error:.1e}.")
        blocks, out = [evaluator.prepare(x) for x in (self.x1, self.x2)], np.empty((len(self.x1), len(self.x2)))
        calls = {
            "pairs": lambda: evaluator.tile(*blocks, np.ones(out.shape, bool), lambda entries: None, out),
            "prepare": lambda: evaluator.prepare(np.random.default_rng().standard_normal(self.x1.shape)),  # new to it
        }
        seconds = best_seconds(calls, rounds=1 if card.simulated() else 2)  # the simulator's times mean nothing
        return {
            "error": error,
            "first_call_seconds": first_call,
            "microseconds_per_pair": 1e6 * seconds["pairs"] / pairs,
            "cpu_microseconds_per_image": 1e6 * seconds["prepare"] / len(self.x1),
        }

    @patch("widelimit.engines.differentiable.kernel._VALUES_WORTH_COMPILING", 0)  # or a tiny job takes the reference
    def gradient(self, net: wl.Serial) -> dict[str, float]:
        """Value and gradient in the first set through `Kernel.torch`, with the CPU's share, beside the value alone."""
        kernels = {name: wl.Kernel(net, kind="nngp", engine=name) for name in ("gpu", "cpu")}
        x1, x2 = (self.x1[:1], self.x2[:1]) if card.simulated() else (self.x1[:64], self.x2[:64])

        def slopes(engine: str) -> torch.Tensor:
            x = torch.tensor(x1, device=self.device, requires_grad=True)
            return torch.autograd.grad(kernels[engine].torch(x, x2, memory=MEMORY).sum(), x)[0].cpu()

        found, expected = slopes("gpu"), slopes("cpu")
        calls = {name: partial(slopes, name) for name in kernels}
        calls["value"] = lambda: kernels["gpu"](x1, x2, memory=MEMORY)
        seconds = best_seconds(calls, rounds=1 if card.simulated() else 2)
        return {
            "error": ((found - expected).abs().max() / expected.abs().max()).item(),
            "microseconds_per_pair": 1e6 * seconds["gpu"] / (len(x1) * len(x2)),
            "times_the_value": seconds["gpu"] / seconds["value"],
            "speed_up_on_cpu_engine": seconds["cpu"] / seconds["gpu"],
        }

    def pytorch(self, depth: int, kind: str) -> dict[str, float]:
        x1, x2 = (torch.tensor(x[:64], dtype=torch.float32, device=self.device) for x in (self.x1, self.x2))
        call = plain_myrtle(depth, kind, x1, x2)
        expected = wl.Kernel(wl.myrtle(depth), kind=kind, engine="cpu")(self.x1[:1], self.x2[:1], memory=MEMORY).item()
        seconds = best_seconds({"": lambda: call().cpu()}, rounds=3)[""]
        return {"error": abs(call()[0].item() / expected - 1), "microseconds_per_pair": 1e6 * seconds / len(x1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-benchmark.json"))
    parser.add_argument("--side", type=int, default=32, help="of the images")
    parser.add_argument("--images", type=int, default=256, help="on each side of the timed tile")
    parser.add_argument("--seconds", type=float, default=400, help="after which no further step begins")
    parser.add_argument("--sweep", type=int, default=len(SWEEP), help="how many launch settings to try")
    arguments, start = parser.parse_args(), time.perf_counter()
    try:
        card.require_card()
    except wl.WidelimitError as error:
        sys.exit(str(error))
    benchmark = Benchmark(arguments.side, arguments.images, "cuda" if torch.cuda.is_available() else "cpu")
    name = "simulator" if card.simulated() else card.cuda().get_current_device().name
    results: dict[str, Any] = {
        "card": name.decode() if isinstance(name, bytes) else name,
        "pytorch_on": benchmark.device,
    }
    results |= {"side": arguments.side, "rows": [], "sweep": [], "skipped": [], "failed": []}

    def row(depth: int, kind: str) -> None:
        results["rows"].append(entry := {"depth": depth, "kind": kind})
        entry["widelimit"] = ours = benchmark.ours(depth, kind, card.Launch())
        if benchmark.device == "cuda" or card.simulated():
            entry["pytorch"] = plain = benchmark.pytorch(depth, kind)
            entry["speed_up"] = plain["microseconds_per_pair"] / ours["microseconds_per_pair"]

    def whole_call(depth: int) -> None:
        """With each image's preparation on the CPU, as users see it."""
        x1, x2 = np.random.default_rng(1).standard_normal((2, 4 * arguments.images, *benchmark.x1.shape[1:]))
        x1, kernel = x1[: 1 if card.simulated() else None], wl.Kernel(wl.myrtle(depth), kind="nngp", engine="gpu")
        seconds = best_seconds({"": lambda: kernel(x1, x2, memory=MEMORY)}, rounds=1)[""]
        results["whole_call_microseconds_per_pair"] = 1e6 * seconds / (len(x1) * len(x2))

    def gradient(depth: int) -> None:
        """The simulator only shows that this step works, for which one layer is enough."""
        net = wl.Serial(wl.Conv(4), wl.Relu(), wl.Flatten()) if card.simulated() else wl.myrtle(depth)
        results["nngp_gradient"] = benchmark.gradient(net)

    def swept(settings: card.Launch) -> None:
        results["sweep"].append(settings._asdict() | benchmark.ours(10, "nngp", settings))

    steps = [partial(row, depth, kind) for kind in ("nngp", "ntk") for depth in (10, 5, 7)]
    steps += [partial(whole_call, 10), partial(gradient, 5)]
    for step in steps + [partial(swept, settings) for settings in SWEEP[: arguments.sweep]]:
        if time.perf_counter() - start > arguments.seconds:
            results["skipped"].append(repr(step.args))
        else:
            print(*step.args, file=sys.stderr, flush=True)
            try:
                step()
            except Exception as error:  # time on a card is scarce, so the other steps still run
                traceback.print_exc()
                results["failed"].append(f"{step.args}: {error!r}")
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    print(arguments.output.read_text())
    sys.exit(1 if results["failed"] else 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("WIDELIMIT_CACHE", cache)
        main()
