"""Memory budgets."""

import numbers
import re
from typing import TypeAlias

from widelimit._util.cgroups import room_in_cgroups
from widelimit._util.errors import ResourceError, WidelimitError

Memory: TypeAlias = str | int | float | None

_SAFE_SHARE = 0.8
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def budget(memory: Memory) -> int:
    """The bytes that a call may allocate: `memory` if given, and otherwise a safe share of what is free."""
    if memory is None:
        return int(_SAFE_SHARE * _free_bytes())
    size = 0.0
    if isinstance(memory, str):
        if match := _SIZE.fullmatch(memory):
            number, prefix, binary = match.groups()
            size = float(number) * (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower()))
    elif isinstance(memory, numbers.Real) and not isinstance(memory, bool):
        size = float(memory)
    if not 1 <= size < 1e30:
        raise WidelimitError(f'memory must be a size such as "500MB" or "2GB", or a number of bytes, not {memory!r}.')
    return int(size)


def _free_bytes() -> float:
    import psutil  # only here, so that `make bench-gpu` runs where nothing can be installed

    # A container's limit is invisible to psutil, and exceeding it kills the process.
    return min(psutil.virtual_memory().available, room_in_cgroups(psutil.Process().memory_info().rss))


def require(needed: float, allowed: int, job: str, remedy: str) -> None:
    if needed > allowed:
        raise ResourceError(
            f"{job} needs {format_bytes(needed)} of memory, but only {format_bytes(max(allowed, 0))} may be used. "
            f"{remedy}"
        )


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
