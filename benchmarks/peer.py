"""Asking Neural Tangents for kernels, in its own environment."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse

import widelimit as wl

MASK = 1000.0  # the value that pads samples of unequal size


def peer_job(
    kernel: wl.Kernel, x1: Any, x2: Any, *, kinds: Sequence[str] = (), spatial: bool = False, repeats: int = 0
) -> dict[str, Any]:
    """The peer takes tokens as one-hot rows, unequal sizes as a mask, and edges as a dense matrix. `x2` may be None."""
    text = wl.to_json(kernel.net)
    network = json.loads(text.replace('"Positions"', '"TimedPositions"') if repeats else text)["network"]
    sets = [x1] if x2 is None else [x1, x2]
    arrays = [[channels(sample, network["layers"][0]) for sample in x] for x in sets]
    masked = any(len({array.shape for array in x}) > 1 for x in arrays)
    largest, inputs = np.max([array.shape for x in arrays for array in x], axis=0), {}
    for number, (x, values) in enumerate(zip(sets, arrays, strict=True), 1):
        inputs[f"x{number}"] = [padded(array, largest, MASK) if masked else array.tolist() for array in values]
        if isinstance(x[0], wl.Graph):
            inputs[f"edges{number}"] = [padded(adjacency(graph), largest[[0, 0]], 0) for graph in x]
    return {
        "network": network,
        "kinds": list(kinds or [kernel.kind]),
        "parametrization": kernel.parametrization,
        "inputs": inputs,
        "mask": MASK if masked else None,
        "dtype": "float32" if repeats else "float64",
        "spatial": spatial,
        "repeats": repeats,
    }


def channels(sample: Any, first_layer: dict[str, Any]) -> np.ndarray:
    if first_layer["type"] == "Embedding":
        return np.eye(first_layer["vocabulary"])[sample]
    return sample.nodes if isinstance(sample, wl.Graph) else np.asarray(sample)


def padded(values: np.ndarray, shape: np.ndarray, filler: float) -> list[Any]:
    return np.pad(values, [(0, missing) for missing in shape - values.shape], constant_values=filler).tolist()


def adjacency(graph: wl.Graph) -> np.ndarray:
    if issparse(graph.edges):
        return graph.edges.toarray()
    matrix = np.zeros((len(graph.nodes),) * 2)
    matrix[tuple(graph.edges.T)] = 1
    return np.maximum(matrix, matrix.T)


def ask_peer(python: str, jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    # Where nothing is timed, compiling is nearly all of the work.
    flags = {} if any(job["repeats"] for job in jobs) else {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "jobs.json"), Path(folder, "results.json")
        asked.write_text(json.dumps(jobs))
        command = [python, str(Path(__file__).with_name("peer_worker.py")), str(asked), str(answered)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | flags)
        if finished.returncode:
            raise SystemExit(f"Neural Tangents failed:\n{finished.stderr[-3000:]}")
        return json.loads(answered.read_text())
