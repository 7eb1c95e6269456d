"""Files of arrays in the safetensors format, with a versioned and checksummed JSON description in the header."""

import errno
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from widelimit._util.atomic import scratch_folder
from widelimit._util.checks import Array, check_format
from widelimit._util.errors import DamagedFileError, explained

_HEADER_KEY = "widelimit"
_DAMAGE = (safetensors.SafetensorError, ValueError, LookupError, TypeError, RecursionError)


def write_arrays(path: Path, name: str, version: int, content: object, arrays: dict[str, Array]) -> None:
    """Overwrite the existing file at `path`."""
    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    header = {"format": name, "version": version, "content": content, "checksum": _checksum(content, arrays)}
    with scratch_folder(path) as folder:
        written = folder / "arrays"
        try:
            safetensors.numpy.save_file(arrays, written, {_HEADER_KEY: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(errno.ENOSPC, f"{error}") from None
        written.chmod(path.stat().st_mode)  # safetensors ignores the umask
        written.replace(path)


def read_arrays(path: Path, name: str, newest: int) -> tuple[Any, dict[str, Array]]:
    cause = f"{path} is cut short, damaged or not a {name} file"
    with explained(cause, "Copy it again, or make it again.", *_DAMAGE, kind=DamagedFileError):
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
            if header["format"] != name:
                raise ValueError(f"it is a {header['format']} file")
            check_format(header, name, newest, str(path))
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if header["checksum"] != _checksum(header["content"], arrays):
            raise ValueError("its checksum does not match")
    return header["content"], arrays


def _checksum(content: object, arrays: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(json.dumps(content, sort_keys=True).encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype.name} {array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
