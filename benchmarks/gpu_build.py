"""Compile the GPU engine's kernels for an H100, with no card, and count their registers, spills and instructions."""

import argparse
import json
import os
import re
import subprocess
import tempfile
from importlib.metadata import files
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from numba.cuda import types

import widelimit as wl
from widelimit.engines.accuracy.guard import everywhere
from widelimit.engines.gpu import card
from widelimit.engines.gpu.pairs import CLEAR
from widelimit.engines.gpu.vectors import EntriesCode
from widelimit.engines.routing import compiled_evaluator
from widelimit.networks.lowering import lower

CAPABILITY = (9, 0)
# An H100 SXM: 132 multiprocessors at 1.755 GHz. Each cycle, one issues four warps' instructions, of which one a load.
INSTRUCTIONS_PER_SECOND, LOADS_PER_SECOND = 132 * 1.755e9 * 128, 132 * 1.755e9 * 32


def disassembled(binary: bytes) -> str:
    program = next(file.locate() for file in files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary)
        return subprocess.run([program, "-c", file.name], capture_output=True, text=True, check=True).stdout


def built(kernel: Any, signature: tuple[Any, ...], *, count: bool = False) -> dict[str, Any]:
    """As for a launch, with a stand-in for the card, so that the binary is the one that a card would run."""
    device = SimpleNamespace(compute_capability=CAPABILITY, id=0)
    with (
        patch("numba.cuda.dispatcher.get_current_device", lambda: device),
        patch("numba.cuda.cudadrv.devices.get_context", lambda *_: SimpleNamespace(device=device)),
        patch("numba.cuda.dispatcher._Kernel.bind", lambda self: self._codelibrary.get_cubin()),
    ):
        listing = disassembled(bytes(kernel.compile(signature)._codelibrary.get_cubin().code))
    return {
        "registers": 1 + max(map(int, re.findall(r"\bR(\d+)", listing))),
        "spill_instructions": len(re.findall(r"\b(STL|LDL)\b", listing)),
        "shared_memory_instructions": len(re.findall(r"\b(STS|LDS|ATOMS)\b", listing)),
    } | (counted(listing) if count else {})


def counted(listing: str) -> dict[str, int]:
    """The instructions of the loop over rows, which is the second longest, and the rest of the longest."""
    instructions, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            instructions.append(line)
            if (branch := re.search(r"BRA.*(\.L_x_\d+)", line)) and branch[1] in labels:
                loops.append(instructions[labels[branch[1]] :])
    task, row = sorted(loops, key=len, reverse=True)[:2]
    memory = sum(bool(re.search(r"\b(LDG?|REDG?|ATOMG?|STG?)\b", line)) for line in row)
    return {"per_row": len(row), "per_task": len(task) - len(row), "memory_per_row": memory}


def body_figures(net: Any, shape: tuple[int, ...], kind: str, bits: int, *, count: bool) -> dict[str, Any]:
    body = compiled_evaluator(lower(net, shape), kind == "ntk", 256, card.Launch()).inner.pairs.kernels(bits)
    real, table = getattr(types, f"float{bits}")[::1], types.int64[::1]
    pairs, tensor = types.int64[:, ::1], (table, table, real)
    signature = (real, real, real, pairs, *[types.int64] * 3, pairs, *tensor, *tensor, *[types.float64[:, ::1]] * 2)
    built(card.loaded(CLEAR).clear, (real, types.int64))
    kernels = [built(card.loaded(text).segment, signature, count=count) for text in body.texts]
    result: dict[str, Any] = {"kernels": kernels}
    if count:
        instructions = loads = 0
        for kernel, segment, tasks in zip(kernels, body.segments, body.tasks, strict=True):
            rows = int(np.sum(segment.last_size[0] + segment.lag - np.abs(tasks[:, 0])))
            instructions += rows * kernel["per_row"] + len(tasks) * kernel["per_task"]
            loads += rows * kernel["memory_per_row"]
        seconds = max(instructions / INSTRUCTIONS_PER_SECOND, loads / LOADS_PER_SECOND)
        result |= {"instructions_per_pair": instructions, "loads_per_pair": loads, "least_microseconds": 1e6 * seconds}
    return result


def slope_figures(net: Any, shape: tuple[int, ...], kind: str, bits: int) -> list[dict[str, Any]]:
    """Of the kernels of the backward pass."""
    pairs = compiled_evaluator(lower(net, shape), kind == "ntk", 256, card.Launch()).inner.pairs
    real, table, whole, wide = getattr(types, f"float{bits}")[::1], types.int64[::1], types.int64[:, ::1], types.float64
    data = (*[real] * 3, *[wide[::1]] * 3, whole, wide[:, ::1], types.int64, types.int64)
    signature = (*data, whole, whole, wide[:, ::1], table, table, *[real] * 3)
    return [built(card.loaded(text).layer, signature) for text in pairs.slope_kernels(bits).texts]


def every_kind_of_kernel() -> None:
    """The simulator checks no types. This compiles what Myrtle does not use."""
    conv, circular = wl.Conv(4, 2, b_std=0.1), wl.Conv(4, 2, padding="circular")
    block = wl.Residual(wl.LayerNorm(), wl.Gelu(), circular, wl.Sin(), conv)
    net = wl.Serial(conv, block, wl.Abs(), wl.AvgPool(2, stride=1), conv, wl.Erf(), wl.Flatten())
    for bits in (32, 64):
        body_figures(net, (3, 2, 9), "ntk", bits, count=False)
    text = wl.Serial(wl.Embedding(5, 4), wl.Positions(), wl.Conv(4, 1, stride=2), wl.GlobalAvgPool())
    body_figures(text, (5,), "nngp", 32, count=False)
    slope_figures(wl.Serial(conv, wl.Relu(), wl.Flatten()), (2, 2, 2), "ntk", 32)
    dense = wl.Serial(wl.Dense(4), wl.Residual(wl.LayerNorm(), wl.LeakyRelu(0.1), wl.Dense(4)), wl.Rff())
    code, matrix = EntriesCode(compiled_evaluator(lower(dense, 3), True, 256).head, everywhere), types.float64[:, ::1]
    built(
        card.loaded(code.text).entries, (matrix, matrix, types.int64, types.float64[::1], types.int32[:, ::1], matrix)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=10, help="of the Myrtle network")
    parser.add_argument("--kinds", nargs="+", default=["nngp", "ntk"])
    parser.add_argument("--count", action="store_true", help="count the instructions for each pair")
    parser.add_argument("--others", action="store_true", help="also compile every other kind of kernel")
    parser.add_argument("--gradient", action="store_true", help="also compile the backward pass")
    arguments = parser.parse_args()
    cache = tempfile.TemporaryDirectory()  # so that these builds never reach a card's own cache
    os.environ["WIDELIMIT_CACHE"] = cache.name
    if arguments.others:
        every_kind_of_kernel()
    myrtle = wl.myrtle(arguments.depth)
    figures = {kind: body_figures(myrtle, (32, 32, 3), kind, 32, count=arguments.count) for kind in arguments.kinds}
    for kind in arguments.kinds * arguments.gradient:
        figures[kind]["backward_kernels"] = slope_figures(myrtle, (32, 32, 3), kind, 32)
    print(json.dumps(figures))
