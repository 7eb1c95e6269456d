"""A model from what `writing.py` made of it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.pipeline import Pipeline

import widelimit as wl
from widelimit._util.checks import Array
from widelimit._util.errors import FileFormatError, WidelimitError
from widelimit._util.ragged import Graph, Ragged
from widelimit._util.rows import SparseRows
from widelimit._util.saved import fitted_fields, migrated
from widelimit.data.limits import at_most
from widelimit.estimators.base import KernelModel
from widelimit.saving.parts import SPARSE_PARTS, TYPES, check_witness, learned_fields, saved_settings

if TYPE_CHECKING:
    from widelimit.features.stored_modules import GivenModules

_MEMBERS, _PLACE = ("settings", "fitted"), "This model file"
_MOST_LABEL_BYTES = 10**9


class Given(NamedTuple):
    """What a description is rebuilt from."""

    arrays: dict[str, Array]
    modules: "GivenModules | None"


def rebuild(entry: Any, given: Given) -> Any:
    if isinstance(entry, list):
        return tuple(rebuild(part, given) for part in entry)
    if not isinstance(entry, dict):
        return entry
    match entry["type"]:
        case "array":
            return given.arrays[entry["name"]]
        case "coded":
            return rebuild(entry["codes"], given) * rebuild(entry["steps"], given)
        case "sparse":
            with _as_damage():
                parts = tuple(rebuild(entry[name], given) for name in SPARSE_PARTS)
                return SparseRows.of("It", csr_array(parts, tuple(entry["shape"]))).matrix
        case "ragged" | "graphs":
            with _as_damage():
                return Ragged.of("them", _unpacked(entry, given)).plain
        case "float":
            return float(entry["text"])
        case "dict":
            return dict(rebuild(entry["items"], given))
        case "labels":
            size = np.array(entry["items"], object).size * np.dtype(entry["dtype"]).itemsize
            at_most(_MOST_LABEL_BYTES, size, "bytes of names", "This model file", "It is probably damaged.")
            return np.array(entry["items"], entry["dtype"])
        case "network":
            return wl.from_json(json.dumps(entry["json"]))
        case "module":
            if given.modules is None:
                raise WidelimitError(
                    "This model's kernel comes from a PyTorch module, which a model file does not hold. Load it in "
                    "Python, with load(path, module=module)."
                )
            return given.modules.rebuilt(rebuild(entry["content"], given))
        case "Pipeline":
            return Pipeline(list(rebuild(entry["steps"], given)))
    kind = TYPES[entry["type"]]
    settings, fitted = ({name: rebuild(part, given) for name, part in entry.get(key, {}).items()} for key in _MEMBERS)
    built: object = kind(**migrated(kind, saved_settings(kind), settings, _PLACE))
    if fitted or learned_fields(kind):
        vars(built).update(migrated(kind, fitted_fields(kind) | learned_fields(kind), fitted, _PLACE))
    if isinstance(built, KernelModel) and "witness" in entry:
        check_witness(built, rebuild(entry["witness"], given))
    return built


def _unpacked(entry: Any, given: Given) -> list[Any]:
    if entry["type"] == "graphs":
        return [
            _graph(*parts) for parts in zip(*(_unpacked(entry[key], given) for key in ("nodes", "edges")), strict=True)
        ]
    values, shapes = (rebuild(entry[key], given) for key in ("values", "shapes"))
    parts = np.split(values, np.cumsum(shapes.prod(axis=1))[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _graph(nodes: Array, rows: Array) -> Graph:
    """A row is a pair of nodes, and perhaps a weight."""
    weighted = rows.shape[1] == 3
    return Graph(
        nodes, csr_array((rows[:, 2], tuple(rows[:, :2].T.astype(int))), (len(nodes),) * 2) if weighted else rows
    )


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise FileFormatError(f"The training samples in this model file are damaged. {error}") from None
