"""Neural Tangents, driven by widelimit's network JSON. It runs in the peer's own environment.

python peer_worker.py JOBS.json RESULTS.json
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from neural_tangents import stax


def translate(layer: dict[str, Any], axes: int) -> Any:
    """The stax layer for one JSON layer, on inputs with this many spatial axes."""

    def per_axis(size: int | list[int]) -> tuple[int, ...]:
        return (size,) * axes if isinstance(size, int) else tuple(size)

    match layer["type"]:
        case "Serial":
            return stax.serial(*(translate(part, axes) for part in layer["layers"]))
        case "Residual":
            branch = translate({**layer, "type": "Serial"}, axes)
            return stax.serial(stax.FanOut(2), stax.parallel(stax.Identity(), branch), stax.FanInSum())
        case "Dense":
            return stax.Dense(layer["width"], layer["w_std"], layer["b_std"] or None)
        case "Conv":
            window = per_axis(layer["size"]), per_axis(layer["stride"]), layer["padding"].upper()
            return stax.Conv(layer["width"], *window, layer["w_std"], layer["b_std"] or None)
        case "AvgPool":
            return stax.AvgPool(per_axis(layer["size"]), per_axis(layer["stride"] or layer["size"]))
        case "LayerNorm":
            return stax.LayerNorm(eps=0.0)
        case "LeakyRelu":
            return stax.LeakyRelu(layer["slope"])
        case "Rff":
            return stax.Rbf(layer["gamma"] / 2)
        case "NormalizedRff":
            return stax.ExpNormalized(layer["gamma"])
        case "Tanh":
            return stax.ElementwiseNumerical(jnp.tanh, deg=100)
    return getattr(stax, layer["type"])()


def run(job: dict[str, Any]) -> dict[str, Any]:
    """The job's kernel and, if it asks for repeats, the best time of the compiled function."""
    jax.config.update("jax_enable_x64", job["dtype"] == "float64")
    x1, x2 = (jnp.asarray(np.array(job[name], job["dtype"])) for name in ("x1", "x2"))
    kernel_fn = translate(job["network"], x1.ndim - 2)[2]
    compiled = jax.jit(lambda a, b: kernel_fn(a, b, job["kind"]))
    values, seconds = np.asarray(compiled(x1, x2)), []
    for _ in range(job["repeats"]):
        start = time.perf_counter()
        compiled(x1, x2).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return {"values": values.tolist(), "seconds": min(seconds, default=None)}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps([run(job) for job in json.loads(Path(sys.argv[1]).read_text())]))
    os._exit(0)  # TensorFlow can hang at a normal exit
