"""Whether a classifier that we chose learns from mirror images. They help with photos, and harm digits and letters."""

import logging

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget
from widelimit.data.sampling import subsample
from widelimit.estimators.kernel_models import KernelClassifier, KernelRegressor
from widelimit.estimators.scores import squared_errors, standard_error
from widelimit.kernels.augmentation import Augmentation
from widelimit.kernels.base import BaseKernel
from widelimit.kernels.users import as_kernel
from widelimit.matrices.feature_table import FeatureTable, Recipe
from widelimit.matrices.fitting import fitted_kernel
from widelimit.matrices.samples import Samples
from widelimit.matrices.source import Source
from widelimit.matrices.store import store_root
from widelimit.planning.gram import Matrix

_log = logging.getLogger(__name__)
_MOST_TRIED = 800


def choose_flips(model: KernelClassifier, x: Array, y: Array, weights: Array) -> None:
    """Set `flips` if leave-one-out gains more than a standard error by them. It fits the kernel, which has features."""
    allowed, root = budget(model.memory), None if model.store is None else store_root(model.store)
    model.kernel = kernel = fitted_kernel(as_kernel(model.kernel), Samples(x), root, allowed)
    rows = subsample(np.unique(y, return_inverse=True)[1], _MOST_TRIED)
    tried, targets, form = Samples(x[rows]), 1.0 * (y[rows, None] == np.unique(y[rows])), kernel._feature_form
    assert form
    features = FeatureTable(Recipe(form.map, tried, None, allowed // 3, allowed // 3)).gathered(np.float32, None)

    def held_out_errors(kernel: BaseKernel) -> tuple[Array, Array]:
        everything, matrix = np.arange(len(rows)), Matrix(Source(kernel, tried), None, None, allowed, known=features)
        entries, copies = matrix.gram()._block(everything, everything), np.unique(tried.numbers, return_index=True)[1]
        firsts = copies[tried.numbers]  # so that equal images have equal rows, and are left out together
        fitted = KernelRegressor("precomputed").fit(entries[np.ix_(firsts, firsts)], targets, weights[rows])
        assert fitted._held_out
        return squared_errors(targets[fitted._held_out.rows], fitted._held_out.outputs), fitted._held_out.weights

    (plain, shares), (mirrored, _) = map(held_out_errors, (kernel, Augmentation("folded").kernel(kernel)))
    gains = plain - mirrored
    model.flips = len(gains) > 1 and bool(np.average(gains, weights=shares) > standard_error(gains, shares))
    _log.info("Mirror images %s with held-out samples.", "help" if model.flips else "do not clearly help")
