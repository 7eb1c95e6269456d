"""The compiled backward pass against autograd through the reference engine, and settings against differences."""

from functools import partial

import numpy as np
import pytest
import torch
from architectures import awkward_inputs, random_network
from peaks import with_peak
from sklearn.datasets import load_sample_image
from test_engines import both_kinds
from test_planes import CASES, VOCABULARY

import widelimit as wl
from widelimit.engines.compiled.images import ImageEvaluator
from widelimit.engines.differentiable import kernel as ways

POOLED = wl.Serial(wl.Conv(4, b_std=0.2), wl.Relu(), wl.AvgPool(2), wl.Conv(4), wl.Relu(), wl.GlobalAvgPool())


@pytest.fixture
def compiled(monkeypatch):
    """Even the smallest job takes the compiled code, unless its kernel asks for the reference engine."""
    results, compiled_kernel = [], ways.compiled_kernel

    def noted(*job, wide):
        results.append(compiled_kernel(*job, wide=False))
        return results[-1]

    monkeypatch.setattr(ways, "_VALUES_WORTH_COMPILING", 0)
    monkeypatch.setattr(ways, "compiled_kernel", noted)
    yield
    assert results
    assert all(result is not None for result in results)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def variable(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def slopes(kernel, sets, varying, **options):
    """The matrix, and the slopes of a weighted sum of it in the `varying` ones of x1, x2 and the settings."""
    inputs = [variable(x) if at in varying else x for at, x in enumerate(sets)]
    settings = {name: variable(value) for name, value in kernel.settings.items() if 2 in varying}
    matrix = kernel.torch(*inputs, settings=settings, **options)
    (matrix * torch.tensor(noise(*matrix.shape))).sum().backward()
    found = [x.grad for x in inputs if isinstance(x, torch.Tensor)]
    return matrix.detach(), *found, *([torch.stack([one.grad for one in settings.values()])] if settings else [])


def assert_agrees(net, sets, varying=(0, 1, 2), tolerance=1e-4, engine="cpu", **options):
    found, expected = (slopes(wl.Kernel(net, engine=name, **options), sets, varying) for name in (engine, "reference"))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@both_kinds
def test_myrtle_on_photographs(compiled, kind):
    photo = load_sample_image("flower.jpg") / 255
    x = np.stack([photo[y : y + 120 : 10, 200:320:10] for y in range(50, 290, 40)])
    assert_agrees(wl.myrtle(5), (x[:2], x[2:]), varying=(0, 1), kind=kind, tolerance=3e-4)


@pytest.mark.parametrize("seed", [0, 1, 3, 8, 11])
def test_random_networks_on_blank_flat_and_equal_images(compiled, seed):
    net, shape = random_network(seed, 7)
    assert_agrees(net, [awkward_inputs(shape, seed)], kind=("nngp", "ntk")[seed % 2])


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_step(compiled, case):
    layers, shape, options = CASES[case]
    tokens = len(shape) == 1
    x = np.random.default_rng(0).integers(VOCABULARY, size=(5, *shape)) if tokens else noise(5, *shape)
    assert_agrees(wl.Serial(*layers, wl.Dense(1)), (x[:3], x[2:]), (2,) if tokens else (0, 1, 2), **options)


@pytest.mark.parametrize("activation", [wl.Sin(), wl.Sign(), wl.ABRelu(-0.3, 1.2), wl.Gaussian(0.8, -0.5)], ids=repr)
def test_orthogonal_images(compiled, activation):
    x = np.eye(4)[:, None, None, :] * (1 + noise(4, 1, 3, 1) ** 2)
    assert_agrees(wl.Serial(wl.Conv(4), activation, wl.Conv(4), wl.Flatten()), (x[:2], x[2:]))


@pytest.mark.parametrize(("rows", "columns", "varying"), [(1, 20, (0,)), (20, 1, (0,)), (20, 1, (1,))])
def test_one_side_alone_whichever_is_packed(compiled, rows, columns, varying):
    assert_agrees(POOLED, (noise(rows, 4, 4, 2), noise(columns, 4, 4, 2)), varying, kind="nngp")


@pytest.mark.parametrize("sizes", [(300,), (100, 200)])
def test_tiles_inside_a_memory_limit(compiled, sizes, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # each thread needs memory
    net = wl.Serial(wl.Conv(4, b_std=0.2), wl.Relu(), wl.Flatten(), wl.Dense(4), wl.Erf())
    kernel, sets = wl.Kernel(net, kind="nngp"), [noise(size, 24, 24, 1) for size in sizes]
    whole, limit = slopes(kernel, sets, (0, 1, 2)), 55e6 if len(sizes) == 1 else 25e6
    blocks, prepare = [], ImageEvaluator.prepare
    monkeypatch.setattr(ImageEvaluator, "prepare", lambda engine, x: blocks.append(len(x)) or prepare(engine, x))
    tiled, peak = with_peak(lambda: slopes(kernel, sets, (0, 1, 2), memory=limit))
    assert peak < limit
    assert max(blocks) < max(sizes)
    for ours, theirs in zip(tiled, whole, strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()
    with pytest.raises(wl.ResourceError, match="allow more memory"):
        kernel.torch(*sets, memory="1MB")


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_loss_beyond_the_range_of_float32(compiled, scale):
    x, kernel = variable(noise(1, 4, 4, 2)), wl.Kernel(POOLED, kind="nngp")
    usual, scaled = (torch.autograd.grad(s * kernel.torch(x, noise(20, 4, 4, 2)).sum(), x)[0] for s in (1, scale))
    torch.testing.assert_close(scaled / scale, usual, rtol=1e-6, atol=0)


def test_second_derivatives(compiled):
    def curvature(engine):
        x = variable(noise(1, 4, 4, 2))
        matrix = wl.Kernel(POOLED, kind="nngp", engine=engine).torch(x, torch.cat([x.flip(1), 1 - x]))
        (slope,) = torch.autograd.grad(matrix.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    torch.testing.assert_close(curvature("cpu"), curvature("reference"), rtol=1e-4, atol=1e-7)


def test_a_job_of_middling_size_passes_a_check_by_differences_and_has_a_vectorized_jacobian():
    kernel, x = wl.Kernel(POOLED, kind="nngp"), torch.tensor(noise(17, 8, 8, 2))
    assert torch.autograd.gradcheck(lambda scales: kernel.torch(x * scales).sum(), variable([1.0, 1.0]))
    jacobian = partial(torch.autograd.functional.jacobian, lambda x: kernel.torch(x)[0, :2], x)
    torch.testing.assert_close(jacobian(vectorize=True), jacobian(), rtol=0, atol=1e-7)
    with pytest.raises(wl.WidelimitError, match=r"torch\.func"):
        torch.func.grad(lambda x: kernel.torch(x).sum())(x)


def test_forward_mode_in_a_setting():
    kernel, dual = wl.Kernel(wl.Serial(wl.Dense(1), wl.Relu(), wl.Dense(1))), torch.autograd.forward_ad
    with dual.dual_level():  # k(x, x) = w_std² |x|² / 2
        w_std = dual.make_dual(torch.tensor(1.0), torch.tensor(1.0))
        matrix = kernel.torch([[1.0, 2.0]], settings={"layers.0.w_std": w_std})
        assert dual.unpack_dual(matrix).tangent.item() == pytest.approx(5)


WITH_EVERY_SETTING = wl.Serial(
    wl.Positions(0.4),
    wl.Concat(wl.Conv(4, w_std=0.8, b_std=0.1), wl.Conv(2, w_std=1.1)),
    wl.Dense(4),
    wl.LeakyRelu(0.2),
    wl.Attention(4, qk_std=0.7, w_std=1.1, b_std=0.3),
    wl.Residual(wl.Exp(0.5, 0.6), wl.Dropout(0.2), wl.Dense(4), shortcut=wl.Polynomial((0, 0.7, 0.0, 0.1))),
    wl.GlobalAvgPool(),
    wl.Dense(4, w_std=1.2, b_std=0.2),
    wl.NormalizedRff(0.9),
)


@pytest.mark.parametrize("parametrization", ["ntk", "standard"])
def test_settings_against_differences(parametrization):
    kernel, x = wl.Kernel(WITH_EVERY_SETTING, engine="reference", parametrization=parametrization), noise(3, 4, 2)
    _, found = slopes(kernel, [x], varying=(2,))
    for (name, value), slope in zip(kernel.settings.items(), found, strict=True):
        if name.endswith("_std") and value == 0:  # only its square counts
            assert slope == 0
        else:
            ahead, behind = (kernel._with_settings({name: value + step})(x) for step in (1e-5, -1e-5))
            assert slope.item() == pytest.approx(((ahead - behind) * noise(3, 3)).sum() / 2e-5, rel=1e-5, abs=1e-8)


def test_settings_replace_the_kernels_own():
    changed, x = wl.Serial(wl.Conv(4, w_std=2, b_std=0.5), *POOLED.layers[1:]), noise(2, 4, 4, 2)
    matrix = wl.Kernel(POOLED).torch(x, settings={"layers.0.w_std": 2, "layers.0.b_std": torch.tensor([0.5])})
    np.testing.assert_allclose(matrix, wl.Kernel(changed, engine="reference")(x), rtol=1e-7)


def test_a_setting_that_is_part_of_the_code_takes_the_reference(monkeypatch):
    monkeypatch.setattr(ways, "_VALUES_WORTH_COMPILING", 0)
    assert_agrees(wl.Serial(wl.Conv(4), wl.Polynomial((0.1, 1, 0.3)), wl.Flatten()), [noise(3, 4, 2)], tolerance=1e-12)


def test_the_series_of_a_smooth_activation(compiled):
    net, x = wl.Serial(wl.Conv(4), wl.Tanh(), wl.GlobalAvgPool()), noise(3, 6, 2)
    x[0, :3] = 0
    assert_agrees(net, [x], kind="ntk")


def test_images_beyond_the_first_series_stay_compiled(monkeypatch):
    net, x = wl.Serial(wl.Conv(4), wl.Silu(), wl.GlobalAvgPool()), 5 * noise(3, 6, 2)
    expected = slopes(wl.Kernel(net, kind="nngp", engine="reference"), [x], (0,))[1]
    monkeypatch.setattr(ways, "_VALUES_WORTH_COMPILING", 0)
    monkeypatch.setattr(ways, "reference_kernel", lambda *_: pytest.fail("It took the reference engine."))
    assert (slopes(wl.Kernel(net, kind="nngp"), [x], (0,))[1] - expected).abs().max() <= 1e-4 * expected.abs().max()


class Scaled(wl.Activation):
    factor: float = 2.0

    def value(self, xp, z):
        return self.factor * z * z


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"w_std": 1.0}, "no continuous setting named 'w_std'.*layers.0.w_std"),
        ({"layers.0.w_std": variable(-1.0)}, "w_std must be"),
        ({"layers.0.w_std": variable([1.0, 2.0])}, "one real number"),
        ({"layers.1.factor": variable(1.0)}, "no gradient in 'layers.1.factor'"),
        ({"layers.2.p": variable(0.0)}, "no gradient in 'layers.2.p'"),
        ([1.0], "must be a dict"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(wl.WidelimitError, match=message):
        wl.Kernel(wl.Serial(wl.Dense(4), Scaled(), wl.Dropout(0.1))).torch([[1.0]], settings=settings)
