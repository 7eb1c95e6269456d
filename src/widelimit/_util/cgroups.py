"""The memory limits of Linux's control groups, which containers, systemd and batch schedulers set."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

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


def room_in_cgroups(own_bytes: int) -> float:
    """The bytes left under the tightest limit. Where a group does not state its use, `own_bytes` stand for it."""
    return min((_limit(*group) - (_used(*group) or own_bytes) for group in _limited_groups()), default=math.inf)


@cache
def _limited_groups() -> list[tuple[Path, _Version]]:
    """They are found once, since even a small kernel asks for its budget."""
    return [group for group in _groups() if _limit(*group) < _UNLIMITED]


def _groups() -> Iterator[tuple[Path, _Version]]:
    """This process's groups and their parents. A container may see its own group as the root, under another name."""
    places = {_V1: "/", _V2: "/"}
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                places[_V1 if controllers else _V2] = place
    for version, place in places.items():
        own = PurePosixPath(place.lstrip("/"))
        yield from ((_MOUNT / version.folder / group, version) for group in (own, *own.parents))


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
