"""What `fit --dry-run` announces, against what the fit then does."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from counting import CountingKernel
from houses import houses
from peaks import with_peak
from scipy import sparse
from typer.testing import CliRunner

import widelimit as wl
from widelimit._util.memory import budget
from widelimit.cli import estimates
from widelimit.cli.app import app
from widelimit.estimators import base
from widelimit.matrices.grid import Grid
from widelimit.matrices.samples import Samples
from widelimit.planning.fit import plan_fit
from widelimit.planning.placement import MatrixSizes

ROWS = "rows.npz --net mlp"
JOBS = {  # and where the matrix must then be
    "rows.npz --limit 150 --store kept": "store",
    "rows.npz --limit 150 --memory 2MB": "memory",
    "houses.csv --target price --time 10": "memory",
    f"{ROWS} --store kept": "store",
    f"{ROWS} --store kept --memory 6MB": "store",
    f"{ROWS} --ridge 0.1 --solver cg": "memory",
    f"{ROWS} --ridge 0.1 --solver boosting": "memory",
    f"{ROWS} --time 10": "memory",
    f"{ROWS} --time 0.01 --memory 10MB": "memory",
    "rows.npz --net shallow.json --limit 400 --ridge 1e9 --memory 1MB --engine reference": "recomputed",
    f"{ROWS} --ridge 0.1 --memory 7MB": "memory",
    f"{ROWS} --ridge 0.1 --memory 14MB --solver cholesky": "memory",
    f"{ROWS} --limit 400 --ridge 0 --memory 5MB": "memory",
    "classes.npz --net mlp --task classify": "memory",
    "rows.npz --features 50 --store kept": "features",
    "rows.npz --features 1000 --store kept": "store",
    "rows.npz --features 50 --width 32 --ridge 0.1 --memory 8MB": "features",
    "images.npz --store kept": "store",
    "images.npz --memory 3MB": "memory",
    "images.npz --flips --limit 100 --store kept": "store",
    "images.npz --flips --net mlp --store kept": "store",
    "images.npz --net pyramid5 --features 3000 --store kept": "store",
    "images.npz --flips --features 64 --store kept": "features",
    "images.npz --patches --width 16 --features 200 --flips --store kept": "store",
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("widelimit._util.memory._free_bytes", lambda: 2e9)  # the same for both runs
    random = np.random.default_rng(0)
    x = random.standard_normal((800, 6))
    np.savez("rows.npz", x=x, y=np.sin(x[:, 0]) + x[:, 1] + random.normal(0, 0.1, len(x)))
    np.savez("classes.npz", x=x, y=np.arange(len(x)) % 100)
    np.savez("images.npz", x=random.integers(0, 255, (200, 6, 6, 3), np.uint8), y=np.arange(200) % 4)
    Path("shallow.json").write_text(wl.to_json(wl.Serial(wl.Dense(1))))
    frame, price = houses(120)
    frame.assign(price=price).to_csv("houses.csv", index=False)


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def bytes_written():
    files = (path for path in Path().rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if path.suffix not in (".npz", ".csv", ".json"))


def recorded(monkeypatch, name):
    """The arguments and the result of each call that the estimators make of this function or class."""
    calls, original = [], getattr(base, name)

    def recording(*arguments, **options):
        calls.append((arguments, original(*arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(base, name, recording)
    return calls


def home_of(gram):
    """From what the matrix holds after a fit."""
    if gram._root:
        return "features"
    if any(gram._keeper.ready(region) is None for region in gram._grid):
        return "recomputed"
    return "store" if list(Path().glob("kept/*/*.tile")) else "memory"


@pytest.mark.parametrize("job", JOBS)
def test_the_fit_does_what_was_announced(job, monkeypatch):
    plans, solves, searches = (recorded(monkeypatch, name) for name in ("plan_fit", "solve_system", "LeaveOneOut"))
    dry = run(f"fit {job} --dry-run --json")
    assert not list(Path().glob("kept"))
    assert not solves + searches
    real, peak = with_peak(lambda: run(f"fit {job} -o model.wl --json"))
    announced, done, model = json.loads(dry.stdout), json.loads(real.stdout), wl.load("model.wl")

    members = len(model.estimator_.members_)  # each is a fit of its own, after the first
    if done["importances"]:  # three small copies of the model give them, after the fit
        copies = 3 * (1 + members)
        del plans[-copies:], solves[-copies:], searches[-3 * (not model.ridge_) or len(searches) :]
    del plans[len(plans) - members :], solves[len(solves) - members :]
    (_, foreseen), (_, plan) = plans
    if "Trying kernels" in dry.stderr and plan.ridge:  # it comes from the search
        foreseen = foreseen._replace(ridge=plan.ridge)
    assert foreseen == plan
    (((system, *_), solution),) = solves
    assert home_of(system.gram._base) == JOBS[job]
    assert (system.size, system.memory) == (plan.matrix.shape[0], plan.placement.spare_bytes)
    assert solution.solver == plan.solvers[0]
    assert sum(len(search.y) for _, search in searches) == plan.left_out

    assert announced["n"] == done["n"] == len(model.training_rows_)
    assert announced["solver"] == done["solver"]
    assert f"Kernel: {done['kernel']}." in dry.stderr or "Trying kernels" in dry.stderr
    if isinstance(kernel := model.kernel_, wl.Kernel):
        kernel = replace(kernel, engine="reference") if "--engine" in job else kernel  # a file holds no engine
        assert announced["path"] == kernel.path(model.estimator_.input_shape_)
    else:
        assert announced["path"].startswith("features")
    assert ("computed again" in announced.get("note", "")) == ("again" in real.stderr)
    assert "refused" not in announced.get("note", "")
    assert announced["disk_bytes"] == pytest.approx(bytes_written(), rel=0.05, abs=15_000)  # headers are not counted
    assert peak <= announced["memory_bytes"]
    # The figure includes the 200 MB that an engine's tiles may take.
    assert announced["memory_bytes"] <= 2 * peak + 200e6
    if "--memory" in job and "Trying kernels" not in dry.stderr:  # two megabytes are for the program itself
        limit = budget(job.split("--memory")[1].split()[0])
        assert announced["memory_bytes"] <= limit + model.estimator_.x_train_.nbytes + 2.1e6


@pytest.mark.parametrize(
    "job", ["many.npz --flips --limit 20", "many.npz --limit 20", "long.csv --target d --limit 20"]
)
def test_the_memory_covers_reading_and_preprocessing_all_the_samples(job):
    random = np.random.default_rng(0)
    np.savez("many.npz", x=random.integers(0, 255, (4000, 16, 16, 3), np.uint8), y=np.arange(4000) % 4)
    np.savetxt("long.csv", random.standard_normal((15_000, 4)), "%.4f", ",", header="a,b,c,d", comments="")
    command = f"fit {job} --net mlp --memory 2MB -o model.wl --json"
    announced = json.loads(run(f"{command} --dry-run").stdout)["memory_bytes"]
    real, peak = with_peak(lambda: run(command))
    assert real.exit_code == 0
    assert peak <= announced <= 2 * peak


@pytest.mark.parametrize(
    "job",
    [
        f"{ROWS} --ridge 0.1 --solver cholesky --memory 5MB",
        f"{ROWS} --memory 150kB",
        "classes.npz --net mlp --task classify --memory 8MB",
        "images.npz --memory 400kB",
        "images.npz --patches --width 16 --features 200 --memory 6MB",
    ],
)
def test_a_refusal_is_foreseen(job):
    assert "It would be refused" in run(f"fit {job} --dry-run").stdout
    real = run(f"fit {job} -o model.wl")
    assert real.exit_code == 2
    assert "of memory, but only" in real.stderr


def test_a_solver_that_cannot_fit_is_refused_before_any_entry_is_computed():
    kernel = CountingKernel()
    with pytest.raises(wl.ResourceError, match="Factoring a matrix of 800 rows"):
        wl.KernelRegressor(kernel, ridge=1, solver=wl.Cholesky(), memory="5MB").fit(*np.load("rows.npz").values())
    assert kernel.entries == 0


@pytest.mark.parametrize(
    ("rows", "features", "home", "memory", "form", "lost", "solvers"),
    [
        (8000, 0, "memory", 8e9, "entries", False, ["Cholesky"]),
        (20_000, 0, "memory", 8e9, "entries", False, ["ConjugateGradient", "Cholesky"]),
        (20_000, 0, "cluster", 8e9, "entries", False, ["ConjugateGradient"]),
        (50_000, 0, "memory", 8e9, "entries", True, ["ConjugateGradient"]),  # its triangle takes 10 GB
        (50_000, 0, "store", 8e9, "entries", False, ["ConjugateGradient"]),
        (10**6, 4096, "memory", 64e9, "features", False, ["Cholesky"]),
        (10**6, 4096, "memory", 8e9, "features", True, ["Cholesky"]),  # they take 16 GB
        (50_000, 800_000, "memory", 17e9, "entries", False, ["ConjugateGradient"]),
    ],
)
def test_large_fits_are_planned_as_the_manual_says(rows, features, home, memory, form, lost, solvers):
    sizes = MatrixSizes((rows, rows), True, home, 0, features=features)
    if home == "store":
        sizes = sizes._replace(stored_grid=Grid.even(sizes.shape, True, 2048, fine=True))
    options = {"classifies": True, "centred": True, "ridge": None, "solver": None}
    plan = plan_fit(sizes, int(memory), targets=10, observations=rows, **options)
    assert (plan.placement.form, plan.placement.lost_share > 0, plan.left_out) == (form, lost, 4000)
    assert [type(solver).__name__ for solver in plan.solvers] == solvers
    assert plan.disk_bytes == pytest.approx(4 * rows**2 * (home == "store"), rel=0.05)
    assert plan.memory_bytes <= memory


def test_a_prediction_from_sparse_training_samples_is_foreseen():
    x, y = np.load("rows.npz").values()
    wl.save(wl.KernelRegressor(wl.Rbf(1), ridge=1).fit(sparse.csr_array(x[:50]), y[:50]), "model.wl")
    assert json.loads(run("evaluate model.wl rows.npz --dry-run --json").stdout)["n"] == 800


def test_an_entry_is_priced_from_a_block_that_fills_the_engines_lanes(monkeypatch):
    def pretended(call, first, second=None):  # a sample meets sixteen others at once, in a quarter of a second
        return 0 if second is None else len(first) * -(-len(second) // 16) / 4

    monkeypatch.setattr(estimates, "_timed", pretended)
    assert estimates._seconds_per_entry(wl.Rbf(1), Samples(np.ones((1000, 1))), 10**6) == 1 / 64
