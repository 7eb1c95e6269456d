"""Which widelimit a process runs. Other releases import this module on their workers, so its name is fixed."""

import hashlib
from functools import cache
from pathlib import Path

from widelimit import __version__

_RUN_ON_WORKERS = (
    "_llvm",
    "_util",
    "cluster",
    "data",
    "empirical",
    "engines",
    "features",
    "kernels",
    "matrices",
    "networks",
)


@cache
def code_version() -> str:
    """Installs from different commits share a version number, so the source counts too."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for folder in _RUN_ON_WORKERS:
        for text in sorted(path.read_text("utf-8") for path in (package / folder).rglob("*.py")):
            digest.update(text.encode())
    return f"widelimit {__version__} (source {digest.hexdigest()[:8]})"


def mismatch(worker: str, theirs: str, ours: str) -> str:
    return f"The worker {worker} has {theirs}, but this process has {ours}. Install the same widelimit everywhere."
