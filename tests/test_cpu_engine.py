"""What the CPU engine does beyond the contract in test_engines.py."""

import os
import subprocess
import sys
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import pytest
from architectures import awkward_inputs, relative_error
from sklearn.datasets import load_sample_image
from test_engines import Engine, both_kinds

import widelimit as wl
from widelimit._llvm.machine import Target, host, optimized
from widelimit.engines.cpu import schedule
from widelimit.engines.cpu.image_code import ImageCode
from widelimit.engines.cpu.pairs import Variant
from widelimit.engines.routing import compiled_evaluator
from widelimit.engines.tiling import kernel_matrix
from widelimit.networks.lowering import lower

assert_engines_agree = Engine("cpu").assert_agrees


@both_kinds
def test_photographs_with_flat_sky(kind):
    photo = load_sample_image("china.jpg")
    x = np.stack([photo[y : y + 32, x : x + 32] for y, x in ((0, 500), (4, 560), (200, 200), (380, 40), (0, 500))])
    assert_engines_agree(wl.myrtle(5), kind, x)
    assert_engines_agree(wl.myrtle(10), kind, wl.ZCA().fit_transform(x[:, :16, :16]))


def test_entries_do_not_depend_on_their_lane_or_tile():
    x1, x2 = np.random.default_rng(0).standard_normal((2, 31, 12, 10, 1))
    engine = compiled_evaluator(lower(wl.myrtle(5), x1.shape[1:]), True, 512)
    kernel = partial(kernel_matrix, engine, progress=None, memory=None)
    whole = kernel(x1, x2)
    assert np.array_equal(np.hstack([kernel(x1, x2[[at]]) for at in range(31)]), whole)
    assert np.array_equal(np.vstack([kernel(x1[[at]], x2) for at in range(31)]), whole)
    arrangements = {(lanes.role, lanes.abreast) for lanes, _ in engine.pairs._variants}
    assert arrangements >= {("first", 1), ("second", 1), ("second", 2)}


@pytest.mark.parametrize("vector_bits", [128, 256, 512])
def test_every_vector_width(vector_bits):
    """LLVM splits vectors that are wider than this machine's, so all three run anywhere."""
    net, x = wl.myrtle(5), awkward_inputs((4, 4, 1), 0)
    x = np.concatenate([x, x[:5] + 1])
    matrix = kernel_matrix(compiled_evaluator(lower(net, x.shape[1:]), True, vector_bits), x, None, None, None)
    assert relative_error(matrix, wl.Kernel(net, engine="reference")(x)) < 1e-5


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), "fmla\tv"),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), "%zmm"),
        (Target("x86_64-unknown-linux-gnu", "x86-64", "+sse2"), "sqrtps"),
    ],
)
def test_other_processors_get_vector_code_with_no_library_calls(target, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    conv = wl.Conv(4)
    net = wl.Serial(conv, wl.Relu(), wl.AvgPool(), conv, wl.Gelu(), conv, wl.Sin(), wl.Flatten())
    evaluator = compiled_evaluator(lower(net, (6, 6, 1)), True, target.vector_bits)
    code = evaluator.pairs.variant(32, "second").code
    assert isinstance(code, ImageCode)
    machine = target.machine()
    assembly = machine.emit_assembly(optimized(code.text, machine))
    assert instruction in assembly
    assert "\tcall" not in assembly
    assert "\tbl\t" not in assembly


def test_paths():
    def path(*layers, engine="cpu"):
        return wl.Kernel(wl.Serial(*layers, wl.Dense(1)), engine=engine).path((8, 8, 1))

    assert "displacement planes" in path(wl.Conv(4), wl.GlobalAvgPool())
    assert "one plane" in path(wl.Conv(4), wl.Flatten())
    assert "matrix product" in path(wl.AvgPool(), wl.Flatten())
    assert "one plane" in path(wl.Conv(4, stride=2), wl.Flatten())
    assert "Elementwise" in path(wl.Conv(4), wl.Elementwise(np.abs, np.sign), wl.Flatten())
    assert path(wl.Conv(4), wl.Elementwise(np.sin, np.cos), wl.Flatten()).startswith("compiled")
    assert "reference" in path(wl.Flatten(), engine="reference")


def test_an_unpooled_network_handles_images_whose_pairs_of_pixels_would_not_fit():
    x = np.random.default_rng(0).standard_normal((3, 300, 300, 1))
    assert_engines_agree(wl.Serial(wl.Conv(4), wl.Relu(), wl.Flatten(), wl.Dense(1)), "ntk", x)


def test_compiled_code_is_cached_between_processes_and_survives_damage(tmp_path):
    def run(cache):
        program = "import widelimit as wl; print(wl.Kernel(wl.mlp(2))([[1, 2], [3, -4]]).tolist())"
        environment = {**os.environ, "WIDELIMIT_CACHE": str(cache)}
        return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout

    first = run(tmp_path)
    (cached,) = tmp_path.iterdir()
    contents, written = cached.read_bytes(), cached.stat().st_mtime_ns
    assert run(tmp_path) == first
    assert cached.stat().st_mtime_ns == written
    cached.write_bytes(contents[:200] + bytes(len(contents) - 200))
    assert run(tmp_path) == first
    assert cached.read_bytes() == contents
    assert run(cached / "not a folder") == first


@both_kinds
def test_images_that_come_again_get_the_same_bits_for_less_work(kind, monkeypatch):
    x, kernel = np.random.default_rng(1).standard_normal((14, 12, 9, 2)), wl.Kernel(wl.myrtle(5), kind=kind)
    work, run = [], Variant.run
    monkeypatch.setattr(Variant, "run", lambda it, *rest: work.append(it.elements) or run(it, *rest))
    first, most = kernel.diag(x), max(work)
    work.clear()
    assert np.array_equal(kernel.diag(x), first)
    assert max(work) < most / 2
    assert_engines_agree(kernel.net, kind, np.concatenate([x[:3], x[:3] + 1, x[3:5]]))


@both_kinds
@pytest.mark.parametrize("gamma", [0.3, 1, 2, 2.1])
def test_normalized_rff_at_every_angle(kind, gamma):
    angles = np.linspace(0, np.pi, 40)
    x, activation = np.stack([np.cos(angles), np.sin(angles)], axis=1)[:, None], wl.NormalizedRff(gamma)
    for depth in (1, 2):  # the second layer's cosine is known to be positive
        net = wl.Serial(*[wl.Dense(2), activation] * depth, wl.Flatten())
        found, expected = (wl.Kernel(net, kind=kind, engine=engine)(x) for engine in ("cpu", "reference"))
        assert 0 < relative_error(found, expected) < 1e-6


def assert_within_precision(net, x1, x2=None, **options):
    kernel, reference = (wl.Kernel(net, engine=engine, **options) for engine in ("cpu", "reference"))
    bound = kernel.precision * np.maximum.outer(reference.diag(x1), reference.diag(x1 if x2 is None else x2))
    assert (np.abs(kernel(x1, x2) - reference(x1, x2)) <= bound).all()


@pytest.mark.parametrize(
    "layers",
    [
        [wl.Conv(4, w_std=1.41, b_std=0.05), wl.Relu()] * 15,
        [wl.Conv(4), *[wl.Residual(wl.Relu(), wl.Conv(4, w_std=1.236))] * 15],
    ],
)
def test_a_factor_that_float32_rounds_does_not_bend_small_angles(layers):
    x, noise = np.split(np.random.default_rng(0).standard_normal((65, 16, 16, 3)), [1])
    near = x + np.geomspace(3e-3, 0.5, 64)[:, None, None, None] * noise
    assert_within_precision(wl.Serial(*layers, wl.Flatten(), wl.Dense(1)), x, near)


@pytest.mark.parametrize("b_std", [1e-4, 3e-3])
def test_a_blank_background_counts_by_its_tangent_kernel(b_std):
    """In the standard parametrization, a tiny bias adds almost nothing to Σ, and 1 to Θ."""
    x = np.zeros((4, 16, 16, 1))
    x[:, 7:9, 7:9] = np.random.default_rng(0).standard_normal((4, 2, 2, 1))
    net = wl.Serial(*[wl.Conv(16, w_std=2**0.5, b_std=b_std), wl.Relu()] * 3, wl.GlobalAvgPool(), wl.Dense(1))
    assert_within_precision(net, x, parametrization="standard")


def test_photographs_stay_in_float32_although_some_of_their_patches_are_parallel():
    photo = load_sample_image("flower.jpg") / 255
    x = np.stack([photo[y : y + 160 : 10, 200:360:10] for y in (50, 120, 190, 260)])
    engine, wanted = compiled_evaluator(lower(wl.myrtle(5), x.shape[1:]), True, 256), ~np.eye(4, dtype=bool)
    ready = engine.prepare(x)
    in_float32, _ = engine.tile(ready, ready, wanted, lambda _: None, np.empty((4, 4)))
    assert in_float32[wanted].all()
    assert_within_precision(wl.myrtle(5), x)


@both_kinds
@pytest.mark.parametrize("between", [[], [wl.AvgPool(3, stride=2), wl.Conv(4)]])
def test_planes_that_are_cut_into_pieces(kind, between, monkeypatch):
    monkeypatch.setattr(schedule, "_PIECE", 12)
    net = wl.Serial(
        wl.Conv(4, b_std=0.1), wl.Relu(), wl.Conv(4, 2, padding="valid"), wl.Erf(), *between, wl.GlobalAvgPool()
    )
    x = np.random.default_rng(0).standard_normal((3, 17, 27, 1))
    assert_within_precision(net, x, kind=kind)
    pairs = compiled_evaluator(lower(net, x.shape[1:]), kind == "ntk", host().vector_bits).pairs
    assert all(pairs.variant(32, "second").schedule.cuts)
