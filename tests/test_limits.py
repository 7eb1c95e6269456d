"""Networks and images that are too large, and a fork at a bad moment."""

import os
import subprocess
import sys

import numpy as np
import pytest
from architectures import relative_error

import widelimit as wl
from widelimit._llvm import machine
from widelimit.engines.compiled import planes

X = np.random.default_rng(0).standard_normal((3, 4))


@pytest.fixture
def no_work(monkeypatch):
    def fail(*arguments, **options):
        raise AssertionError("the work began")

    monkeypatch.setattr(machine.Program, "__init__", fail)
    monkeypatch.setattr(planes.Planes, "__init__", fail)


def test_too_many_layers_are_refused_before_any_work(no_work):
    convolutions = wl.Serial(*[wl.Conv(4), wl.Relu()] * 5000, wl.Flatten())
    dense = [wl.Dense(4, b_std=1 / n) for n in range(1, 5002)]
    normalized = wl.Serial(*(wl.Serial(layer, wl.LayerNorm()) for layer in dense[:5000]))
    for kernel, x in (
        (wl.Kernel(normalized), X),
        (wl.Kernel(wl.Serial(dense[0], *[wl.LayerNorm()] * 5000)), X),
        (
            wl.Kernel(wl.Serial(wl.Conv(4), *[wl.AvgPool(2, stride=1)] * 5000, wl.Flatten())),
            np.ones((1, 5001, 1)),
        ),
        (wl.Kernel(wl.mlp(5000)), X),
        (wl.Kernel(convolutions), X[..., None]),
        (wl.Composed(wl.Linear(), wl.mlp(5000)), X),
    ):
        with pytest.raises(wl.ResourceError, match=r"5,000 layers.*at most 1,000"):
            kernel(x)
    deep = wl.Kernel(wl.mlp(5000, b_std=0), engine="reference")  # each layer adds the same Σ to the diagonal
    np.testing.assert_allclose(deep.diag(X), 5001 * 2 * (X**2).mean(axis=1), rtol=1e-10)


@pytest.mark.parametrize("net", [wl.myrtle(5), wl.Serial(wl.Conv(4), wl.Relu(), wl.GlobalAvgPool())])
def test_huge_images_are_refused_before_any_work(no_work, net):
    with pytest.raises(wl.ResourceError, match=r"3,000 × 3,000.*512 × 512"):
        wl.Kernel(net)(np.zeros((1, 3000, 3000, 1), np.uint8))


def test_huge_images_pass_if_they_are_pooled_first():
    small = np.random.default_rng(0).standard_normal((2, 3, 3, 1))
    net = wl.Serial(wl.Conv(4), wl.Relu(), wl.GlobalAvgPool())
    found = wl.Kernel(wl.Serial(wl.AvgPool(200), net))(small.repeat(200, 1).repeat(200, 2))
    assert relative_error(found, wl.Kernel(net, engine="reference")(small)) < 1e-5


def test_fully_connected_networks_of_any_depth_compile():
    varied = wl.Serial(*(wl.Serial(wl.Dense(4, w_std=1.4, b_std=1 / n), wl.Relu()) for n in range(1, 500)))
    dense = [wl.Dense(4, b_std=1 / n) for n in range(1, 5002)]
    normalized = wl.Serial(*(wl.Serial(layer, wl.LayerNorm()) for layer in dense[:500]))
    for net in (wl.mlp(1000), varied, wl.Serial(*dense), normalized):
        assert wl.Kernel(net).path(4).startswith("compiled")
        assert relative_error(wl.Kernel(net)(X), wl.Kernel(net, engine="reference")(X)) < 1e-9


def test_long_code_takes_the_general_path():
    for layers in ([wl.Conv(4), wl.Relu()] * 101, [wl.Dense(4, b_std=0.1)] * 900, [wl.Dense(4), wl.LayerNorm()] * 500):
        assert wl.Kernel(wl.Serial(*layers, wl.Flatten())).path((4, 1)).startswith("general")


FORK_WHILE_COMPILING = """
import faulthandler, os, sys, threading, time
import numpy as np
import widelimit as wl
from widelimit._llvm import machine

x, compiling, optimized = np.random.default_rng(0).standard_normal((3, 4, 1)), threading.Event(), machine.optimized

def slowly(*arguments):
    compiling.set()
    time.sleep(0.3)
    return optimized(*arguments)

machine.optimized = slowly
for net in (wl.Serial(wl.Flatten(), wl.mlp(1)), wl.Serial(wl.Conv(4), wl.Relu(), wl.Flatten())):
    expected = wl.Kernel(net, engine="reference")(x)
    compiling.clear()
    thread = threading.Thread(target=wl.Kernel(net), args=[x])
    thread.start()
    compiling.wait()
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(100, exit=True)
        os._exit(0 if np.allclose(wl.Kernel(net)(x), expected, rtol=1e-4) else 2)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_forked_while_another_thread_compiles_works(tmp_path):
    environment = {**os.environ, "WIDELIMIT_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FORK_WHILE_COMPILING], env=environment, check=True)


FORK_WHILE_IMPORTING = """
import faulthandler, os, sys, threading, time
import widelimit as wl

faulthandler.dump_traceback_later(300, exit=True)
slow, importing = sys.argv[1], threading.Event()

def pause(event, arguments):
    if event == "exec" and f"{os.sep}{slow}{os.sep}" in getattr(arguments[0], "co_filename", ""):
        if not importing.is_set():
            importing.set()
            time.sleep(0.3)

def work():
    return wl.Kernel(wl.mlp(1, w_std=1, b_std=0), kind="nngp")([[2.0]]).item()

sys.addaudithook(pause)
thread = threading.Thread(target=work)
thread.start()
importing.wait()
faulthandler.cancel_dump_traceback_later()
if not (child := os.fork()):
    faulthandler.dump_traceback_later(100, exit=True)
    os._exit(0 if abs(work() - 2) < 1e-12 else 2)
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("package", ["numpy", "psutil"])
def test_a_child_forked_while_another_thread_imports_works(package):
    """The first loads with a public name, and the second in the middle of a call."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK_WHILE_IMPORTING, package]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
