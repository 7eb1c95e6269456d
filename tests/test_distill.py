import base64
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from typer.testing import CliRunner

import widelimit as wl
from widelimit._util.array_files import write_arrays
from widelimit.analysis.distillation import checkpoint, loss
from widelimit.cli.app import app

PIXELS, LABELS = load_digits(return_X_y=True)
ROWS = np.random.default_rng(0).normal(size=(120, 3))
VALUES = np.sin(ROWS[:, 0]) + ROWS[:, 1]
JOB = {"kernel": wl.Rbf(2.0), "x": ROWS, "y": VALUES, "size": 4, "steps": 8, "batch": 30, "rate": 0.1}


def fitted(kernel, small, ridge=1e-6, preprocess=None):
    return wl.KernelRegressor(kernel, ridge=ridge, fit_intercept=False, preprocess=preprocess).fit(*small)


def stop_at(step):
    def progress(done, _):
        if done == step:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    "kernel", [wl.Rbf(1.5), wl.Linear(), 2.0 * wl.Kernel(wl.mlp(1, activation=wl.Erf())) + wl.Rbf(3.0) * wl.Linear()]
)
def test_a_kernels_tensor_has_its_values_and_the_slopes_of_finite_differences(kernel):
    x1, x2 = (torch.tensor(x, requires_grad=True) for x in (ROWS[:3], ROWS[2:4]))  # they share a sample
    names = [name for name in kernel.settings if name.endswith(("sigma", "factor", "0.w_std"))]
    values = [torch.tensor(1.2 * kernel.settings[name], dtype=torch.float64, requires_grad=True) for name in names]

    def matrix(x1, x2, *values):
        return kernel.torch(x1, x2, settings=dict(zip(names, values, strict=True)))

    np.testing.assert_allclose(kernel.torch(x1).detach(), kernel(ROWS[:3]), rtol=1e-12)
    changed = kernel._with_settings({name: 1.2 * kernel.settings[name] for name in names})
    np.testing.assert_allclose(matrix(x1, x2, *values).detach(), changed(ROWS[:3], ROWS[2:4]), rtol=1e-12)
    assert torch.autograd.gradcheck(matrix, (x1, x2, *values), fast_mode=True)
    assert torch.autograd.gradgradcheck(matrix, (x1, x2, *values), fast_mode=True)
    with pytest.raises(wl.WidelimitError, match="no continuous setting named 'other'"):
        kernel.torch(x1, settings={"other": 1.0})


def test_a_gaussians_tensor_keeps_its_digits_where_samples_lie_far_apart():
    x = torch.tensor([[0.0], [1e8], [1e8 + 1]], dtype=torch.float64, requires_grad=True)
    sigma = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    (entry := wl.Rbf(5.0).torch(x, settings={"sigma": sigma})[1, 2]).backward()
    np.testing.assert_allclose([entry.item(), sigma.grad, x.grad[1, 0], -x.grad[2, 0]], np.exp(-0.5), rtol=1e-7)


def test_one_sample_stands_for_a_least_squares_fit():
    x_small, y_small = wl.distill(wl.Linear(), ROWS, VALUES, 1, steps=200, ridge=0.5)
    expected = ROWS @ np.linalg.lstsq(ROWS, VALUES)[0]
    assert y_small.shape == (1,)
    np.testing.assert_allclose(fitted(wl.Linear(), (x_small, y_small), 0.5).predict(ROWS), expected, atol=2e-3)


def test_it_finds_the_bumps_that_made_the_targets_in_any_units():
    x, centres = np.linspace(-4, 4, 80)[:, None], np.array([[-1.0], [1.5]])
    y = np.exp(-((x - centres.T) ** 2) / 2) @ [[1.0, 2.0], [-1.0, 1.0]]
    x_small, y_small = wl.distill(wl.Rbf(1.0), x, y, 2, steps=200)
    np.testing.assert_allclose(np.sort(x_small, axis=0), centres, atol=0.01)
    again = wl.distill(wl.Rbf(1024.0), 1024 * x, 2.0**-600 * y, 2, steps=200)
    np.testing.assert_allclose(again[0], 1024 * x_small, rtol=1e-6)
    np.testing.assert_allclose(again[1], 2.0**-600 * y_small, rtol=1e-6)


def test_it_starts_from_real_samples_of_each_class_in_order():
    names = np.array(["c", "a", "a", "b", "c", "c"], object)
    x_small, y_small = wl.distill(wl.Linear(), np.arange(6)[:, None], pd.Series(names), 5, steps=0)
    assert list(names[x_small.ravel().astype(int)]) == list("aabbc")
    assert sorted(x_small[:2, 0]) == [1, 2]
    np.testing.assert_allclose(y_small, np.eye(3)[[0, 0, 1, 1, 2]] - 1 / 3)
    assert wl.distill(wl.Linear(), ROWS[:9], np.arange(9.0)[::-1], 3, steps=0)[1].tolist() == [1, 4, 7]


@pytest.mark.parametrize(
    "step",
    [
        wl.ZCA(eps=1e-2).fit(PIXELS),
        wl.ZCA(eps=1e-2).fit(PIXELS[:30]),
        wl.ZCA(eps=10, normalize=False).fit(PIXELS),
        wl.Standardize().fit(PIXELS),
    ],
)
def test_the_preprocessing_turns_the_result_into_what_the_descent_saw(step, monkeypatch):
    seen, call = [], wl.Rbf.torch
    monkeypatch.setattr(wl.Rbf, "torch", lambda self, *x, **more: seen.append(x[-1]) or call(self, *x, **more))
    # The last of many steps hardly moves them.
    x_small, _ = wl.distill(wl.Rbf(6.0), PIXELS[:50], LABELS[:50], 10, steps=40, preprocess=step)
    np.testing.assert_allclose(step.transform(x_small), seen[-1].detach(), atol=2e-3)
    assert np.abs(step.transform(x_small) - seen[1].detach().numpy()).max() > 0.1
    assert abs(x_small.mean() - PIXELS.mean()) < 1


def test_a_blank_sample_stays_blank_behind_whitening():
    x_small, _ = wl.distill(wl.Linear(), np.vstack([ROWS, [0, 0, 0]]), [0] * 120 + [1], 2, steps=0, preprocess=wl.ZCA())
    assert np.ptp(x_small[1]) == 0 < np.ptp(x_small[0])


@pytest.mark.parametrize("killed", [False, True])
def test_a_stopped_run_continues_to_the_same_bits(tmp_path, monkeypatch, killed):
    job, path, reports = JOB | {"preprocess": wl.Standardize()}, tmp_path / "run", []
    if killed:  # so that only the writes on the way count
        monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_WRITES", -1)
        wl.distill(
            **job, checkpoint=tmp_path / "other", progress=lambda n, _: n == 3 and shutil.copy(tmp_path / "other", path)
        )
    else:
        with pytest.raises(KeyboardInterrupt):
            wl.distill(**job, checkpoint=path, progress=stop_at(3))
    continued = wl.distill(**job, checkpoint=path, progress=lambda done, _: reports.append(done))
    assert reports == [0, 3, 4, 5, 6, 7, 8]
    for found, expected in zip(continued, wl.distill(**job), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert not np.allclose(wl.distill(**job, seed=1)[0], continued[0])


def test_a_checkpoint_that_the_system_refuses_to_name(tmp_path):
    with pytest.raises(wl.WidelimitError, match=r"Cannot write.*too long"):
        wl.distill(wl.Linear(), np.eye(3), np.ones(3), 1, steps=1, checkpoint=tmp_path / ("a" * 300))


def test_a_checkpoint_of_version_1_continues(tmp_path):
    job = JOB | {"y": (VALUES > 0).astype(int)}
    path, reports = shutil.copy(Path(__file__).parent / "fixtures/distillation_v1.checkpoint", tmp_path), []
    continued = wl.distill(**job, checkpoint=path, progress=lambda done, _: reports.append(done))
    assert reports[1] == 5
    np.testing.assert_allclose(np.hstack(continued), np.hstack(wl.distill(**job)), atol=1e-8)


def test_a_checkpoint_of_another_job_or_version_is_refused_and_kept(tmp_path):
    wl.distill(**JOB, checkpoint=(path := tmp_path / "run"))
    others = {"kernel": wl.Rbf(3.0), "x": ROWS[::-1], "y": -VALUES, "size": 5, "steps": 9, "batch": 31, "rate": 0.2}
    before = path.read_bytes()
    for name, value in (others | {"ridge": 1.0, "seed": 1, "preprocess": wl.ZCA()}).items():
        with pytest.raises(wl.WidelimitError, match=rf"another distillation, which differs in: {name}\."):
            wl.distill(**JOB | {name: value}, checkpoint=path)
    assert path.read_bytes() == before
    path.write_bytes(before[:-8] + bytes(8))
    with pytest.raises(wl.FileFormatError, match="damaged"):
        wl.distill(**JOB, checkpoint=path)
    write_arrays(path, "widelimit-distillation", 2, {}, {"small": ROWS})
    with pytest.raises(wl.FileFormatError, match="version 2"):
        wl.distill(**JOB, checkpoint=path)


class Doubled(wl.Rbf):
    def __call__(self, *x, **options):
        return 2 * super().__call__(*x, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": lambda a, b: a @ b.T}, "has no gradients. Use a Kernel, Rbf or Linear"),
        ({"kernel": wl.Linear() + wl.RandomFeatures(wl.mlp(1), 8)}, "RandomFeatures.* has no gradients"),
        ({"kernel": 2 * Doubled(1.0)}, "has no gradients"),
        ({"kernel": wl.Kernel(wl.transformer(1, vocabulary=9))}, "Tokens cannot be distilled"),
        ({"kernel": wl.Kernel(wl.myrtle(5))}, "Conv"),
        ({"kernel": wl.Linear(), "x": 0 * ROWS, "ridge": 0}, "singular. Raise the ridge"),
        ({"x": [np.ones((2, 1)), np.ones((3, 1))]}, "unequal size"),
        ({"y": VALUES[1:]}, r"y must have shape \(120,\)"),
        ({"y": np.where(VALUES > 0, VALUES, np.nan)}, "no value for sample"),
        ({"y": ["a"] * 120}, "only one class"),
        ({"y": np.arange(120)}, r"y.astype\(float\)"),
        ({"size": 121}, "Ask for fewer"),
        ({"steps": -1}, "steps must be"),
        ({"rate": 0}, "rate must be"),
        ({"preprocess": PCA()}, "ZCA.* or Standardize"),
        ({"preprocess": wl.ZCA().fit(PIXELS)}, "64"),
        ({"memory": 1000}, "Distilling into 4 samples"),
        ({"checkpoint": "no/such/folder/run"}, "does not exist"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.distill(**JOB | change)


def test_the_figure_gives_each_class_a_column_and_shows_rows_as_colours():
    images = np.eye(16)[:6].reshape(6, 4, 4, 1)  # image i has one bright pixel, the i-th
    figure = wl.plot.distilled(images, classes=["a", "<b>", "c"])
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(figure.data[0].source.partition(",")[2]))))
    cells = picture[..., 0].reshape(2, 100, 3, 100)[:, 14::24, :, 14::24]
    assert cells.transpose(0, 2, 1, 3).reshape(2, 3, 16).argmax(axis=2).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert figure.layout.xaxis.ticktext == ("a", "&#60;b&#62;", "c")
    assert wl.plot.distilled([[1, 5], [3, 5]], [9, 0]).data[0].z.tolist() == [[-1, 0, 1], [1, 0, -1]]
    with pytest.raises(wl.WidelimitError, match="do not divide"):
        wl.plot.distilled(images, classes=list("abcd"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, names = PIXELS.reshape(-1, 8, 8).astype(np.uint8), np.array(list("jihgfedcba"))[LABELS]
    np.savez("digits.npz", x_train=images[:600], y_train=names[:600], x_test=images[600:800], y_test=names[600:800])
    towns = np.where(ROWS[:, 2] > 0, "Ayr", "Bath")
    pd.DataFrame({"area": ROWS[:, 0], "town": towns, "price": 1000 + ROWS[:, 0] + (towns == "Ayr")}).to_csv(
        "houses.csv"
    )

    def run(command, status=0):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in command else result

    return run


def test_the_command_distils_images_into_a_model_that_its_arrays_repeat(run):
    real = run("distill digits.npz --per-class 1 --steps 0 -o real.npz --json")
    made = run("distill digits.npz --per-class 1 --steps 25 --batch 32 -o ten.npz --json")
    assert (made["n"], made["held_out"]["n"], Image.open(made["picture"]).size) == (10, 60, (1000, 100))
    accuracy = run("evaluate ten.npz.wl digits.npz --json")["accuracy"]
    assert accuracy > run(f"evaluate {real['model']} digits.npz --json")["accuracy"] + 0.1
    small, (x, _), (new, truth) = np.load("ten.npz"), wl.read("digits.npz"), wl.read("digits.npz", split="test")
    whitening = wl.ZCA(eps=(model := wl.load("ten.npz.wl")).preprocess_.eps).fit(x[..., None])
    kernel = wl.Kernel(wl.convnet(1))
    outputs = fitted(kernel, (small["x"], small["y"]), preprocess=whitening).predict(new[..., None])
    np.testing.assert_allclose(model.decision_function(new), outputs, atol=1e-6)
    assert np.mean(small["classes"][outputs.argmax(axis=1)] == truth) == accuracy
    assert abs(model.predict_proba(new).max(axis=1).mean() - accuracy) < 0.15
    assert Path(run("evaluate ten.npz.wl digits.npz --report page.html --json")["report"]).exists()
    assert "distilled" in run("info ten.npz.wl").stdout


def test_the_command_distils_a_table_and_continues_after_ctrl_c(run, monkeypatch):
    command, slopes, calls = "distill houses.csv --target price --samples 3 --steps 40 -o", loss.loss_slopes, []
    made = run(f"{command} whole.npz --json")
    assert made["picture"] is None
    assert run("evaluate whole.npz.wl houses.csv --json")["r2"] > 0.9
    predicted = run("predict whole.npz.wl houses.csv")
    assert "distilled" in predicted.stderr
    assert "std" not in predicted.stdout

    def stopping(*arguments):
        calls.append(stop_at(14)(len(calls), None))
        return slopes(*arguments)

    monkeypatch.setattr(loss, "loss_slopes", stopping)
    monkeypatch.setattr("os._exit", sys.exit)
    assert "The same command continues" in run(f"{command} parts.npz", 130).stderr
    monkeypatch.setattr(loss, "loss_slopes", slopes)
    assert "differs in: rate" in run(f"{command} parts.npz --rate 0.5", 2).stderr
    assert "after 14 steps" in run(f"{command} parts.npz").stderr
    np.testing.assert_equal(dict(np.load("parts.npz")), dict(np.load("whole.npz")))
    assert not list(Path().glob("*.checkpoint"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("digits.npz -o out.npz", "--per-class N for classes"),
        ("digits.npz --per-class 1 -o out.csv", "must name a .npz"),
        ("digits.npz --per-class 1 -o digits.npz", "would overwrite an input"),
        ("digits.npz --per-class 60 -o out.npz", "Ask for fewer"),
        ("digits.npz --samples 5 -o out.npz", "takes --per-class"),
        ("digits.npz --per-class 1 --rate nan -o out.npz", "--rate must be"),
        ("houses.csv --target price --per-class 1 -o out.npz", "takes --samples"),
    ],
)
def test_the_command_refuses(run, command, message):
    assert message in run(f"distill {command}", 2).stderr
    assert not list(Path().glob("out*"))
