"""Model files: safetensors arrays, with a versioned JSON description in the header. Nothing is pickled."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import xxhash

from widelimit.core.atomic import replacing
from widelimit.core.checks import Array
from widelimit.core.errors import FileFormatError, ResourceError
from widelimit.core.formats import check_format
from widelimit.models.description import describe, rebuild

_FORMAT = "widelimit-model"
_VERSION = 1
_HEADER_KEY = "widelimit"


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator, preprocessing step or pipeline of them. `path` is replaced only by a complete file."""
    description, arrays = describe(model)
    header = {"format": _FORMAT, "version": _VERSION, "model": description, "checksum": _checksum(description, arrays)}
    with replacing(Path(path)) as temporary:
        mode = temporary.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, temporary, {_HEADER_KEY: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise ResourceError(f"{path} could not be written ({error}). Free some disk space.") from None
        temporary.chmod(mode)  # safetensors ignores the umask


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote. Its kernel uses the default engine."""
    if not Path(path).is_file():
        raise FileFormatError(f"{path}: there is no such model file. Check the path.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER_KEY, "null"))
            check_format(header, _FORMAT, _VERSION, str(path))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["checksum"] != _checksum(header["model"], arrays):
            raise ValueError("its checksum does not match")
        return rebuild(header["model"], arrays)
    except FileFormatError:
        raise
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
        raise FileFormatError(
            f"{path} is cut short, damaged or not a widelimit model ({error}). Copy it again, or fit it again."
        ) from None


def _checksum(description: Any, arrays: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
