"""Samples of unequal size, and graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from widelimit._util.errors import WidelimitError
from widelimit._util.rows import Picks, Rows, SparseRows, is_sparse, nonzero_content, not_finite

MOST_AXES = 4  # of one sample: a volume and its channels


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """One sample of a graph network. `nodes` has shape (count, channels).

    `edges` is (count, 2) pairs of node numbers, each undirected edge once. Or it is a SciPy sparse matrix, whose entry
    [i, j] is the weight of node j in the sum of node i. The graph keeps copies of both.

    >>> Graph([[1.0], [0.0], [2.0]], [(0, 1), (1, 2)])
    Graph(nodes=<3 × 1>, edges=<2 pairs>)
    """

    nodes: Any
    edges: Any

    def __post_init__(self) -> None:
        nodes = _numbers("A Graph's nodes", self.nodes.toarray() if is_sparse(self.nodes) else self.nodes).copy()
        if nodes.ndim != 2:
            hint = " For one value per node use nodes.reshape(-1, 1)." * (nodes.ndim == 1)
            raise WidelimitError(f"A Graph's nodes must have shape (count, channels), not {nodes.shape}.{hint}")
        edges = _weights(self.edges) if is_sparse(self.edges) else _pairs(self.edges)
        vars(self).update(nodes=nodes, edges=edges)
        for array in self._arrays:
            array.flags.writeable = False

    def __repr__(self) -> str:
        edges = f"{self.edges.nnz} weights" if is_sparse(self.edges) else f"{len(self.edges)} pairs"
        return f"Graph(nodes=<{' × '.join(map(str, self.nodes.shape))}>, edges=<{edges}>)"

    def __eq__(self, other: object) -> bool:
        return self._content == other._content if isinstance(other, Graph) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._content)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.nodes, self.edges)

    @property
    def _arrays(self) -> list[np.ndarray]:
        edges = self.edges
        return [self.nodes, *((edges.data, edges.indices, edges.indptr) if is_sparse(edges) else (edges,))]

    @property
    def _links(self) -> tuple[np.ndarray, np.ndarray]:
        """The places in the flattened adjacency matrix that are not 0, in order, and their weights."""
        count, edges = len(self.nodes), self.edges
        if is_sparse(edges):
            return count * np.repeat(np.arange(edges.shape[0]), np.diff(edges.indptr)) + edges.indices, edges.data
        places = np.unique(count * edges + edges[:, ::-1])
        return places, np.ones(len(places))

    @property
    def _content(self) -> bytes:
        return b"graph" + _content(self.nodes) + nonzero_content(*self._links)

    def _check_edges(self, place: str) -> None:
        count, edges = len(self.nodes), self.edges
        if is_sparse(edges):
            if edges.shape != (count, count):
                raise WidelimitError(
                    f"{place} has {count:,} nodes, so its weights must have shape {count, count}, not {edges.shape}."
                )
            if not np.isfinite(edges.data).all():
                raise WidelimitError(f"{place} has an edge whose weight is NaN or infinity. Give it a finite weight.")
        elif (outside := ((edges < 0) | (edges >= count)).any(axis=1)).any():
            raise WidelimitError(
                f"{place} has an edge to no node: {tuple(edges[outside.argmax()].tolist())}. Its nodes are numbered "
                f"from 0 to {count - 1}."
            )


def _weights(matrix: Any) -> Any:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise WidelimitError(f"A Graph's weights must be a square matrix of real numbers, not {matrix!r:.80}.")
    return SparseRows.of("A Graph's matrix of weights", matrix).matrix.copy()


def _pairs(edges: Any) -> np.ndarray:
    pairs = _numbers("A Graph's edges", list(edges) if isinstance(edges, set | Iterator) else edges)
    if pairs.size and (pairs.ndim != 2 or pairs.shape[1] != 2):
        raise WidelimitError(
            f"A Graph's edges must have shape (count, 2), not {pairs.shape}. Transpose them if they are (2, count), "
            "and pass an adjacency matrix as scipy.sparse.csr_array(matrix)."
        )
    with np.errstate(invalid="ignore"):
        whole = pairs.astype(np.int64)
    if not np.array_equal(whole, pairs):
        raise WidelimitError("A Graph's edges must be whole numbers. Weights go in a SciPy sparse matrix.")
    return whole.reshape(-1, 2)


def _numbers(place: str, values: object) -> np.ndarray:
    if np.ma.is_masked(values):
        raise WidelimitError(f"{place} has masked values. Fill them in.")
    try:
        array = np.asarray(values)
        array = array.astype(np.float64) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise WidelimitError(f"{place} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise WidelimitError(f"{place} must hold real numbers, not {array.dtype.name} values. Convert it first.")
    return array


def _content(sample: np.ndarray) -> bytes:
    values = np.add(sample, 0.0, dtype="float64", order="C")  # adding 0 turns -0.0 into 0.0
    return repr(sample.shape).encode() + values.tobytes()


def _values(sample: np.ndarray | Graph) -> np.ndarray:
    return sample.nodes if isinstance(sample, Graph) else sample


def _objects(samples: Sequence[object]) -> np.ndarray:
    return np.fromiter(samples, object, len(samples))


@dataclass(frozen=True, eq=False)
class Ragged(Rows):
    """Arrays with one number of axes and, unless they are tokens, of channels. Or graphs."""

    items: np.ndarray  # of objects

    @classmethod
    def of(cls, name: str, values: Any) -> Self:
        """From a collection of samples, which are checked, or from an array that is checked already."""
        if isinstance(values, cls):
            return values
        if isinstance(values, np.ndarray) and values.dtype != object:
            return cls(_objects(list(values)))
        items: list[Any] = []
        for number, given in enumerate(values):
            place = f"Sample {number} of {name} (counting from 0)"
            items.append(sample := given if isinstance(given, Graph) else _numbers(place, given))
            _check_form(place, sample, items[0])
            if (array := _values(sample)).dtype.kind == "f" and not (finite := np.isfinite(array)).all():
                raise not_finite(name, array[~finite][0], number)
        if not items:
            raise WidelimitError(f"{name} is empty. Pass at least one sample.")
        return cls(_objects(items))

    @property
    def plain(self) -> np.ndarray:
        return self.items

    @property
    def has_edges(self) -> bool:
        return isinstance(self.items[0], Graph)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """A graph's is that of its nodes."""
        return [_values(sample).shape for sample in self.items]

    @property
    def shape(self) -> tuple[Any, ...]:
        """With None for each axis of positions."""
        return len(self), *open_shape(_values(self.items[0]).shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def size(self) -> int:
        return sum(_values(sample).size for sample in self.items)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for item in self.items for array in (item._arrays if self.has_edges else [item]))

    def __len__(self) -> int:
        return len(self.items)

    def contents(self) -> Iterator[bytes]:
        return (sample._content if isinstance(sample, Graph) else _content(sample) for sample in self.items)

    def _picked(self, rows: Picks) -> Self:
        """As in NumPy, a slice shares the values, and other picks copy them. A graph cannot change."""
        items = self.items[rows]
        shared = isinstance(rows, slice) or self.has_edges
        return type(self)(items if shared else _objects([sample.copy() for sample in items]))

    def rows_by_shape(self) -> dict[tuple[int, ...], list[int]]:
        """The shapes come in the order in which they first appear."""
        found: dict[tuple[int, ...], list[int]] = {}
        for row, shape in enumerate(self.shapes):
            found.setdefault(shape, []).append(row)
        return found

    def groups(self, *, edges: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows of each shape, and their samples stacked. With `edges`, adjacency matrices follow the channels."""
        for rows in self.rows_by_shape().values():
            samples = self.items[rows]
            yield np.array(rows), _with_adjacency(samples) if edges else np.stack([_values(one) for one in samples])


def _with_adjacency(graphs: np.ndarray) -> np.ndarray:
    count, channels = graphs[0].nodes.shape
    stacked = np.zeros((len(graphs), count, channels + count))
    for out, graph in zip(stacked, graphs, strict=True):
        places, weights = graph._links
        out[:, :channels], out[places // count, channels + places % count] = graph.nodes, weights
    return stacked


def open_shape(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """What samples of any size share with one of this shape. Tokens have no channels."""
    return (None,) if len(shape) == 1 else (*[None] * (len(shape) - 1), shape[-1])


def _check_form(place: str, sample: np.ndarray | Graph, first: np.ndarray | Graph) -> None:
    shape, expected = _values(sample).shape, _values(first).shape
    if isinstance(sample, Graph) != isinstance(first, Graph):
        raise WidelimitError(f"{place} and sample 0 are a Graph and an array. Pass only graphs, or only arrays.")
    if not 1 <= len(shape) <= MOST_AXES:
        raise WidelimitError(f"{place} has shape {shape}, but must be tokens, or 1 to 3 axes and then the channels.")
    if 0 in shape:
        raise WidelimitError(f"{place} is empty (shape {shape}). Remove it.")
    if open_shape(shape) != open_shape(expected):
        raise WidelimitError(
            f"{place} has shape {shape}, and sample 0 has {expected}. Samples that are not of one shape need the same "
            "number of axes, and the same number of channels on the last."
        )
    if isinstance(sample, Graph):
        sample._check_edges(place)


def needs_groups(x1: Any, x2: Any) -> bool:
    """Whether two checked sets cannot be taken as arrays of one shape."""
    return isinstance(x1, Ragged) or isinstance(x2, Ragged) or x1.shape[1:] != x2.shape[1:]


def one_of_each_shape(*sets: Any) -> Any:
    """A `Ragged` that stands for these checked sets, as far as their shapes go."""
    found = {_values(one).shape: one for x in sets for one in (x.items if isinstance(x, Ragged) else x[:1])}
    return Ragged(_objects(list(found.values())))


def as_ragged_if_needed(name: str, values: Any) -> Any:
    """`Ragged` for graphs or samples of unequal size. Anything else is left to become one array."""
    if isinstance(values, Graph):
        raise WidelimitError(f"{name} is one Graph, but must be a list of them. Pass [graph].")
    of_objects = getattr(values, "ndim", None) == 1 and getattr(values, "dtype", None) == np.dtype(object)
    if not (of_objects or isinstance(values, list | tuple)):
        return values
    try:
        shapes = {None if isinstance(sample, Graph) else np.shape(sample) for sample in values}
    except (ValueError, TypeError, RuntimeError):
        shapes = {None}  # the checks name the sample
    if None in shapes or len(shapes) > 1:
        return Ragged.of(name, values)
    return list(values) if of_objects and shapes != {()} else values
