"""Memory budgets, within the limits of Linux's control groups, which containers, systemd and batch schedulers set."""

import math
import numbers
import re
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from widelimit._util.errors import ResourceError, WidelimitError

Memory: TypeAlias = str | int | float | None

_SAFE_SHARE = 0.8
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
_UNLIMITED = 1 << 62  # version 1 states no limit as a number near 2⁶³


class _Version(NamedTuple):
    folder: str
    limit: str
    usage: str
    cache: tuple[str, ...]  # the lines of memory.stat for files' pages, which the kernel frees on demand


_V1 = _Version("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Version("", "memory.max", "memory.current", ("active_file", "inactive_file"))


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


def _free_bytes() -> float:
    import psutil  # only here, so that `make bench-gpu` runs where nothing can be installed

    # A container's limit is invisible to psutil, and exceeding it kills the process.
    own = psutil.Process().memory_info().rss  # stands for the use of a group that does not state it
    return min([psutil.virtual_memory().available, *(_limit(*at) - (_used(*at) or own) for at in _limited_groups())])


@cache
def _limited_groups() -> list[tuple[Path, _Version]]:
    """Among this process's groups and their parents. They are found once, since even a small kernel asks for a budget.

    A container may see its own group as the root, under another name.
    """
    places = {_V1: "/", _V2: "/"}
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                places[_V1 if controllers else _V2] = place
    groups = []
    for version, place in places.items():
        own = PurePosixPath(place.lstrip("/"))
        groups += [(_MOUNT / version.folder / group, version) for group in (own, *own.parents)]
    return [group for group in groups if _limit(*group) < _UNLIMITED]


def _limit(group: Path, version: _Version) -> float:
    """Version 1 also states the tightest limit of the group's parents, which a container cannot see."""
    limit = math.inf
    with suppress(OSError, ValueError, KeyError):  # no such group or line, or the limit is "max"
        limit = int((group / version.limit).read_text())
        limit = min(limit, int(_statistics(group)["hierarchical_memory_limit"]))
    return limit


def _statistics(group: Path) -> dict[str, str]:
    return dict(line.split() for line in (group / "memory.stat").read_text().splitlines())


def _used(group: Path, version: _Version) -> int | None:
    """By all processes of the group, since they share its limit."""
    with suppress(OSError, ValueError, KeyError):
        counts = _statistics(group)
        return max(0, int((group / version.usage).read_text()) - sum(int(counts[name]) for name in version.cache))
    return None
