"""Sequences of unequal length, and graphs, from the two layouts that hold them without pickling."""

from typing import Any

import numpy as np

from widelimit._util.checks import Array, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.ragged import Graph
from widelimit._util.rows import plain
from widelimit.data.request import Request

# The Hugging Face hub's names.
LIST_COLUMNS = (("node_feat", "edge_index"), ("input_ids", "attention_mask"), ("input_ids",))


def cut_apart(request: Request, x: Array, lengths: Array, edges: Array | None) -> Array:
    """`x` has the samples one after the other, and `edges` are pairs of its rows."""
    if (
        lengths.ndim != 1
        or lengths.dtype.kind not in "iu"
        or x.shape[:1] != (lengths.sum(),)
        or lengths.min(initial=1) < 1
    ):
        raise request.problem(f"its lengths must be positive whole numbers that add up to the rows of x, {x.shape}.")
    ends = np.cumsum(lengths, dtype=np.int64)
    parts = np.split(x, ends[:-1])
    if edges is None:
        return _checked(request, parts)
    edges = edges if edges.size else np.zeros((0, 2), int)
    if edges.shape[1:] != (2,) or edges.dtype.kind not in "iu":
        raise request.problem(f"its edges must be (count, 2) pairs of rows of x, not {edges.dtype} of {edges.shape}.")
    owners = np.searchsorted(ends[:-1], edges[:, 0], "right")
    order = np.argsort(owners, kind="stable")
    local = edges.astype(np.int64) - (ends - lengths.astype(np.int64))[owners, None]
    return _checked(request, parts, np.split(local[order], np.searchsorted(owners[order], np.arange(1, len(ends)))))


def from_lists(request: Request, names: tuple[str, ...], columns: list[list[Any]]) -> Array:
    """From the cells of one group of `LIST_COLUMNS`. Those of edge_index have shape (2, count)."""
    if len(columns) == 1:
        return _checked(request, columns[0])
    if "attention_mask" in names:
        cause = "a cell of attention_mask does not have one value for each token"
        with request.explained(cause, "Save it again.", ValueError, TypeError):
            cells = [[token for token, kept in zip(*row, strict=True) if kept] for row in zip(*columns, strict=True)]
        return _checked(request, cells)
    with request.explained(
        "a cell of edge_index is not two lists of one length", "Save it again.", ValueError, TypeError
    ):
        edges = [list(zip(*cell, strict=True)) for cell in columns[1]]
    return _checked(request, columns[0], edges)


def _checked(request: Request, parts: list[Any], edges: list[Any] | None = None) -> Array:
    try:
        return plain(samples("x", parts if edges is None else list(map(Graph, parts, edges))))
    except WidelimitError as error:
        raise request.problem(str(error)) from None
