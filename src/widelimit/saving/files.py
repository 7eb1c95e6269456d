"""Model files. Nothing in them is pickled."""

import os
from typing import Any

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.atomic import replacing
from widelimit._util.checks import file_path
from widelimit._util.errors import FileFormatError, ResourceError
from widelimit._util.memory import budget, require
from widelimit.saving.description import describe, rebuild

_FORMAT = "widelimit-model"
_VERSION = 2


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator, preprocessing step or pipeline of them. `path` is replaced only by a complete file."""
    description, arrays = describe(model)
    path = file_path("path", path)
    try:
        with replacing(path) as temporary:
            write_arrays(temporary, _FORMAT, _VERSION, description, arrays)
    except OSError as error:
        raise ResourceError(
            f"Cannot write {path}: {error.strerror}. Free some disk space, or save elsewhere."
        ) from None


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote. Its kernel uses the default engine."""
    path = file_path("path", path)
    if not path.is_file():
        raise FileFormatError(f"{path}: there is no such model file. Check the path.")
    require(path.stat().st_size, budget(None), f"Loading {path}", "Use a machine with more memory.")
    description, arrays = read_arrays(path, _FORMAT, _VERSION)
    try:
        return rebuild(description, arrays)
    except (LookupError, TypeError, RecursionError) as error:
        raise FileFormatError(f"{path} holds a part that this widelimit does not know ({error}). Upgrade it.") from None
