"""A fork waits for other threads, so that no child inherits a lock that is held or a module that is half imported."""

import _imp
import concurrent.futures.thread  # noqa: F401  # it and logging take locks at a fork, which must come after the wait
import logging
import os
import sys
import threading
import time
import traceback

_PATIENCE = 500  # looks without a new module, after which the import is taken to be waiting for the forking thread
_locks: list["threading.RLock"] = []
_forking = threading.local()


def fork_safe_lock() -> "threading.RLock":
    """A thread that holds several takes the newest first."""
    _locks.insert(0, lock := threading.RLock())
    return lock


_NO_FORK = fork_safe_lock()


def unforked() -> "threading.RLock":
    """The lock of compiling."""
    return _NO_FORK


def _importing() -> bool:
    """Whether another thread is in an import that this package has led to, however indirectly."""
    for thread, innermost in sys._current_frames().items():
        in_import = False
        for frame, _ in traceback.walk_stack(innermost) if thread != threading.get_ident() else ():
            in_import |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if in_import and str(frame.f_globals.get("__name__")).partition(".")[0] == "widelimit":
                return True
    return False


def _hold() -> None:
    """No lock is held during the wait, since the import may need any of them."""
    idle, modules = 0, 0
    while True:
        _forking.releases = releases = []
        locks = list(_locks)
        for lock in [*locks, logging._lock]:  # type: ignore[attr-defined]  # Python takes logging's before the next
            lock.acquire()
            releases.append(lock.release)
        _imp.acquire_lock()  # no import can begin between this and the fork
        releases.append(_imp.release_lock)
        if idle > _PATIENCE or (locks == _locks and not _importing()):
            return
        _release()
        time.sleep(0.01)
        idle, modules = (idle + 1) * (len(sys.modules) == modules), len(sys.modules)


def _release() -> None:
    for release in reversed(vars(_forking).pop("releases", [])):
        try:  # noqa: SIM105
            release()
        except RuntimeError:  # in a child, logging has already renewed its lock
            pass


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
