import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

import widelimit as wl
from widelimit._llvm.machine import host
from widelimit._util import gpu
from widelimit._util.byte_codes import as_byte_codes
from widelimit.features import devices, patch_learning, patch_responses
from widelimit.planning.placement import MatrixSizes, place

DIGITS, LABELS = load_digits().images[..., None], load_digits().target
COLOUR = np.random.default_rng(0).integers(0, 256, (30, 11, 14, 3), dtype=np.uint8)
BRANCHES = {"filters": (8, 8, 8), "branches": True}
HEAD = wl.Serial(wl.LayerNorm(), wl.NormalizedRff())


@pytest.mark.parametrize(
    "settings", [{"filters": 16}, {"filters": (16, 8)}, {"filters": (8, 8, 8), "size": (4, 3, 2)}, BRANCHES]
)
def test_features_ignore_batching_and_mirroring_only_changes_signs(settings):
    unfitted = wl.PatchFeatures(n_features=60, **settings)
    kernel = unfitted.fit(COLOUR)
    columns = kernel.transform(COLOUR)
    assert columns.shape == (30, 60)
    np.testing.assert_allclose(np.concatenate([kernel.transform(x[None]) for x in COLOUR]), columns, atol=1e-5)
    np.testing.assert_allclose(kernel(COLOUR), columns @ columns.T, atol=1e-5)
    np.testing.assert_allclose(kernel(COLOUR[:, :, ::-1]), kernel(COLOUR), atol=1e-4)
    assert np.abs(kernel(COLOUR, COLOUR[:, :, ::-1]) - kernel(COLOUR)).max() > 0.1
    assert unfitted != kernel == unfitted.fit(COLOUR) == pickle.loads(pickle.dumps(kernel))
    assert kernel.fingerprint != unfitted.fit(COLOUR[1:]).fingerprint


@pytest.mark.parametrize("bits", [128, 256, 512])
@pytest.mark.parametrize(("split", "signless"), [(4, False), (3, True), (7, False)])
def test_compiled_responses_follow_their_definition(bits, split, signless, monkeypatch):
    if bits > host().vector_bits:
        pytest.skip("This processor's vectors are shorter.")
    monkeypatch.setattr(patch_responses, "host", lambda: SimpleNamespace(vector_bits=bits))
    rng = np.random.default_rng(0)
    white, filters = rng.standard_normal((3, 17, 5, 7)), rng.standard_normal((7, 37))
    windows = [(rng.random((rows, 17)), rng.random((columns, 5))) for rows, columns in ((2, 3), (15, 1))]
    packed = patch_responses.packed(filters[:split], filters[split:])
    found = patch_responses.pooled_responses(white, packed, split, np.array([0.3]), windows, signless)
    both = np.stack([white @ filters, white @ (filters * np.where(np.arange(7) < split, 1, -1)[:, None])])
    responses = np.maximum((np.abs(both) if signless else both) - 0.3, 0)
    for result, (down, across) in zip(found, windows, strict=True):
        plain, mirrored = np.sqrt(np.einsum("snyxf,iy,jx->snijf", responses, down, across) + 1e-5)
        np.testing.assert_allclose(result[..., :37], [plain + mirrored, plain - mirrored], atol=2e-5)


def test_arrays_that_do_not_fit_together_never_reach_compiled_code():
    kernel = wl.PatchFeatures(filters=4).fit(COLOUR)
    with pytest.raises(wl.FileFormatError, match="do not fit together"):
        kernel._with(kernel._arrays | {"0.down.0": kernel._arrays["0.down.0"][:, 1:]})(COLOUR)


def test_branches_are_the_same_on_a_card(monkeypatch):
    kernel = wl.PatchFeatures(n_features=300, **BRANCHES).fit(COLOUR)
    card = gpu.torch_card() or "cpu:0"  # with no card, PyTorch's CPU stands in
    monkeypatch.setattr(gpu, "torch_card", lambda: None)
    on_the_cpu = kernel.transform(COLOUR)
    monkeypatch.setattr(gpu, "torch_card", lambda: card)
    monkeypatch.setattr(devices, "_verdicts", {})
    assert 0 < np.abs(kernel.transform(COLOUR) - on_the_cpu).max() < 1e-5


@pytest.mark.parametrize("shape", [(2, 5, 5, 1), (3, 5, 9, 2), (3, 40, 5, 4)])
def test_branches_take_few_images_of_odd_shapes(shape):
    x = np.random.default_rng(0).random(shape)
    matrix = wl.PatchFeatures(rounded=True, **BRANCHES).fit(x)(x)
    assert matrix.diagonal().mean() == pytest.approx(1, abs=0.02)  # the columns' variances add up to 1


def test_jitter_teaches_branches_to_discount_contrast_and_a_colour_cast(monkeypatch):
    patchwork = np.stack([DIGITS[at : at + 200, ..., 0] for at in (0, 200, 400)], -1).repeat(2, 1).repeat(2, 2)
    changes = []
    for jittered in (lambda images, rng: images, patch_learning.jittered):
        monkeypatch.setattr(patch_learning, "jittered", jittered)
        kernel = wl.PatchFeatures(filters=(32, 32), n_features=400, branches=True).fit(patchwork)
        changes.append(np.square(kernel.transform(patchwork) - kernel.transform(0.7 * patchwork + [3, 1, 0])).sum())
    assert changes[1] < 0.8 * changes[0]


def test_rounded_features_are_saved_in_a_byte_each_and_exactly(tmp_path):
    x, y, new, models = DIGITS[:300], LABELS[:300], DIGITS[300:350], {}
    for rounded in (False, True):
        kernel = wl.Composed(wl.PatchFeatures(filters=32, n_features=200, rounded=rounded), HEAD)
        wl.save(model := wl.KernelClassifier(kernel, ridge=0.01).fit(x, y), tmp_path / f"{rounded}")
        np.testing.assert_array_equal(wl.load(tmp_path / f"{rounded}").features_, model.features_, strict=True)
        models[rounded] = model
    exact, coarse = (model.features_ for model in models.values())
    assert (tmp_path / "False").stat().st_size - (tmp_path / "True").stat().st_size > 2.9 * exact.size
    assert (
        0 < np.square(coarse - exact).sum() < np.square(exact).sum() / (12 * 8**2)
    )  # steps of an eighth of a deviation
    np.testing.assert_allclose(*(model.decision_function(new) for model in models.values()), atol=0.03)
    assert as_byte_codes(models[True].kernel_.kernel.transform(-50 * new).astype(np.float32))  # outliers are clipped


@pytest.mark.parametrize(
    ("column", "fits"),
    [([127, -127, 0], True), ([0.375, -0.5], True), ([0, 0], True), ([128, 1], False), ([0.1, 1], False)],
)
def test_only_what_bytes_hold_exactly_is_coded(column, fits):
    values = np.array(column, np.float32)[:, None] * np.float32([1, 2**-40])
    coded = as_byte_codes(values)
    assert np.array_equal(np.multiply(*coded), values) if fits else coded is None


@pytest.mark.parametrize("memory", [6.8e9, 100e9])
def test_the_matrix_of_fifty_thousand_images_is_kept_whole_in_float32(memory):
    sizes = MatrixSizes((50_000, 50_000), True, "memory", 0, features=5632, finished=True, threads=2)
    plan = place(sizes, int(memory))
    assert (plan.in_float32, plan.lost_share, plan.holds) == (True, 0, (True, True))
    assert plan.held_bytes + plan.kept_bytes + plan.spare_bytes <= memory


def test_a_model_file_with_branches_and_rounded_columns_still_serves():
    model = wl.load(Path(__file__).parent / "fixtures/branches_v2.wl")
    new = np.concatenate([DIGITS[at : at + 3] for at in (12, 27, 42)], -1)
    np.testing.assert_allclose(model.decision_function(new), [0.46976, -0.98497, -0.7936], atol=1e-4)


def test_settings_that_are_not_used_stay_out_of_the_name_that_stores_know():
    assert repr(wl.PatchFeatures()) == "PatchFeatures(filters=(2048, 2048), size=5, n_features=8192, seed=0)"
    assert len({wl.PatchFeatures(), wl.PatchFeatures(branches=True), wl.PatchFeatures(rounded=True)}) == 3


def test_the_pixels_units_do_not_matter():
    kernel = wl.PatchFeatures(filters=16, n_features=40)
    rescaled = COLOUR / 128 - 1
    np.testing.assert_allclose(kernel.fit(rescaled)(rescaled), kernel.fit(COLOUR)(COLOUR), atol=1e-3)


def test_they_see_a_shape_wherever_it_is():
    rng = np.random.default_rng(0)
    x = np.zeros((600, 14, 14, 1))
    for image, digit in zip(x, DIGITS, strict=False):
        top, left = rng.integers(7, size=2)
        image[top : top + 8, left : left + 8] = digit
    patches = wl.Composed(wl.PatchFeatures(filters=(128, 64), n_features=512), wl.Serial(wl.LayerNorm(), wl.Rff()))
    ours, pixels = (
        wl.KernelClassifier(kernel).fit(x[:400], LABELS[:400]).score(x[400:], LABELS[400:600])
        for kernel in (patches, wl.Rbf(40))
    )
    assert ours > pixels + 0.2  # five standard errors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.PatchFeatures()(COLOUR), "fit"),
        (lambda: wl.PatchFeatures(filters=7), "even"),
        (lambda: wl.PatchFeatures(filters=()), "filters"),
        (lambda: wl.PatchFeatures(branches=3), "True or False"),
        (lambda: wl.PatchFeatures(size=(3, 3, 3)), "each of the 2"),
        (lambda: wl.PatchFeatures().fit(DIGITS[..., 0]), "channel axis"),
        (lambda: wl.PatchFeatures(size=9).fit(DIGITS), "at least 9 pixels"),
        (lambda: wl.PatchFeatures().fit(np.ones((3, 8, 8, 1))), "same value"),
        (lambda: wl.PatchFeatures().fit(COLOUR, memory="1MB"), "needs"),
        (lambda: wl.PatchFeatures(filters=4).fit(COLOUR)(DIGITS), "Resize"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(wl.WidelimitError, match=message):
        call()
