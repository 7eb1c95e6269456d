"""The edges of a graph of `count` nodes: pairs of node numbers, or a sparse matrix of weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit._util.errors import WidelimitError
from widelimit._util.rows import SparseRows, is_sparse, real_numbers


def own_edges(edges: Any) -> Any:
    """A copy. Only `check_edges` can tell which sample an edge to no node is in, so that waits."""
    return _weights(edges) if is_sparse(edges) else _pairs(edges)


def _weights(matrix: Any) -> Any:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise WidelimitError(f"A Graph's weights must be a square matrix of real numbers, not {matrix!r:.80}.")
    return SparseRows.of("A Graph's matrix of weights", matrix).matrix.copy()


def _pairs(edges: Any) -> np.ndarray:
    pairs = real_numbers("A Graph's edges", list(edges) if isinstance(edges, set | Iterator) else edges)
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


def check_edges(place: str, edges: Any, count: int) -> None:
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


def links(edges: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places in the flattened adjacency matrix that are not 0, in order, and their weights."""
    if is_sparse(edges):
        return count * np.repeat(np.arange(edges.shape[0]), np.diff(edges.indptr)) + edges.indices, edges.data
    places = np.unique(count * edges + edges[:, ::-1])
    return places, np.ones(len(places))
