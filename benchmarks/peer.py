"""Asking Neural Tangents for kernels, in its own environment."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import widelimit as wl


def peer_job(kernel: wl.Kernel, x1: np.ndarray, x2: np.ndarray, *, repeats: int = 0) -> dict[str, Any]:
    network = json.loads(wl.to_json(kernel.net))["network"]
    inputs = {"x1": x1.tolist(), "x2": x2.tolist(), "dtype": x1.dtype.name}
    return {"network": network, "kind": kernel.kind, "repeats": repeats, **inputs}


def ask_peer(python: str, jobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "jobs.json"), Path(folder, "results.json")
        asked.write_text(json.dumps(jobs))
        command = [python, str(Path(__file__).with_name("peer_worker.py")), str(asked), str(answered)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            raise SystemExit(f"Neural Tangents failed:\n{finished.stderr[-3000:]}")
        return json.loads(answered.read_text())
