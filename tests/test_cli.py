import csv
import io
import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from image_sets import write_image_set
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app

NAMES = ["zero", "=1+1", "-1", "007", "a,b", "five", "six", "seven", "eight", "nine"]
IMAGES, LABELS = (15 * load_digits().images).astype(np.uint8), load_digits().target


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_set(tmp_path / "digits/train-00000-of-00001.parquet", IMAGES[:300], LABELS[:300], NAMES)
    write_image_set(tmp_path / "digits/test-00000-of-00001.parquet", IMAGES[300:360], LABELS[300:360], NAMES)
    x = np.random.default_rng(0).standard_normal((200, 2))
    y = np.sin(x[:, 0]) + x[:, 1]
    np.savez("table.npz", x_train=x[:150], y_train=y[:150], x_test=x[150:], y_test=y[150:])
    np.savez("holes.npz", x=IMAGES[:4], y=[0, 1, 0, np.nan])
    np.savez("grey.npz", x=IMAGES[:100], y=LABELS[:100] + 10)


def run(command, status=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def figures(command):
    return json.loads(run(f"{command} --json").stdout)


def test_demo():
    result = figures("demo")
    assert result["accuracy"] >= 0.98
    assert result["n"] == 450


def test_fit_evaluate_and_predict_do_what_python_does():
    assert figures("fit digits --limit 150 --seed 4 -o m.wl")["n"] == 150
    (x, y), (new, truth) = wl.read("digits"), wl.read("digits", split="test")
    chosen = wl.subsample(y, 150, seed=4)
    whitening = wl.ZCA(eps=wl.load("m.wl").estimator_.preprocess_.eps)  # `fit` raises it for so few samples
    model = wl.KernelClassifier(wl.Kernel(wl.myrtle(5), kind="nngp"), preprocess=whitening.fit(x))
    expected = model.fit(x[chosen], y[chosen]).predict(new)
    np.testing.assert_allclose(wl.load("m.wl").dual_coef_, model.dual_coef_)
    assert figures("evaluate m.wl digits")["accuracy"] == np.mean(expected == truth) > 0.7
    assert figures("evaluate m.wl digits --split train --limit 20 --engine reference")["n"] == 20
    printed = run("predict m.wl digits").stdout
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(printed))] == [
        "'=1+1" if name == "=1+1" else name for name in expected
    ]
    assert run("predict m.wl digits -o out.csv").stdout == ""
    with open("out.csv") as file:
        assert file.read() == printed


@pytest.mark.parametrize(
    ("flags", "solver"),
    [
        ("", wl.Cholesky()),
        ("--solver cg --activation Erf --kind nngp", wl.ConjugateGradient()),
        ("--solver boosting --block-size 75 --ridge 0.01", wl.Boosting(75)),
        ("--time 500 --preprocess none --memory 1GB", wl.GradientFlow(500)),
    ],
)
def test_regression(flags, solver):
    assert figures(f"fit table.npz -o m.wl {flags}")["converged"]
    assert wl.load("m.wl").solver_ == solver
    score, truth = figures("evaluate m.wl table.npz"), wl.read("table.npz", split="test")[1]
    predicted = np.loadtxt(io.StringIO(run("predict m.wl table.npz --plain").stdout), skiprows=1)
    assert score["rmse"] == pytest.approx(np.sqrt(np.mean((predicted - truth) ** 2)))
    assert score["r2"] > 0.95


@pytest.mark.parametrize("flags", ["", "--net mlp", "--flips --limit 90"])
def test_grey_images_without_a_channel_axis(flags):
    run(f"fit grey.npz -o m.wl {flags}")
    assert figures("evaluate m.wl grey.npz")["accuracy"] > 0.9
    assert wl.load("m.wl").flips_ == ("folded" if "flips" in flags else "none")


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("--net pyramid7 --features 900 --store kept", wl.SmallNetworks(wl.pyramid(7), 900)),
        ("--net myrtle7 --features 900 --width 8", wl.RandomFeatures(wl.myrtle(7, width=8), 900)),
        (
            "--patches --width 32 --features 200 --flips",
            wl.Composed(
                wl.PatchFeatures(filters=(32, 32, 32), n_features=200, branches=True, rounded=True),
                wl.Serial(wl.LayerNorm(), wl.NormalizedRff()),
            ),
        ),
    ],
)
def test_features(flags, kernel):
    assert figures(f"fit digits {flags} --dry-run")["path"].startswith("features")
    run(f"fit digits -o m.wl {flags} --preprocess standard")
    assert repr(wl.load("m.wl").kernel_).replace("Dense(1)", "Dense(10)") == repr(kernel)
    assert figures("evaluate m.wl digits --engine reference")["accuracy"] > 0.7
    assert figures("evaluate m.wl digits --dry-run")["path"].startswith("features")


@pytest.mark.parametrize(
    ("shape", "flags", "said"),
    [
        ((2000, 32, 32), "", "too slow.*patch features"),
        ((2000, 32, 32), "--limit 500 --preprocess zca", "myrtle5 nngp, exact"),
        ((2000, 32, 32), "--net myrtle5", "myrtle5 nngp, exact"),
        ((70_000, 2), "--ridge 1", "too slow.*random features of mlp"),
    ],
)
def test_features_stand_in_where_the_exact_kernel_is_too_slow(shape, flags, said):
    np.savez("large.npz", x=np.random.default_rng(0).integers(0, 99, shape, np.uint8), y=np.arange(shape[0]) % 2)
    assert re.search(said, run(f"fit large.npz {flags} --dry-run").stderr, re.DOTALL)


@pytest.mark.parametrize("limit", [40, 41])
def test_an_estimate_from_a_smaller_model_says_so(limit, monkeypatch):
    for module in ("planning.fit", "cli.fitting"):
        monkeypatch.setattr(f"widelimit.{module}.LARGEST_RIDGE_SEARCH", 40)
    said = run(f"fit digits --net mlp --limit {limit} -o m.wl").stderr
    assert ("a model of at most 40 samples" in said) == (limit > 40)


def test_patches_with_the_ntk():
    assert figures("fit digits -o m.wl --patches --width 16 --features 64 --kind ntk")["held_out"]["accuracy"] > 0.8


def test_a_store_serves_later_fits_and_evaluations(tmp_path):
    def tiles_after(flags):
        run(f"fit digits --limit 60 -o m.wl --store kept {flags}")
        run("evaluate m.wl digits --store kept")
        return {path: path.stat().st_ino for path in tmp_path.glob("kept/*/*.tile")}

    assert tiles_after("") == tiles_after("--ridge 0.1 --solver cg")
    assert len(list(tmp_path.glob("kept/*/manifest.json"))) == 2


def test_dry_run_names_the_path_and_writes_nothing(tmp_path):
    too_long_to_compile = wl.Serial(*[wl.Conv(4), wl.Relu()] * 101, wl.Flatten())
    (tmp_path / "net.json").write_text(wl.to_json(too_long_to_compile))
    before = set(tmp_path.rglob("*"))
    text = run("fit digits -o m.wl --store kept --dry-run").stdout
    assert all(word in text for word in ("compiled", "Time", "Memory", "Disk"))
    assert figures("fit digits --net net.json --limit 20 --dry-run")["path"].startswith("general")
    assert figures("fit digits --store kept --dry-run")["disk_bytes"] > 4 * 300**2
    assert set(tmp_path.rglob("*")) == before
    run("fit digits --limit 20 -o m.wl")
    assert "compiled" in run("evaluate m.wl digits --dry-run").stdout
    assert "compiled" in run("predict m.wl digits --dry-run").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere -o m.wl", "no such file"),
        ("fit digits", "-o MODEL"),
        ("fit digits -o nowhere/m.wl", "does not exist"),
        ("fit table.npz -o table.npz", "overwrite"),
        ("fit digits -o m.wl --net myrtle6", "myrtle5"),
        ("fit digits -o m.wl --activation swish", "relu"),
        ("fit digits -o m.wl --ridge -1", "at least 0"),
        ("fit digits -o m.wl --memory 1kB", "needs"),
        ("fit digits -o m.wl --engine gpu", "needs an NVIDIA GPU"),
        ("fit digits -o m.wl --target price", "It has: label"),
        ("fit digits -o m.wl --task regress", "real numbers"),
        ("fit digits -o m.wl --solver cg --time 3", "--solver flow"),
        ("fit digits -o m.wl --store table.npz", "is a file"),
        ("fit table.npz -o m.wl --net myrtle5", "needs spatial axes"),
        ("fit digits -o m.wl --patches --net myrtle5", "no --net"),
        ("fit digits -o m.wl --features 99 --kind ntk", "NNGP"),
        ("fit digits -o m.wl --net pyramid5 --features 8 --width 8", "Leave out --width"),
        ("fit digits -o m.wl --width 8", "--features"),
        ("fit table.npz -o m.wl --patches", "needs images"),
        ("fit table.npz -o m.wl --flips", "images"),
        ("evaluate table.npz digits", "not a widelimit-model file"),
        ("evaluate good.wl grey.npz", "none of its labels"),
        ("evaluate good.wl holes.npz", "NaN, first in sample 3"),
        ("fit holes.npz --limit 2 --dry-run", "NaN, first in sample 3"),
        ("fit table.npz --task classify --dry-run", "continuous"),
        ("predict good.wl table.npz", "shape"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(tmp_path, command, message):
    if "good.wl" in command:
        run("fit digits --limit 20 --net mlp -o good.wl")
    result = run(command, status=2)
    assert message in result.stderr.splitlines()[-1]
    assert result.stdout == ""
    assert not (tmp_path / "m.wl").exists()


def test_ctrl_c_stops_a_job_of_hours(tmp_path):
    np.savez("large.npz", x=np.random.default_rng(0).standard_normal((40, 160, 160, 1)), y=np.arange(40) % 2)
    command = [
        sys.executable,
        "-m",
        "widelimit",
        "fit",
        "large.npz",
        "-o",
        "m.wl",
        "--net",
        "myrtle10",
        "--size",
        "160",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        while "Kernel:" not in job.stderr.readline():
            assert job.poll() is None
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(4)
        job.send_signal(signal.SIGINT)
        try:
            errors = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert job.returncode == 130
    assert "Traceback" not in errors
    assert not (tmp_path / "m.wl").exists()


@pytest.mark.parametrize("flags", ["--net mlp --features 64 --width 8", "--patches --width 8 --features 32"])
def test_the_seed_draws_the_features(flags):
    def predicted(seed):
        run(f"fit grey.npz -o m.wl {flags} --seed {seed}")
        return wl.load("m.wl").predict_proba(IMAGES[100:110, ..., None])

    first = predicted(1)
    np.testing.assert_allclose(predicted(1), first, atol=1e-5)
    assert np.abs(predicted(2) - first).max() > 0.01


def test_an_rmse_comes_with_its_standard_error():
    printed = re.search(r"RMSE: (\S+) ± (\S+),", run("fit table.npz -o m.wl --net mlp").stdout)
    held_out = figures("info m.wl")["held_out"]
    assert list(map(float, printed.groups())) == pytest.approx([held_out["rmse"], held_out["standard_error"]], rel=0.05)
    assert re.search(r"RMSE: \S+ ± ", run("evaluate m.wl table.npz").stdout)
