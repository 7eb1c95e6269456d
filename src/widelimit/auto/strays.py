"""Which stray targets to believe. The others are pulled in, or one typing error would ruin the fit."""

import logging

import numpy as np

from widelimit._util.checks import Array
from widelimit.auto.table_search import SEARCHED_ROWS, leave_one_out, network
from widelimit.data.request import listed
from widelimit.data.tables.strays import pulled_in, stray_remedy, usual_ranges
from widelimit.kernels.neural import Kernel
from widelimit.networks.activations import Relu

_log = logging.getLogger(__name__)
_MOST_ERRORS, _ROWS_PER_ERROR = 3, 500  # more different strays are a tail, such as large claims, and belong in the mean


def believable_targets(x: Array, targets: Array, weights: Array) -> Array:
    """A stray target stays if the other rows predict it: half of the way to it, or most of the way to its range's end.

    The first is for a rare kind of row, whose members bear each other out, and the second for the end of a steep slope.
    """
    tame = pulled_in(targets, usual_ranges(targets))
    suspect = np.any(tame != targets, axis=1)
    if not suspect.any():
        return targets
    rows = np.random.default_rng(0).permutation(len(x))
    rows = rows[np.argsort(~suspect[rows], kind="stable")][:SEARCHED_ROWS]
    kernel, centre, doubted = Kernel(network(1, Relu())), np.median(targets, axis=0), tame[rows] != targets[rows]
    for values, share in ((targets[rows] - centre, 0.5), (tame[rows] - centre, 0.75)):
        search = leave_one_out(kernel, x[rows], values, weights[rows])
        doubted &= search.predictions(search.best_ridge()) * np.sign(values) < share * np.abs(values)
    if not len(values := np.unique(targets[rows][doubted])):
        return targets
    numbers = listed([f"{number:g}" for number in values], 3)
    if len(values) > max(_MOST_ERRORS, len(targets) // _ROWS_PER_ERROR):
        _log.warning("Some targets are far from all the others, and decide much of the fit: %s. Check them.", numbers)
        return targets
    _log.warning("Targets far from all the others are fitted as the nearest usual one: %s. %s", numbers, stray_remedy())
    believed = targets.copy()
    believed[rows] = np.where(doubted, tame[rows], targets[rows])
    return believed
