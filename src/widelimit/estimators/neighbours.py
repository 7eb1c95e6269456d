"""The training samples that the kernel finds most like a new one."""

from dataclasses import replace

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Progress, tracked
from widelimit.estimators.training_set import TrainingSet
from widelimit.matrices.feature_table import FeatureTable


def most_similar(samples: TrainingSet, new: Array, count: int, progress: Progress) -> tuple[Array, Array]:
    size = len(samples.x)
    samples = replace(samples, flips="none", features=None if samples.features is None else samples.features[:size])
    samples = replace(samples, memory=samples.memory // 2)  # the rest is for a batch of entries
    cross, best, similarities = samples.cross(new), [], []
    with tracked(progress, len(new), "Similar") as advance:
        new_norms, norms = np.sqrt(samples.diagonal(new)), np.sqrt(_own_diagonal(samples))
        for rows in spans(len(new), max(1, min(2048, samples.memory // (40 * size)))):
            lengths = np.outer(new_norms[rows], norms)
            entries = cross._block(np.arange(rows.start, rows.stop), np.arange(size))
            cosines = np.divide(entries, lengths, out=lengths, where=lengths > 0)
            best.append(np.argsort(-cosines, axis=1, kind="stable")[:, :count].copy())
            similarities.append(np.take_along_axis(cosines, best[-1], axis=1).clip(-1, 1))
            advance(len(entries))
    return np.concatenate(best), np.concatenate(similarities)


def _own_diagonal(samples: TrainingSet) -> Array:
    if samples.features is None:
        return samples.diagonal(samples.x)
    return samples.kernel._feature_form.diagonal(FeatureTable(samples.features).squared_norms())
