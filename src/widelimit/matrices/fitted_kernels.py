"""Fitting a kernel that needs data, once for all who share a store: its last bits differ between machines."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.checks import Array
from widelimit._util.errors import DamagedFileError
from widelimit._util.hashing import data_hash, json_hash
from widelimit.matrices.preprocessing import identity
from widelimit.matrices.source import preprocessed
from widelimit.matrices.store import writing

_FORMAT = "widelimit-filters"
_VERSION = 1


def fitted_kernel(kernel: Any, x: Array, step: Any, store: Path | None, allowed: int) -> Any:
    """`kernel` itself, unless it has still to learn from the samples."""
    if not hasattr(kernel, "_learned_by"):
        return kernel

    def learn(unfitted: Any) -> dict[str, Array]:
        def arrays() -> dict[str, Array]:
            return unfitted._learn(preprocessed(step, x[unfitted._examples(x)]), allowed)

        if store is None:
            return arrays()
        key = json_hash([repr(unfitted), data_hash(x), identity(step)])
        return _shared(store / "filters" / f"{key}.safetensors", key, arrays)

    return kernel._learned_by(learn)


def _shared(path: Path, key: str, learn: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    if path.exists():
        try:
            content, arrays = read_arrays(path, _FORMAT, _VERSION)
            if content == key:
                return arrays
        except DamagedFileError:
            pass
        path.unlink(missing_ok=True)
    arrays = learn()
    with writing(path, first_wins=True) as temporary:
        write_arrays(temporary, _FORMAT, _VERSION, key, arrays)
    return read_arrays(path, _FORMAT, _VERSION)[1]
