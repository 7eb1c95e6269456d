"""Which widelimit a process runs. Clients of every release ask for this module by its name in `_aliases.py`."""

import hashlib
from functools import cache
from pathlib import Path

from widelimit import __version__

_NOT_ON_WORKERS = ("analysis", "auto", "cli", "estimators", "planning", "saving", "solvers", "views")


@cache
def code_version() -> str:
    """Installs from different commits share a version number, so the source counts too."""
    folders = (path for path in Path(__file__).parents[1].iterdir() if path.name not in _NOT_ON_WORKERS)
    texts = sorted(path.read_text("utf-8") for folder in folders for path in folder.glob("**/*.py"))
    digest = hashlib.sha256("".join(texts).encode())
    return f"widelimit {__version__} (source {digest.hexdigest()[:8]})"


def mismatch(worker: str, theirs: str, ours: str) -> str:
    return f"The worker {worker} has {theirs}, but this process has {ours}. Install the same widelimit everywhere."
