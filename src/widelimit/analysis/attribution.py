"""Tracing a classifier's predictions to its training samples, by the method of Park et al. 2023 (TRAK)."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from widelimit._util.blas import row_products
from widelimit._util.checks import Array, real_number, spans, whole_number
from widelimit._util.errors import AccuracyError, WidelimitError, explained
from widelimit._util.memory import Memory, budget, require
from widelimit._util.progress import Progress, forwarding, tracked
from widelimit._util.pytorch import nn
from widelimit.cluster.connection import cluster_of
from widelimit.empirical.classifiers import LogOdds, labelled
from widelimit.empirical.function import ModuleFunction, Output, Parameters
from widelimit.features.base import feature_table
from widelimit.features.gradients import GradientFeatures
from widelimit.matrices.feature_table import FeatureTable
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.matrices.store import store_root

_ROWS_PER_STRIP = 2048


def attribute(
    modules: nn.Module | Sequence[nn.Module],
    train: Any,
    test: Any,
    *,
    n_features: int = 4096,
    ridge: float = 10.0,
    output: Output = None,
    parameters: Parameters = None,
    seed: int = 0,
    store: str | os.PathLike[str] | None = None,
    client: object = None,
    memory: Memory = None,
    progress: Progress = None,
) -> Array:
    """How much each training sample raises the log-odds of each test sample's label, in a trained classifier.

    With φ the `GradientFeatures` of a sample's log-odds, and pᵢ the probability of its label, the score of training
    sample i for z is φ(z)ᵀ (ΦᵀΦ + λI)⁻¹ φᵢ (1 − pᵢ). It is averaged over the modules. The ranking is what counts.

    Args:
        modules: One classifier, or several that were trained apart on `train`, which gives far better scores. Each
            returns logits, or has them as `logits` in its result. A single logit is that of class 1.
        train: A pair (x, y), a Dataset or a DataLoader. Labels are class numbers. Shuffling is ignored.
        test: The same. To explain a mistake, give the predicted class as the label.
        n_features: The columns of φ.
        ridge: λ, as a share of the mean eigenvalue of ΦᵀΦ, or of ΦΦᵀ if that is the smaller matrix.
        output: Picks the logits from what a module returns: a key, a position or a function.
        parameters: Names of the parameters or layers to differentiate by, or for one module those themselves.
        seed: Of the projections.
        store: A folder that keeps the features, so that the same call resumes, and another `test` reuses them.
        client: A Dask client or a scheduler's address, whose workers compute the features.
        memory: The most to use. Features that do not fit, and are in no store, are computed twice.
        progress: True for a bar, or a function of (done, total).

    Returns:
        The scores, of shape (n_test, n_train).

    Examples:
        >>> import torch, widelimit as wl
        >>> train = [[1.0, 0.0], [0.0, 1.0], [1.0, 0.1]], [1, 1, 0]
        >>> scores = wl.attribute(torch.nn.Linear(2, 2, bias=False), train, ([[1.0, 0.0]], [1]))
        >>> int(scores.argmax()), int(scores.argmin())
        (0, 2)
    """
    members: list[Any] = list(modules) if isinstance(modules, list | tuple | nn.ModuleList) else [modules]
    if not members:
        raise WidelimitError("modules is empty. Give at least one trained classifier.")
    parameters = list(parameters) if isinstance(parameters, Iterator) else parameters
    chosen = [ModuleFunction.of(module, output, parameters).with_parameters().names for module in members]
    width, seed = whole_number("n_features", n_features), whole_number("seed", seed, minimum=0)
    ridge = real_number("ridge", ridge, positive=True)
    sides = {name: labelled(name, data, members[0]) for name, data in (("train", train), ("test", test))}
    (size, count), allowed = map(len, sides.values()), budget(memory)

    side = min(size, width)
    taken = 16 * count * (size + width) + 12 * side**2 + 8 * width * (size if size < width else _ROWS_PER_STRIP)
    job = f"Tracing {count:,} samples to {size:,}, through {width:,} features,"
    require(taken, allowed, job, "Trace fewer samples at a time, use fewer features, or allow more memory.")
    root, cluster = None if store is None else store_root(store), cluster_of(client, memory)
    holds = 8 * size * width <= allowed - taken
    room = allowed - taken - holds * 4 * size * width

    scores = np.zeros((count, size))
    with tracked(progress, len(members) * (size + count), "Gradients") as advance:
        for number, (module, names) in enumerate(zip(members, chosen, strict=True)):
            odds = LogOdds(module, output)
            doubts, _ = (odds.doubts(name, samples, room) for name, samples in sides.items())
            features = GradientFeatures(
                odds, width, parameters=[f"classifier.{name}" for name in names], seed=seed + number
            )
            known, new = (
                feature_table(Source(features, Samples(samples)), root, cluster, room, holds=kept)  # type: ignore[arg-type]
                for samples, kept in zip(sides.values(), (holds, False), strict=True)
            )
            known.prepare(report := forwarding(advance, size))
            report(1, 1)
            part = _through_inverse(known, new.gathered(np.float32, forwarding(advance, count)), ridge)
            scores += np.multiply(part, doubts / len(members), out=part)
            del known, part
    return scores


def _through_inverse(known: FeatureTable, new: Array, ridge: float) -> Array:
    """new (ΦᵀΦ + λI)⁻¹ Φᵀ, which is also new Φᵀ (ΦΦᵀ + λI)⁻¹. Long products are in float32, as the features are."""
    (size, width), columns = known.shape, slice(0, known.shape[1])
    if size < width:
        table = known.take(slice(0, size), columns)
        return _solved(row_products(table).astype(np.float64), row_products(table, new), ridge).T
    moments, result = np.zeros((width, width)), np.empty((len(new), size))
    for rows in spans(size, _ROWS_PER_STRIP):
        moments += row_products(known.take(rows, columns).T)
    weights = _solved(moments, new.T, ridge).T.astype(np.float32)
    for rows in spans(size, _ROWS_PER_STRIP):
        result[:, rows] = row_products(weights, known.take(rows, columns))
    return result


def _solved(matrix: Array, right: Array, ridge: float) -> Array:
    """It overwrites `matrix`."""
    if not 0 < (scale := matrix.diagonal().mean()) < np.inf:
        raise WidelimitError(
            f"The gradients of the training samples {'overflow' if scale else 'are all 0'}. Check the module."
        )
    matrix[np.diag_indices_from(matrix)] += ridge * scale
    with explained(
        "The gradients' matrix is singular at this ridge",
        "Use a larger one.",
        np.linalg.LinAlgError,
        kind=AccuracyError,
    ):
        return cho_solve(cho_factor(matrix.T, overwrite_a=True, check_finite=False), right, check_finite=False)
