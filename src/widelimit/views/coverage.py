"""Whether a regression's error bars hold as many of the true values as they claim."""

import numpy as np
from scipy.special import bdtr, bdtrc

from widelimit._util.checks import Array
from widelimit.data.request import listed
from widelimit.views.evaluation import Regressed

DEVIATIONS_IN_95_PERCENT = 1.959964
_CLAIMED, _FAR_LESS, _FAR_MORE = 0.95, 0.9, 0.99
_CHANCE = 0.001  # the most that honest error bars risk each warning, over all the targets
_ROUNDING = 1e-9  # a constant target has error bars of no width


def covered(evaluation: Regressed) -> Array:
    """Whether each 95% interval holds its true value, as (samples, targets)."""
    assert evaluation.std is not None
    reach = DEVIATIONS_IN_95_PERCENT * evaluation.std + _ROUNDING * np.abs(evaluation.truth)
    return np.abs(evaluation.predicted - evaluation.truth) <= reach


def coverage_warnings(evaluation: Regressed) -> list[str]:
    if evaluation.std is None:
        return []
    count, names = len(evaluation.truth), evaluation.targets
    inside, chance = covered(evaluation).sum(axis=0), _CHANCE / len(names)
    narrow = (inside < _FAR_LESS * count) & (bdtr(inside, count, _CLAIMED) < chance)
    wide = (inside > _FAR_MORE * count) & (bdtrc(inside - 1, count, _CLAIMED) < chance)
    wide &= np.ptp(evaluation.truth, axis=0) > 0

    def warning(fault: str, found: Array, advice: str) -> list[str]:
        shares = [f"{inside[at] / count:.1%}" + f" ({names[at]})" * (len(names) > 1) for at in np.flatnonzero(found)]
        held = f"the 95% intervals hold {listed(shares, 6)} of the {count:,} true values checked"
        return [f"The error bars are too {fault}: {held}. {advice}"] if shares else []

    return [
        *warning("narrow", narrow, "Do not rely on them. These samples may differ in kind from the training data."),
        *warning("wide", wide, "That also happens when the model was fitted to these same samples."),
    ]
