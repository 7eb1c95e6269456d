"""Samples of unequal size, and graphs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from widelimit._util.edges import check_edges, links, own_edges
from widelimit._util.errors import WidelimitError
from widelimit._util.rows import ModuleRows, Picks, Rows, is_sparse, nonzero_content, not_finite, real_numbers

MOST_AXES = 4  # of one sample: a volume and its channels


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """One sample of a graph network. It keeps copies of both arguments, which cannot be changed.

    Args:
        nodes: The nodes' values, of shape (count, channels).
        edges: Pairs of node numbers, of shape (pairs, 2), with each undirected edge once. Or a SciPy sparse matrix,
            whose entry `[i, j]` is the weight of node j in the sum of node i.

    Examples:
        >>> import widelimit as wl
        >>> path = wl.Graph([[1.0], [0.0], [2.0]], [(0, 1), (1, 2)])
        >>> path
        Graph(nodes=<3 × 1>, edges=<2 pairs>)
        >>> net = wl.Serial(wl.Aggregate(), wl.GlobalSumPool(), wl.Dense(1))
        >>> wl.Kernel(net)([path]).round(4)  # (1 + 3 + 2)²
        array([[36.]])
    """

    nodes: Any
    edges: Any

    def __post_init__(self) -> None:
        nodes = real_numbers("A Graph's nodes", self.nodes.toarray() if is_sparse(self.nodes) else self.nodes).copy()
        if nodes.ndim != 2:
            hint = " For one value per node use nodes.reshape(-1, 1)." * (nodes.ndim == 1)
            raise WidelimitError(f"A Graph's nodes must have shape (count, channels), not {nodes.shape}.{hint}")
        edges = own_edges(self.edges)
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
    def _content(self) -> bytes:
        return b"graph" + _content(self.nodes) + nonzero_content(*links(self.edges, len(self.nodes)))


def _content(sample: np.ndarray) -> bytes:
    values = np.add(sample, 0.0, dtype="float64", order="C")  # adding 0 turns -0.0 into 0.0
    return repr(sample.shape).encode() + values.tobytes()


def _values(sample: np.ndarray | Graph) -> np.ndarray:
    return sample.nodes if isinstance(sample, Graph) else sample


def _arrays(sample: np.ndarray | Graph) -> list[np.ndarray]:
    return sample._arrays if isinstance(sample, Graph) else [sample]


def objects(samples: Sequence[object]) -> np.ndarray:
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
            return cls(objects(list(values)))
        items: list[Any] = []
        for number, given in enumerate(values):
            place = f"Sample {number} of {name} (counting from 0)"
            items.append(sample := given if isinstance(given, Graph) else real_numbers(place, given))
            _check_form(place, sample, items[0])
            if (array := _values(sample)).dtype.kind == "f" and not (finite := np.isfinite(array)).all():
                raise not_finite(name, array[~finite][0], number)
        if not items:
            raise WidelimitError(f"{name} is empty. Pass at least one sample.")
        return cls(objects(items))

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
        return sum(array.nbytes for sample in self.items for array in _arrays(sample))

    def __len__(self) -> int:
        return len(self.items)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        """NumPy would descend without end, since a sample of these is again a set."""
        raise WidelimitError("This takes only arrays whose samples all have one shape: no graphs, no unequal sizes.")

    def contents(self) -> Iterator[bytes]:
        return (sample._content if isinstance(sample, Graph) else _content(sample) for sample in self.items)

    def _picked(self, rows: Picks) -> Self:
        """As in NumPy, a slice shares the values, and other picks copy them. A graph cannot change."""
        items = self.items[rows]
        shared = isinstance(rows, slice) or self.has_edges
        return type(self)(items if shared else objects([sample.copy() for sample in items]))

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        """With `change` applied to each array, or to each graph's nodes."""
        if self.has_edges:
            return type(self)(objects([Graph(change(graph.nodes), graph.edges) for graph in self.items]))
        return type(self)(objects([change(sample) for sample in self.items]))

    def positions(self) -> np.ndarray:
        """The channels of every position of every sample, as rows."""
        return np.concatenate([_values(sample).reshape(-1, self.shape[-1]) for sample in self.items])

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
        places, weights = links(graph.edges, count)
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
        check_edges(place, sample.edges, len(sample.nodes))


def first_shape(x: Any) -> tuple[int, ...]:
    return x[:1].shapes[0] if isinstance(x, Ragged) else x.shape[1:]


def needs_groups(x1: Any, x2: Any) -> bool:
    """Whether two checked sets cannot be taken as arrays of one shape."""
    if isinstance(x1, ModuleRows) or isinstance(x2, ModuleRows):
        return False
    return isinstance(x1, Ragged) or isinstance(x2, Ragged) or x1.shape[1:] != x2.shape[1:]


def one_of_each_shape(*sets: Any) -> Any:
    """A `Ragged` that stands for these checked sets, as far as their shapes go."""
    found = {_values(one).shape: one for x in sets for one in (x.items if isinstance(x, Ragged) else x[:1])}
    return Ragged(objects(list(found.values())))


def values_per_sample(x: Any, room: int) -> int:
    """For cutting checked samples into runs of at most `room` values: their mean number in the fullest such run."""
    if not isinstance(x, Ragged):
        return int(x[0].size)
    totals = np.cumsum(sorted((sum(array.size for array in _arrays(sample)) for sample in x.items), reverse=True))
    count = max(1, int(np.searchsorted(totals, room, "right")))
    return -(-int(totals[count - 1]) // count)


def holds_samples(values: object) -> bool:
    """Whether it is the plain form of a `Ragged`."""
    if not (isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1 and len(values)):
        return False
    return isinstance(values[0], np.ndarray | Graph)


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
