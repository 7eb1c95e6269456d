"""What `fit --dry-run` announces, against what the fit then does."""

import json
from pathlib import Path

import numpy as np
import pytest
from peaks import with_peak
from typer.testing import CliRunner

import widelimit as wl
from widelimit._util.memory import budget
from widelimit.cli import estimates
from widelimit.cli.app import app
from widelimit.matrices.samples import Samples

ROWS = "rows.npz --net mlp"
JOBS = [
    "rows.npz --limit 150 --store kept",
    f"{ROWS} --store kept",
    f"{ROWS} --ridge 0.1 --solver cg",
    f"{ROWS} --ridge 0.1 --solver boosting",
    f"{ROWS} --time 10",
    f"{ROWS} --ridge 1e5 --memory 4MB",
    f"{ROWS} --ridge 0.1 --memory 7MB",
    f"{ROWS} --ridge 0.1 --memory 14MB",
    "classes.npz --net mlp --task classify",
    "rows.npz --features 50 --store kept",
    "rows.npz --features 1000 --store kept",
    "rows.npz --features 50 --width 32 --ridge 0.1 --memory 8MB",
    "images.npz --store kept",
    "images.npz --flips --limit 100 --store kept",
    "images.npz --flips --net mlp --store kept",
    "images.npz --flips --features 64 --store kept",
    "images.npz --patches --width 16 --features 200 --flips --store kept",
]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    x = random.standard_normal((800, 6))
    np.savez("rows.npz", x=x, y=np.sin(x[:, 0]) + x[:, 1] + random.normal(0, 0.1, len(x)))
    np.savez("classes.npz", x=x, y=np.arange(len(x)) % 100)
    np.savez("images.npz", x=random.integers(0, 255, (200, 6, 6, 3), np.uint8), y=np.arange(200) % 4)


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def bytes_written():
    return sum(path.stat().st_size for path in Path().rglob("*") if path.is_file() and path.suffix != ".npz")


@pytest.mark.parametrize("job", JOBS)
def test_the_fit_does_what_was_announced(job):
    dry = run(f"fit {job} --dry-run --json")
    assert not list(Path().glob("kept"))
    real, peak = with_peak(lambda: run(f"fit {job} -o model.wl --json"))
    announced, done, model = json.loads(dry.stdout), json.loads(real.stdout), wl.load("model.wl")

    assert announced["n"] == done["n"] == len(model.training_rows_)
    assert announced["solver"] == done["solver"]
    assert f"Kernel: {done['kernel']}." in dry.stderr or "Kernel: by a search." in dry.stderr
    if isinstance(model.kernel_, wl.Kernel):
        assert announced["path"] == model.kernel_.path(model.estimator_.input_shape_)
    else:
        assert announced["path"].startswith("features")
    assert ("computed again" in announced.get("note", "")) == ("again" in real.stderr)
    assert "refused" not in announced.get("note", "")
    assert announced["disk_bytes"] == pytest.approx(bytes_written(), rel=0.05, abs=15_000)  # headers are not counted
    assert peak <= announced["memory_bytes"]
    # The figure includes the 200 MB that an engine's tiles may take, as far as the limit allows beside the data.
    limit = budget(job.split()[-1] if "--memory" in job else None) + model.estimator_.x_train_.nbytes + 1.1e6
    assert announced["memory_bytes"] <= min(2 * peak + 200e6, limit)


@pytest.mark.parametrize(
    "job",
    [
        f"{ROWS} --ridge 0.1 --solver cholesky --memory 5MB",
        f"{ROWS} --memory 150kB",
        "classes.npz --net mlp --task classify --memory 8MB",
        "images.npz --memory 400kB",
    ],
)
def test_a_refusal_is_foreseen(job):
    assert "It would be refused" in run(f"fit {job} --dry-run").stdout
    real = run(f"fit {job} -o model.wl")
    assert real.exit_code == 2
    assert "of memory, but only" in real.stderr


def test_an_entry_is_priced_from_a_block_that_fills_the_engines_lanes(monkeypatch):
    def pretended(call, first, second=None):  # a sample meets sixteen others at once, in a quarter of a second
        return 0 if second is None else len(first) * -(-len(second) // 16) / 4

    monkeypatch.setattr(estimates, "_timed", pretended)
    assert estimates._seconds_per_entry(wl.Rbf(1), Samples(np.ones((1000, 1))), 10**6) == 1 / 64
