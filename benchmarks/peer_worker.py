"""Neural Tangents, driven by the jobs of peer.py. It runs in the peer's own environment.

python peer_worker.py JOBS.json RESULTS.json
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from measuring import peak_megabytes
from peer_layers import translate

LONG_ENOUGH = 10  # seconds, after which a job is not repeated


def by_rows(values: jax.Array, is_reversed: bool) -> jax.Array:
    """The peer's axes are (n1, n2, H1, H2, W1, W2), or with W first. Ours are (n1, n2, H1 · W1, H2 · W2)."""
    firsts = range(2, values.ndim, 2)[:: -1 if is_reversed else 1]
    ordered = values.transpose(0, 1, *firsts, *(axis + 1 for axis in firsts))
    return ordered.reshape(*values.shape[:2], np.prod([values.shape[axis] for axis in firsts]), -1)


def run(job: dict[str, Any]) -> dict[str, Any]:
    """The job's kernels and, if it asks for repeats, the compiled function's best time and its memory."""
    jax.config.update("jax_enable_x64", job["dtype"] == "float64")
    inputs = {name: jnp.asarray(np.array(values, job["dtype"])) for name, values in job["inputs"].items()}
    kernel_fn = translate(job["network"], inputs["x1"].shape, job["parametrization"])[2]

    def kernels(x1: Any, x2: Any = None, edges1: Any = None, edges2: Any = None) -> list[jax.Array]:
        options = {"pattern": (edges1, edges2), "mask_constant": job["mask"]}
        if not job["spatial"]:
            return list(kernel_fn(x1, x2, tuple(job["kinds"]), **options))
        found = kernel_fn(x1, x2, diagonal_spatial=False, **options)
        return [by_rows(getattr(found, kind), found.is_reversed) for kind in job["kinds"]]

    compiled = partial(jax.jit(kernels).lower(**inputs).compile(), **inputs)
    values, seconds = [], []

    def call() -> np.ndarray:
        start = time.perf_counter()
        values[:] = jax.block_until_ready(compiled())
        seconds.append(time.perf_counter() - start)
        return np.asarray(values[0])

    megabytes = peak_megabytes(call)
    while len(seconds) <= job["repeats"] and sum(seconds) < LONG_ENOUGH:
        call()
    costs = {"seconds": min(seconds), "megabytes": megabytes} if job["repeats"] else {}
    return costs | {kind: matrix.tolist() for kind, matrix in zip(job["kinds"], values, strict=True)}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([run(job) for job in json.loads(Path(sys.argv[1]).read_text())]))
    os._exit(0)  # TensorFlow can hang at a normal exit
