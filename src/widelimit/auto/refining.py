"""Learning a metric on many rows, from the slopes of a Nyström model (Radhakrishnan et al. 2024).

Centres are few beside the rows, so a model gains most from spending them on the directions in which the target changes.
"""

import math
from dataclasses import replace

import numpy as np

from widelimit.auto.column_maps import radial_slopes
from widelimit.auto.two_stages import TwoStages
from widelimit.estimators.members import ColumnMap, Member

ROUNDS, MOST_ROWS, MOST_CENTRES = 8, 250_000, 1024
_SCORED_ROWS, _SMALLEST_GAIN = 30_000, 0.002


def refined(stages: TwoStages, member: Member) -> Member:
    """A member whose kernel is `Rbf`, with its map turned and stretched for as long as held-out rows gain by that."""
    sizes = stages.sizes.at_most(MOST_CENTRES)
    stages = replace(stages, shown=stages.shown[:MOST_ROWS], scored=stages.scored[:_SCORED_ROWS], sizes=sizes)
    best = stages.trial(member)
    for _ in range(ROUNDS):
        tried = stages.trial(member._replace(column_map=tuple(_along_slopes(stages, best.member))))
        if not tried.error < (1 - _SMALLEST_GAIN) * best.error:
            break
        best = tried
    return member._replace(column_map=best.member.column_map)


def _along_slopes(stages: TwoStages, member: Member) -> ColumnMap:
    """Its outputs keep their total variance."""
    mapped, centres = ColumnMap(*member.column_map), member.among(stages.training, member.centres)
    z, points = mapped(stages.training.samples.raw[stages.pieces(stages.shown)[0]]), centres.samples.raw
    slopes = radial_slopes(centres.kernel(z, points), z, points, member.coef)
    values, vectors = np.linalg.eigh(sum(slope.T @ slope for slope in slopes))
    if not values[-1] > 0:
        return mapped
    root = vectors * (values / values[-1]).clip(1e-9) ** 0.25
    root *= math.sqrt(z.var(axis=0).sum() / ((z @ root).var(axis=0).sum() or 1))
    return mapped._replace(matrix=mapped.matrix[:, None] * root if mapped.matrix.ndim == 1 else mapped.matrix @ root)
