"""The package's imports, and the manual's links and names. test_releases.py has its signatures and examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from browser import without

import widelimit as wl

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("program", ["import widelimit", "import widelimit.cli.app"])
def test_importing_loads_no_heavy_library(program):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert not loaded & {"numpy", "scipy", "sklearn", "llvmlite", "pyarrow", "torch"}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text(encoding="utf-8"))
    assert set(listed) - {"ValueError"} == set(wl.__all__)


WITHOUT_PYTORCH = """
import pydoc, sys, numpy as np, widelimit as wl
from widelimit import *
assert "empirical_ntk" in pydoc.render_doc(wl) and not isinstance(1, EmpiricalKernel)
x, net = np.ones((2, 3)), mlp(1)
uses = [
    *(lambda call=call: call(None, x) for call in (to_torch, empirical_ntk, empirical_nngp)),
    lambda: EmpiricalKernel(None),
    lambda: GradientFeatures(None, 8),
    lambda: attribute(None, x, x),
    lambda: linearize(None),
    lambda: Kernel(net).torch(x),
    lambda: (2 * Rbf(1.0)).torch(x),
    lambda: distill(Linear(), x, [0, 1], 1, steps=1),
    lambda: RandomFeatures(net, 8)(x),
    lambda: PatchFeatures().fit(np.ones((2, 8, 8, 1))),
    lambda: load(sys.argv[1]).predict(np.ones((1, 4, 4, 1))),
    lambda: Dynamics.of_module(None, x, [0, 1]),
    lambda: function_space.realization(None),
    lambda: function_space.hessian(None, x, [0, 1]),
    lambda: function_space.loss_surface(None, x, [0, 1], [0], [0]),
]
for use in uses:
    try: use()
    except MissingExtraError as error: assert str(error).endswith('pip install ".[torch]"')
    else: sys.exit(f"use {uses.index(use)} worked")
assert Dynamics(net, np.eye(2), [0, 1]).max_rate > 0 and function_space.seminorm([3, 3]) == 3
"""


def test_without_pytorch_each_use_of_it_gives_the_command_and_the_rest_works():
    model = ROOT / "tests/fixtures/releases/645e2c7/models/patches.wl"
    subprocess.run([sys.executable, "-c", without("torch") + WITHOUT_PYTORCH, model], check=True)


def test_dir_gives_the_public_names_and_no_others():
    assert set(dir(wl)) == {*wl.__all__, "__version__"}
    assert not hasattr(wl, "Layer")
