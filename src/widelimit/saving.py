"""Model files: plain data, and nothing pickled. Only the types listed here are ever written or built."""

import dataclasses
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.pipeline import Pipeline

import widelimit as wl
from widelimit._util.array_files import read_arrays, write_arrays
from widelimit._util.atomic import check_writable, replacing
from widelimit._util.byte_codes import as_byte_codes
from widelimit._util.checks import Array, file_path
from widelimit._util.errors import FileFormatError, ResourceError, WidelimitError, explained
from widelimit._util.memory import budget, require
from widelimit._util.ragged import Graph, Ragged, holds_samples
from widelimit._util.rows import SparseRows, is_sparse, plain
from widelimit._util.saved import Saved, fitted_fields, fitted_state, migrated
from widelimit.data.limits import at_most
from widelimit.data.tables.encoding import TableEncoding
from widelimit.estimators.base import KernelModel
from widelimit.kernels.algebra import KernelProduct, KernelSum, ScaledKernel
from widelimit.kernels.users import as_kernel
from widelimit.matrices.fitting import unfrozen
from widelimit.networks.layers import Layer

if TYPE_CHECKING:
    from widelimit.features.stored_modules import GivenModules

_FORMAT, _VERSION = "widelimit-model", 2
_FEATURES = (wl.RandomFeatures, wl.SmallNetworks, wl.PatchFeatures, wl.Pretrained)
_KERNELS = (wl.Kernel, wl.Linear, wl.Rbf, wl.Composed, *_FEATURES)
_ALGEBRA = (KernelSum, KernelProduct, ScaledKernel)
_SOLVERS = (wl.Cholesky, wl.ConjugateGradient, wl.Boosting, wl.GradientFlow)
_ESTIMATORS = (wl.KernelRegressor, wl.KernelClassifier, wl.AutoRegressor, wl.AutoClassifier, wl.ZCA, wl.Standardize)
_PARTS = (*_KERNELS, *_ALGEBRA, *_SOLVERS, *_ESTIMATORS, TableEncoding)
_TYPES: dict[str, type] = {kind.__name__: kind for kind in _PARTS}
_MEMBERS, _PLACE = ("settings", "fitted"), "This model file"
_SPARSE_PARTS = ("data", "indices", "indptr")  # of compressed rows, the form in which models keep them
_MOST_LABEL_BYTES = 10**9
_WITNESS_TOLERANCE = 1e-3  # on another device, a rounding may take a ReLU to its other side
_WHERE_WORK_RUNS = ("engine", "memory", "store", "client")  # these belong to a machine, not to a model


class _Given(NamedTuple):
    """What a description is rebuilt from."""

    arrays: dict[str, Array]
    modules: "GivenModules | None"


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model as one file of plain data, with no pickle and no code.

    An estimator's file holds its training samples, and not its `engine`, `memory`, `store` or `client`.

    Args:
        model: A fitted estimator, a fitted preprocessing step, or a scikit-learn `Pipeline` of them.
        path: Of the file. An old one is replaced only by a complete one.

    Examples:
        >>> import tempfile
        >>> import widelimit as wl
        >>> model = wl.KernelRegressor(wl.Linear(), ridge=1).fit([[0], [1], [2]], [10, 11, 12])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wl.save(model, f"{folder}/line.wl")
        ...     wl.load(f"{folder}/line.wl").predict([[4]]).round(4)
        array([13.])
    """
    if not isinstance(model, Pipeline) and type(model) not in _ESTIMATORS:
        raise WidelimitError(f"save takes a fitted widelimit model and then a path, not a {type(model).__name__}.")
    for step in [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]:
        if type(step) in _ESTIMATORS and not fitted_state(step):
            raise WidelimitError(f"This {type(step).__name__} is not fitted. Call fit before save.")
    check_writable(path := file_path("path", path))  # describing a model may take a pass over its features
    description, arrays = _describe(model)
    try:
        with replacing(path) as temporary:
            write_arrays(temporary, _FORMAT, _VERSION, description, arrays)
    except OSError as error:
        raise ResourceError(
            f"Cannot write {path}: {error.strerror}. Free some disk space, or save elsewhere."
        ) from None


def load(path: str | os.PathLike[str], *, module: Any = None, output: Callable[[Any], Any] | None = None) -> Any:
    """Read a model that `save` or `widelimit fit` wrote.

    Args:
        path: A model file.
        module: The PyTorch module of a model that holds an `EmpiricalKernel` or `GradientFeatures`, or a list of them
            if it holds several. Its weights, and what it gives for two training samples, are checked.
        output: That kernel's `output`, if it was a function.

    Returns:
        The fitted model. Its kernel uses the default engine.

    Examples:
        >>> import tempfile
        >>> import widelimit as wl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wl.save(wl.Standardize().fit([[10], [30]]), f"{folder}/step.wl")
        ...     step = wl.load(f"{folder}/step.wl")
        >>> step.transform([[50]])
        array([[3.]])
    """
    path = file_path("path", path)
    if not path.is_file():
        raise FileFormatError(f"{path}: there is no such model file. Check the path.")
    require(path.stat().st_size, budget(None), f"Loading {path}", "Use a machine with more memory.")
    description, arrays = read_arrays(path, _FORMAT, _VERSION)
    cause = f"{path} holds a part that this widelimit does not know"
    with explained(cause, "Upgrade it.", LookupError, TypeError, RecursionError):
        return _rebuild(description, _Given(arrays, None if module is None else _given_modules(module, output)))


def _given_modules(module: object, output: object) -> "GivenModules":
    from widelimit.features.stored_modules import GivenModules

    return GivenModules(module, output)


def _of_pytorch(value: object, earlier: Iterable[object]) -> object:
    if "torch" not in sys.modules:
        return None
    from widelimit.features.stored_modules import described

    return described(value, earlier)


def _witness(model: KernelModel) -> Array:
    """Equal weights do not make equal code, so a module is also known by what it gives for two training samples."""
    training = model._training_set()
    x, form = training.samples.part(slice(2)), training.kernel._feature_form
    if form:  # the model has weights for the columns, whose signs and order the kernel would not show
        return form.map._columns(x, training.samples.feature_blocks(form)[0], training.memory)
    return training.kernel._matrix(x, None, None, training.memory)


def _check_witness(model: KernelModel, expected: Array) -> None:
    tolerance = max(_WITNESS_TOLERANCE, 2 * as_kernel(model.kernel_).precision) * np.abs(expected).max()
    if np.abs(_witness(model) - expected).max() > tolerance:
        raise WidelimitError(
            "The module has this model's weights, but its gradients are not those of the fit. Its code, its settings "
            "or the output function differ. Use the original ones, or fit again."
        )


def _settings(kind: type) -> list[str]:
    return [name for name in inspect.signature(kind).parameters if name not in _WHERE_WORK_RUNS]


def _learned(kind: type) -> set[str]:
    """What a frozen value has learned: the fields that are no arguments."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name for field in fields if not field.init}


def _describe(model: object) -> tuple[object, dict[str, Array]]:
    """A JSON value, and the arrays that it names."""
    arrays: dict[str, Array] = {}
    names: dict[int, str] = {}  # an array that two objects share is stored once
    of_modules: list[tuple[object, object]] = []

    def members(items: dict[str, object]) -> dict[str, object]:
        return {name: (features if name == "features_" else encode)(unfrozen(value)) for name, value in items.items()}

    def features(value: Any) -> object:
        coded = as_byte_codes(value) if isinstance(value, np.ndarray) else None
        return {"type": "coded", "codes": encode(coded[0]), "steps": encode(coded[1])} if coded else encode(value)

    def encode(value: Any) -> object:
        kind = type(value).__name__
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return encode(value.item())
        if isinstance(value, float) and not math.isfinite(value):  # JSON has no infinity
            return {"type": "float", "text": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, tuple | list):
            return [encode(part) for part in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            name = names.setdefault(id(value), str(len(names)))
            arrays[name] = np.asarray(value, value.dtype.newbyteorder("=") if value.itemsize <= 8 else float, order="C")
            return {"type": "array", "name": name}
        if isinstance(value, Ragged) or holds_samples(value):
            return _packed(list(plain(value)), encode)
        if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
            return {"type": "labels", "dtype": value.dtype.str, "items": encode(value.tolist())}
        if is_sparse(value):
            parts = {name: encode(getattr(value, name)) for name in _SPARSE_PARTS}
            return {"type": "sparse", "shape": encode(value.shape), **parts}
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"type": "dict", "items": encode(list(value.items()))}
        if isinstance(value, Layer):
            return {"type": "network", "json": json.loads(wl.to_json(value))}
        if type(value) is Pipeline:
            return {"type": "Pipeline", "steps": encode(value.steps)}
        if _TYPES.get(kind) is type(value):
            if isinstance(value, KernelModel) and fitted_state(value):
                value._add_weights()
            settings = {name: getattr(value, name) for name in _settings(type(value))}
            learned = {name: getattr(value, name) for name in _learned(type(value))}
            fitted = fitted_state(value) if isinstance(value, Saved) else learned
            before = len(of_modules)
            entry: dict[str, object] = {"type": kind, "settings": members(settings)} | (
                {"fitted": members(fitted)} if fitted else {}
            )
            if isinstance(value, KernelModel) and len(of_modules) > before:
                entry["witness"] = encode(_witness(value))
            return entry
        if plain_form := _of_pytorch(value, (held for held, _ in of_modules)):
            of_modules.append((value, plain_form))  # which keeps alive the arrays that `names` knows by id
            return {"type": "module", "content": encode(plain_form)}
        raise WidelimitError(
            f"A model that holds a {kind} cannot be saved: a model file has plain data and no Python code. Use "
            "widelimit's own kernels and preprocessing steps, and numbers or text as classes."
        )

    return encode(model), arrays


def _packed(samples: list[Any], encode: Callable[[object], object]) -> dict[str, object]:
    """A few long arrays, since the header of a file has no room for one for each sample."""
    if isinstance(samples[0], Graph):
        nodes, edges = [graph.nodes for graph in samples], [_edge_rows(graph.edges) for graph in samples]
        return {"type": "graphs", "nodes": _packed(nodes, encode), "edges": _packed(edges, encode)}
    values, shapes = np.concatenate([one.ravel() for one in samples]), np.array([one.shape for one in samples])
    return {"type": "ragged", "values": encode(values), "shapes": encode(shapes)}


def _edge_rows(edges: Any) -> Array:
    return np.column_stack([*(listed := edges.tocoo()).coords, listed.data]) if is_sparse(edges) else edges


def _unpacked(entry: Any, given: _Given) -> list[Any]:
    if entry["type"] == "graphs":
        return [
            _graph(*parts) for parts in zip(*(_unpacked(entry[key], given) for key in ("nodes", "edges")), strict=True)
        ]
    values, shapes = (_rebuild(entry[key], given) for key in ("values", "shapes"))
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


def _rebuild(entry: Any, given: _Given) -> Any:
    if isinstance(entry, list):
        return tuple(_rebuild(part, given) for part in entry)
    if not isinstance(entry, dict):
        return entry
    match entry["type"]:
        case "array":
            return given.arrays[entry["name"]]
        case "coded":
            return _rebuild(entry["codes"], given) * _rebuild(entry["steps"], given)
        case "sparse":
            with _as_damage():
                parts = tuple(_rebuild(entry[name], given) for name in _SPARSE_PARTS)
                return SparseRows.of("It", csr_array(parts, tuple(entry["shape"]))).matrix
        case "ragged" | "graphs":
            with _as_damage():
                return Ragged.of("them", _unpacked(entry, given)).plain
        case "float":
            return float(entry["text"])
        case "dict":
            return dict(_rebuild(entry["items"], given))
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
            return given.modules.rebuilt(_rebuild(entry["content"], given))
        case "Pipeline":
            return Pipeline(list(_rebuild(entry["steps"], given)))
    kind = _TYPES[entry["type"]]
    settings, fitted = ({name: _rebuild(part, given) for name, part in entry.get(key, {}).items()} for key in _MEMBERS)
    built: object = kind(**migrated(kind, _settings(kind), settings, _PLACE))
    if fitted or _learned(kind):
        vars(built).update(migrated(kind, fitted_fields(kind) | _learned(kind), fitted, _PLACE))
    if isinstance(built, KernelModel) and "witness" in entry:
        _check_witness(built, _rebuild(entry["witness"], given))
    return built
