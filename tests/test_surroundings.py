"""Containers' limits, old cards, saves that are killed, and fits in threads."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import widelimit as wl
from widelimit._util import gpu, memory
from widelimit._util.lazy import lazy_property

MB = 10**6
V1_UNLIMITED = 9223372036854771712


def v2(limit, used, cached=0):
    statistics = f"anon {used - cached}\nfile {cached}\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": statistics}


def v1(limit, used, cached=0, inherited=V1_UNLIMITED):
    statistics = f"active_file 0\ninactive_file 0\ntotal_active_file 0\ntotal_inactive_file {cached}\n"
    statistics += f"hierarchical_memory_limit {min(limit, inherited)}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": statistics}


@pytest.fixture
def within(tmp_path, monkeypatch):
    """Puts a process of 10 MB, on a host with 1 GB free, into these control groups."""

    def enter(memberships, groups):
        if memberships is not None:
            (tmp_path / "cgroup").write_text(memberships)
        for group, files in groups.items():
            (tmp_path / "mount" / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / "mount" / group / name).write_text(f"{content}".strip() + "\n")
        memory._limited_groups.cache_clear()

    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path / "mount")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * MB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=10 * MB))
    yield enter
    memory._limited_groups.cache_clear()


CGROUPS = {
    "v2 container": ("0::/\n", {"": v2(300 * MB, 100 * MB)}, 200),
    "v2 parent": ("0::/job/step\n", {"job": v2(300 * MB, 250 * MB), "job/step": v2("max", 10 * MB)}, 50),
    "v2 child": ("0::/job/step\n", {"job": v2(300 * MB, 50 * MB), "job/step": v2(40 * MB, 10 * MB)}, 30),
    "v2 full of cached files": ("0::/\n", {"": v2(300 * MB, 300 * MB, 280 * MB)}, 280),
    "v2 without statistics": ("0::/\n", {"": {"memory.max": 300 * MB}}, 290),
    "v1 container": ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n", {"memory": v1(300 * MB, 100 * MB)}, 200),
    "v1 parent": (
        "4:memory:/job/step:0\n",
        {"memory/job": v1(300 * MB, 250 * MB, 50 * MB), "memory/job/step:0": v1(V1_UNLIMITED, 10 * MB)},
        100,
    ),
    "v1 hidden parent": ("4:memory:/pod/a\n", {"memory": v1(V1_UNLIMITED, 100 * MB, inherited=300 * MB)}, 200),
    "v1 tighter hidden parent": ("4:memory:/pod/a\n", {"memory": v1(500 * MB, 100 * MB, inherited=300 * MB)}, 200),
    "v1 without statistics": ("4:memory:/\n", {"memory": {"memory.limit_in_bytes": 300 * MB}}, 290),
    "another's group": ("0::/mine\n", {"mine": v2("max", 10 * MB), "other": v2(20 * MB, 10 * MB)}, 1000),
    "a limit above the host's": ("4:memory:/\n", {"memory": v1(9000 * MB, 10 * MB)}, 1000),
    "not Linux": (None, {}, 1000),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_the_default_budget_is_a_share_of_the_tightest_limit(within, case):
    memberships, groups, free = CGROUPS[case]
    within(memberships, groups)
    assert memory.budget(None) == 0.8 * free * MB


def test_a_job_beyond_a_containers_limit_is_refused(within):
    within("4:memory:/docker/a\n", {"memory": v1(110 * MB, 10 * MB)})
    with pytest.raises(wl.ResourceError, match="only 80 MB"):
        wl.Kernel(wl.mlp(1))(np.ones((4000, 2)))


@pytest.mark.parametrize(
    ("capability", "message"),
    [((7, 0), r"capability 7\.0.* 7\.5 and later.*cu12"), ((3, 7), r'3\.7.* Use engine="cpu"'), ((7, 5), None)],
)
def test_a_card_that_is_too_old_for_the_installed_cuda_is_named(monkeypatch, capability, message):
    modules = {
        "numba.cuda": SimpleNamespace(get_current_device=lambda: SimpleNamespace(compute_capability=capability)),
        "numba.cuda.cudadrv.nvrtc": SimpleNamespace(get_supported_ccs=lambda: [(7, 5), (8, 0), (12, 1)]),
    }
    monkeypatch.setattr(gpu, "import_module", modules.get)
    if message is None:
        assert gpu.require_compilable_card() is None
    else:
        with pytest.raises(wl.WidelimitError, match=message):
            gpu.require_compilable_card()


# The system kills a process that writes past this limit, so it dies in the middle of the file.
KILLED_SAVE = """
import resource, signal, sys, numpy as np, widelimit as wl
model = wl.ZCA().fit(np.random.default_rng(0).standard_normal((200, 100)))
save = wl.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
save(model, sys.argv[1])
"""


def make_old(folder):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 4000,) * 2)


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_later_save_clears_away_a_killed_one_and_nothing_else(tmp_path):
    step, path = wl.Standardize().fit(np.eye(3)), tmp_path / "model.wl"
    wl.save(step, path)
    for name in (".notes.partial", ".tmpAbC123"):
        (tmp_path / name).write_text("another program's")
    before = set(tmp_path.iterdir())
    assert subprocess.run([sys.executable, "-B", "-c", KILLED_SAVE, path], check=False).returncode == -signal.SIGXFSZ
    assert isinstance(wl.load(path), wl.Standardize)
    left = set(tmp_path.iterdir())
    assert left > before

    wl.save(step, path)
    assert set(tmp_path.iterdir()) == left  # its writer might be alive
    make_old(tmp_path)
    wl.save(step, path)
    assert set(tmp_path.iterdir()) == before


def test_lazy_values_of_two_objects_do_not_wait_for_each_other():
    both_inside = threading.Barrier(2, timeout=30)

    class Job:
        @lazy_property
        def place(self):
            return both_inside.wait()

    jobs = [Job(), Job()]
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda job: job.place, jobs)) == {0, 1}
    assert {job.place for job in jobs} == {0, 1}


def test_every_folder_of_a_store_is_cleared(tmp_path):
    def compute():
        wl.gram(wl.Rbf(1), np.eye(5), preprocess=wl.ZCA(), store=tmp_path).compute()

    compute()
    (matrix,) = (path.parent for path in tmp_path.glob("*/manifest.json"))
    (matrix / "parts").mkdir(exist_ok=True)
    for finished in [*matrix.glob("*.tile"), *tmp_path.glob("preprocessing/*")]:
        finished.unlink()
    for folder in (matrix, matrix / "parts", tmp_path / "preprocessing"):
        (folder / ".0123456789abcdef.partial").touch()
    make_old(tmp_path)
    compute()
    assert not list(tmp_path.rglob("*.partial"))
